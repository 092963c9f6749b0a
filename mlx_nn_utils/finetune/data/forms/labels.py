"""Reading a row whose answer is labelled good or bad."""

from ..rows import BadRow, Row, is_blank, usual_name
from . import formats, pairs
from .columns import BAD, GOOD, VERDICTS
from .messages import Chat, turns


def parse(row: Row) -> list[Chat] | list[str]:
    """Give the row with only its answer as a target; or, of a pair, both sides."""
    if _is_pair(row):
        row.adjustments.add("are pairs, and become a good and a bad row each")
        return pairs.parse(row)
    if not _label_columns(row):
        if any(usual_name(key) in VERDICTS for key in row.first):
            raise BadRow("the row has no 'label'. Add true or false, or remove the row")
        wanted = f"{row.features.prompt!r}, {row.features.completion!r} and 'label'"
        raise formats.of_another_mode(row, wanted)
    keys = formats.form_of(row)
    if keys == (row.features.text,):
        raise BadRow("a label needs a prompt and an answer. Part the text into those two columns")
    chat = formats.conversation(row, keys, _label_columns(row))
    count = len(turns(row, keys[1], "assistant")) if keys == row.features[:2] else 1
    answer, start = chat.messages[-count:], len(chat.messages) - count
    if not start or {answer[0]["role"], answer[-1]["role"]} != {"assistant"}:
        raise BadRow("after the prompt, the answer must start and end with the assistant's turn")
    return [chat._replace(messages=pairs.muted(chat.messages, start))]


def labels_of(row: Row) -> list[int]:
    """Give the label of each of the row's answers: 1 if it is good, and else 0 or -1."""
    if _is_pair(row):
        return [1, 0]
    found = {_label(key, row.values[key]) for key in _label_columns(row)}
    if len(found) > 1:
        raise BadRow(f"the columns {_label_columns(row)} disagree. Keep one")
    return list(found)


def _label(key: str, value: object) -> int:
    if (word := str(value).strip().lower()) in GOOD:
        return 1
    if word in BAD:
        return -1 if word.startswith("-") else 0
    raise BadRow(
        f"{key!r} must be true or 1 for a good answer, and false or 0 for a bad one, but it is "
        f"{'empty' if is_blank(value) else repr(value)[:60]}. Mend the row, or remove it"
    )


def _is_pair(row: Row) -> bool:
    return row.first.keys() >= {"chosen", "rejected"}


def _label_columns(row: Row) -> list[str]:
    return [key for key in row.values if usual_name(key) in VERDICTS]
