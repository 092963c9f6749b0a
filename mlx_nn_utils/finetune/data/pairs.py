"""Reading a row of preferences: a chosen and a rejected answer to one prompt."""

from .chat.template import shared
from .columns import check_unused, is_within
from .formats import JOINED, columns_found, instruction
from .messages import Chat, Message, chat_of, turns
from .rows import BadRow, Row, is_blank

_SIDES = ("chosen", "rejected")
_OTHER_PROMPTS = ("instruction", "question", "query", "input")


def parse(row: Row) -> list[Chat] | list[str]:
    """Give both sides whole, with the prompt before each."""
    values = row.values
    if not values.keys() >= set(_SIDES):
        raise BadRow(f"--train-mode dpo needs 'chosen' and 'rejected'. {columns_found(row)}")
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
    (chosen, more), (rejected, _) = (chat_of(row, _muted(s, common), is_plain) for s in sides)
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
    if key == "instruction" and not is_blank(row.values.get("input")):
        row.adjustments.add(JOINED)
        return instruction(row), [key, "input"]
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
    for key in sorted(row.ignored):
        value = row.values[key]
        is_prose = isinstance(value, (list, dict)) or (isinstance(value, str) and " " in value)
        if is_prose and not is_within(value, texts):
            fault = f"the pair has no prompt, unless it is the column {key!r}"
            row.drop(key, fault, f"If so, put prompt_feature: {key} into --config")
    return texts


def _muted(messages: list[Message], count: int) -> list[Message]:
    """Make the replies among the first messages no targets."""
    return [turn | {"weight": 0} if i < count else turn for i, turn in enumerate(messages)]


def _no_prompt(row: Row) -> str:
    return (
        f"'chosen' and 'rejected' must start with the same prompt, or follow one under "
        f"{row.features.prompt!r}. If it has another key, set prompt_feature in --config"
    )
