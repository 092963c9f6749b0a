"""Reading a row of preferences: a chosen and a rejected answer to one prompt."""

from typing import Any

from ..config import Config
from .formats import BadRow, Chat, Message, chat_of, feature, require, turns
from .templates import shared

_SIDES = ("chosen", "rejected")


def parse(row: Any, first: Any, config: Config) -> list[Chat | str]:
    """Give both sides whole, with the prompt before each."""
    if not row.keys() >= set(_SIDES):
        raise BadRow(f"--train-mode dpo needs 'chosen' and 'rejected'. This row has {list(row)}")
    key = next((k for k in (feature(config, "prompt"), "conversations") if k in first | row), None)
    are_texts = all(isinstance(row[side], str) for side in _SIDES)
    if key is None and are_texts:
        if not shared(row["chosen"], row["rejected"]):
            raise BadRow(_no_prompt(config))
        return [row[side] for side in _SIDES]
    sides = [turns(row, side, "assistant") for side in _SIDES]
    are_whole = all(side[0]["role"] in ("system", "user") for side in sides)
    if key is not None and not (are_whole and key not in row):
        require(row, key)
        prompt = turns(row, key, "user")
        if not are_whole or prompt[-1]["role"] != "user":  # Or else the sides repeat the prompt.
            sides = [[*prompt, *side] for side in sides]
    if not (common := shared(*sides)):
        raise BadRow(_no_prompt(config))
    for name, side in zip(_SIDES, sides, strict=True):
        if any(turn["role"] != "assistant" for turn in (*side[common : common + 1], side[-1])):
            raise BadRow(f"after the prompt, {name!r} must start and end with the assistant's turn")
    is_plain = are_texts and isinstance(row[key], str)
    return [chat_of(row, _with_context(side, common), is_plain) for side in sides]


def _with_context(messages: list[Message], count: int) -> list[Message]:
    """Make the replies among the first messages no targets."""
    return [turn | {"weight": 0} if i < count else turn for i, turn in enumerate(messages)]


def _no_prompt(config: Config) -> str:
    return (
        f"'chosen' and 'rejected' must start with the same prompt, or follow one under "
        f"{feature(config, 'prompt')!r}. If it has another key, set prompt_feature in --config"
    )
