"""Making sure that a chat template has written all of a conversation into its text."""

import json
import re
from collections.abc import Iterable
from typing import NamedTuple

from ..forms.columns import MEDIA, THOUGHTS, is_within
from ..forms.messages import MARKS, REASONING, ROLES, Chat, Message
from ..rows import BadRow, Row, is_blank, usual_name
from .template import ASKING, MARK, Template, mark, with_calls, with_mark

_OTHER_TEXT = {"tools", "functions", "function_calls", "function_call", "tool_plan", "refusal"}
_OTHER_TEXT |= {"value", "text", "documents", "train_detail", "training_detail", *MEDIA}
"""The further keys of a message that matter. Any others only describe it."""
_MAY_REPEAT = {"context", *THOUGHTS}
"""Those that matter unless the conversation has their text too."""
_READ = {"role", "content", "tool_calls", "tool_call_id", *REASONING, *MARKS}

_BREAK = re.compile(r"[\r\n]+|</?think>|/(?:no_?)?think\b|/system_override")
"""A template may change the ends of lines, and take a switch out of a message."""
_CURE = "Use a model whose template keeps it"


class _Piece(NamedTuple):
    name: str
    text: str
    message: int


def check_roles(template: Template, chat: Chat) -> None:
    """Many templates write any role into the text, so it must be usual or be named in them."""
    for role in {message["role"] for message in chat.messages}.difference(ROLES):
        if f"'{role}'" not in template.source and f'"{role}"' not in template.source:
            raise BadRow(f"the role {role!r} is unknown. Use one of {', '.join(ROLES[:4])}")


def check_omissions(template: Template, chat: Chat, text: str, row: Row) -> None:
    """Raise if ``text`` lacks a part of ``chat``, unless the user has agreed to that."""
    _check_calls(template, chat)
    _check_texts(template, chat, row)
    if chat.tools and _is_same(template, chat._replace(tools=None), text):
        row.drop("tools", "the model's chat template leaves the row's 'tools' out", _CURE)
    further = {key for m in chat.messages for key in m.keys() - _READ if not is_blank(m[key])}
    for key in sorted(further):
        name = usual_name(key)
        if name in _OTHER_TEXT or (name in _MAY_REPEAT and not _is_repeated(chat, key)):
            others = [{k: x for k, x in m.items() if k != key} for m in chat.messages]
            if name in MEDIA or _is_same(template, chat._replace(messages=others), text):
                place = "reasoning_content" if name in THOUGHTS else "content"
                cure = "Remove such rows" if name in MEDIA else f"Move its text to {place!r}"
                row.drop(key, f"a message's {key!r} would not reach the model", cure)
        elif not all(str(m[key]) in text for m in chat.messages if key in m):
            row.ignored.add(f"{key} of a message")


def _is_repeated(chat: Chat, key: str) -> bool:
    texts = [str(m[own]) for m in chat.messages for own in ("content", *REASONING) if own in m]
    return is_within([message.get(key) for message in chat.messages], texts)


def _is_same(template: Template, chat: Chat, text: str) -> bool:
    try:
        return template.render(chat) == text
    except BadRow:
        return False


def _check_calls(template: Template, chat: Chat) -> None:
    if count := sum(len(message.get("tool_calls", ())) for message in chat.messages):
        marks = map(mark, range(count))
        renamed = with_calls(chat, lambda function: function | {"name": next(marks)})
        if len(set(MARK.findall(template.render(renamed)))) < count:
            raise BadRow(
                "the model's chat template drops this row's tool calls. Use a model whose "
                "template has tools, or write the calls into the content"
            )


def _check_texts(template: Template, chat: Chat, row: Row) -> None:
    """A short text may be there by chance, so each is looked for before a mark at its end."""
    pieces: list[_Piece] = []
    marked = [_marked(message, i, pieces) for i, message in enumerate(chat.messages)]
    places = _before_marks(template.render(chat._replace(messages=marked)))
    for number, piece in enumerate(pieces):
        if _is_in(piece.text, places.get(number, "")):
            continue
        message, is_reasoning = chat.messages[piece.message], piece.name == REASONING[0]
        # What comes with a call is reasoning to some templates.
        may_be_stripped = is_reasoning or "tool_calls" in message
        if may_be_stripped and piece.message < len(chat.messages) - 1:
            alone = template.probe(ASKING, marked[piece.message])
            if _is_in(piece.text, _before_marks(alone).get(number, "")):
                continue
        what = "reasoning" if is_reasoning else f"{piece.name}'s text"
        fault = f"the model's chat template drops the {what} in message {piece.message + 1}"
        row.drop(piece.name, fault, _CURE)


def _marked(message: Message, i: int, pieces: list[_Piece]) -> Message:
    """Give the message with a mark at the end of each of its texts, which join ``pieces``."""

    def piece(name: str, text: str) -> str:
        if not _BREAK.sub("", text).strip():
            return text
        pieces.append(_Piece(name, text, i))
        return with_mark(text, len(pieces) - 1)

    changes, content, thoughts = {}, message["content"], dict[str, str]()
    for key in REASONING:
        if not is_blank(thought := message.get(key)):
            if not isinstance(thought, str):
                raise BadRow(f"a message's {key!r} must be a string")
            thoughts[thought] = changes[key] = thoughts.get(thought) or piece(REASONING[0], thought)
    is_reply = message["role"] == "assistant"
    thought, tag, answer = content.rpartition("</think>") if is_reply else ("", "", content)
    content = piece(REASONING[0], thought) + tag + piece(message["role"], answer)
    return message | changes | {"content": content}


def _before_marks(text: str) -> dict[int, str]:
    """Give the text between each mark and the one before it."""
    parts = MARK.split(text)
    return dict(zip(map(int, parts[1::2]), parts[::2], strict=False))


def _is_in(piece: str, text: str) -> bool:
    """Tell whether a text has all lines of a piece in their order, as they are or as JSON."""
    lines = list(filter(None, map(str.strip, _BREAK.split(piece))))

    def has(parts: Iterable[str]) -> bool:
        start = 0
        return all((start := text.find(part, start)) >= 0 for part in parts)

    escaped = ((json.dumps(x, ensure_ascii=only)[1:-1] for x in lines) for only in (False, True))
    return has(lines) or any(map(has, escaped))
