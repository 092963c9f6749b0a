"""Reading a row of preferences: a chosen and a rejected answer to one prompt."""

import re

from ..chat.template import shared
from ..rows import BadRow, Row, is_blank, usual_name
from .columns import check_unused, is_within
from .formats import JOINED, input_key, instruction, of_another_mode
from .messages import Chat, Message, chat_of, turns

_SIDES = ("chosen", "rejected")
_OTHER_PROMPTS = ("instruction", "question", "query", "input")

_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]|\w[\w']*[^\w']")
"""A whole word, or a character of a script that has no spaces."""
_ASKS = re.compile(r"\S[?:=\n\uff1f\uff1a>\]]")
"""What ends a question, a line or a header."""
_NUMBER, _NAME = re.compile(r"[\d.-]+"), re.compile(r"[\w./:@#-]+", re.ASCII)
_LABELS = {"id", "uuid", "source", "dataset", "split", "subset", "category", "type", "model"}
_LABELS |= {"lang", "language", "label", "score", "rating"}
"""Words in the name of a column that only describes its row."""


def parse(row: Row) -> list[Chat] | list[str]:
    """Give both sides whole, with the prompt before each."""
    values = row.values
    if not values.keys() >= set(_SIDES):
        raise of_another_mode(row, "'chosen' and 'rejected'")
    sides = [turns(row, side, "assistant") for side in _SIDES]
    are_texts = all(isinstance(values[side], str) for side in _SIDES)
    are_whole = all(side[0]["role"] in ("system", "user") for side in sides)
    key, used = _prompt_key(row, are_texts, are_whole), list(_SIDES)
    if key is None and are_texts:
        return _whole_texts(row)
    if key is not None:
        row.require(key)
        prompt, columns = _prompt(row, key, sides[0])
        if not are_whole or prompt[-1]["role"] != "user":  # Or else the sides repeat the prompt.
            sides, used = [[*prompt, *side] for side in sides], columns + used
    if not (common := shared(*sides)):
        raise BadRow(_no_prompt(row))
    for name, side in zip(_SIDES, sides, strict=True):
        if any(turn["role"] != "assistant" for turn in (*side[common : common + 1], side[-1])):
            raise BadRow(f"after the prompt, {name!r} must start and end with the assistant's turn")
    is_plain = are_texts and isinstance(values[str(key)], str)
    (chosen, more), (rejected, _) = (chat_of(row, muted(s, common), is_plain) for s in sides)
    *prompts, reply = (message["content"] for message in chosen.messages)
    check_unused(row, used + more, prompts, reply)
    return [chosen, rejected]


def _prompt_key(row: Row, are_texts: bool, are_whole: bool) -> str | None:
    values = row.values
    for key in (row.features.prompt, "conversations"):
        if key in values or key in row.first:
            return None if are_whole and values.get(key) is None else key
    if are_whole:
        return None
    start = values["chosen"][: shared(values["chosen"], values["rejected"])] if are_texts else ""
    for key in (row.features.chat, *_OTHER_PROMPTS):
        # Whole texts repeat their prompt. One word could start both answers by chance.
        if not is_blank(value := values.get(key)) and not (
            len(start.split()) > 1 and is_within(value, [start])
        ):
            row.adjustments.add(f"have their prompt under {key!r}")
            return key
    return None


def _prompt(row: Row, key: str, chosen: list[Message]) -> tuple[list[Message], list[str]]:
    """Give the messages before the answers, and the columns that they come from."""
    if key == "instruction" and (second := input_key(row)):
        row.adjustments.add(JOINED)
        return instruction(row), [key, second]
    prompt = turns(row, key, "user")
    if len(prompt) > len(chosen) and prompt[-len(chosen) :] == chosen:
        row.adjustments.add(f"have the chosen answer at the end of {key!r} too")
        return prompt[: -len(chosen)], [key]
    return prompt, [key]


def _whole_texts(row: Row) -> list[str]:
    """Take two texts that start with their prompt. Two answers may also start alike."""
    texts = [row.string(side) for side in _SIDES]
    start = texts[0][: shared(*texts)]
    if not start.strip() or (start.isalnum() and start.isascii()):
        raise BadRow(_no_prompt(row))
    check_unused(row, _SIDES, texts, "")
    asks = bool(_ASKS.search(start))
    for key in sorted(row.ignored):
        if _could_be_prompt(key, value := row.values[key], asks) and not is_within(value, texts):
            fault = f"the pair has no prompt, unless it is the column {key!r}"
            row.drop(key, fault, f"If so, put prompt_feature: {key} into --config")
    if not asks and len(_WORD.findall(start)) < 2:
        fault = f"the two sides share only {start!r}, which is no prompt"
        cure = f"Add the prompt under {row.features.prompt!r}"
        row.drop("prompt", fault, cure, "train without one")
    row.remarks.add("have no prompt but the text that both sides start with, and get no template")
    return texts


def _could_be_prompt(key: str, value: object, sides_ask: bool) -> bool:
    """A single word counts only if the sides do not start with a question of their own."""
    if not isinstance(value, str):
        return isinstance(value, (list, dict))
    if _NUMBER.fullmatch(value) or not _LABELS.isdisjoint(usual_name(key).split("_")):
        return " " in value
    return not (sides_ask and _NAME.fullmatch(value))


def muted(messages: list[Message], count: int) -> list[Message]:
    """Make the replies among the first messages no targets."""
    return [turn | {"weight": 0} if i < count else turn for i, turn in enumerate(messages)]


def _no_prompt(row: Row) -> str:
    return (
        f"'chosen' and 'rejected' must start with the same prompt, or follow one under "
        f"{row.features.prompt!r}. If it has another key, set prompt_feature in --config"
    )
