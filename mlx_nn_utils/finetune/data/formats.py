"""Reading a row of any known form as plain text, or as messages in the form that templates take."""

import json
import unicodedata
from typing import Any, NamedTuple

from ..config import Config
from ..errors import Error

Message = dict[str, Any]

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant")
_ROLES |= {"human": "user", "observation": "tool", "function_response": "tool", "function": "tool"}


class BadRow(Exception):
    """What is wrong with a row. Its place is added by whoever read it."""


class NoReplies(Error):
    """Replies were asked of rows that are plain text."""


class Row(NamedTuple):
    """A row's ``values``, the ``first`` of its source, and the options with that source's names."""

    values: dict[str, Any]
    first: dict[str, Any]
    config: Config


class Chat(NamedTuple):
    """A conversation. Each content is a string, and each call's arguments are parsed."""

    messages: list[Message]
    tools: list[Any] | None = None
    is_plain: bool = False
    """Whether it is a prompt and a completion, which also make sense without a template."""


def feature(config: Config, kind: str) -> str:
    """Give the key under which rows hold their prompt, completion, chat or text."""
    return str(getattr(config, f"{kind}_feature") or ("messages" if kind == "chat" else kind))


def parse(row: Any, first: Any, config: Config) -> Chat | str:
    """Read a row in the form of its file's first."""
    prompt, completion, chat, text = (
        feature(config, kind) for kind in ("prompt", "completion", "chat", "text")
    )
    forms = [(prompt, completion), (chat,), ("conversations",), ("instruction", "output")]
    forms.insert(2 if config.train_on == "all" else 4, (text,))  # Alpaca's rows may have both.
    keys = next((keys for keys in forms if first.keys() >= set(keys)), None)
    if keys is None:
        wanted = "; ".join(" and ".join(map(repr, keys)) for keys in forms)
        hint = ". For pairs, add --train-mode dpo" * ("chosen" in row)
        raise BadRow(f"a row needs one of: {wanted}. This one has {list(row)}{hint}")
    require(row, *keys)
    if keys == (text,):
        return _text(row, text, config)
    if keys == (prompt, completion):
        messages = [*turns(row, prompt, "user"), *turns(row, completion, "assistant")]
    else:
        messages = _alpaca(row) if len(keys) == 2 else turns(row, keys[0], None)
    is_plain = keys == (prompt, completion) and all(isinstance(row[key], str) for key in keys)
    return chat_of(row, messages, is_plain)


def require(row: Any, *keys: str) -> None:
    """Raise unless the row has these keys."""
    if missing := [key for key in keys if key not in row]:
        raise BadRow(f"the row has no {missing[0]!r}, as the file's first row has")


def chat_of(row: Any, messages: list[Message], is_plain: bool = False) -> Chat:
    """Add the row's own system prompt and tools to its messages."""
    if row.get("system") and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": _string(row, "system")}, *messages]
    tools = _from_json(row.get("tools") or None, "'tools'")
    if tools and not isinstance(tools, list):
        raise BadRow("'tools' must be a list")
    return Chat(messages, tools or None, is_plain)


def turns(row: Any, key: str, role: str | None) -> list[Message]:
    """Read a list of messages; or, if there is a ``role`` for it, a string or one message."""
    value = row[key]
    if role and not isinstance(value, (list, dict)):
        return [{"role": role, "content": _string(row, key)}]
    listed = [value] if role and isinstance(value, dict) else value
    if not (isinstance(listed, list) and listed and all(map(_is_message, listed))):
        raise BadRow(f"{key!r} must list objects with a role and content, or with from and value")
    return list(map(_message, listed))


def _text(row: Any, key: str, config: Config) -> str:
    if config.train_on != "all":
        raise BadRow("a row of plain text has no reply. Leave --mask-prompt out, or --train-on")
    if not _string(row, key):
        raise BadRow("the text is empty. Remove the row")
    return _string(row, key)


def _string(row: Any, key: str) -> str:
    if not isinstance(value := row[key], str):
        raise BadRow(f"{key!r} must be a string")
    return value


def _alpaca(row: Any) -> list[Message]:
    parts = [_string(row, "instruction"), _string(row, "input") if row.get("input") else ""]
    history = row.get("history") or []
    if not all(isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in history):
        raise BadRow("'history' must list pairs of a prompt and a reply")
    pairs = [*history, ("\n\n".join(filter(str.strip, parts)), _string(row, "output"))]
    roles = ("user", "assistant")
    return [{"role": role, "content": pair[i]} for pair in pairs for i, role in enumerate(roles)]


def _is_message(turn: Any) -> bool:
    is_named = isinstance(turn, dict) and ("role" in turn or "from" in turn)
    is_whole = is_named and not turn.keys().isdisjoint(
        ("content", "value", "tool_calls", "function_call")
    )
    return is_whole or (is_named and turn.get("role") == "system" and len(turn) > 1)


def _message(turn: Message) -> Message:
    speaker = str(turn.get("role") or turn.get("from"))
    meant = unicodedata.normalize("NFKC", speaker).strip(" .").lower()
    # A chat template takes any role and any value, and would train on them as they are.
    if "role" in turn and meant in _ROLES and speaker != meant:
        raise BadRow(f"the role {speaker!r} must be spelled {meant!r}")
    if "role" not in turn and meant not in _ROLES:
        raise BadRow(
            f"'from' must be human, gpt, system, function_call or observation, not {speaker!r}"
        )
    role, content = _ROLES.get(meant, speaker), turn.get("content", turn.get("value", ""))
    message = {k: v for k, v in turn.items() if v is not None and k not in ("from", "value")}
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if meant == "function_call":
        calls, content = content, None
    if content is None and role != "assistant":
        raise BadRow(f"the {role}'s content is null")
    if calls := _from_json(calls or None, "a tool call"):
        message["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    return message | {"role": role, "content": _content(content, role)}


def _content(value: Any, role: str) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    parts = value if isinstance(value, list) and value else [None]
    if all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        return "".join(part["text"] for part in value)
    if role == "tool" or not isinstance(value, (list, dict)):
        return json.dumps(value, ensure_ascii=False)
    raise BadRow(f"the {role}'s content must be a string, or a list of parts that are all text")


def _call(call: Any) -> Message:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow("a tool call needs a function with a name")
    arguments = _from_json(function.get("arguments") or {}, f"the call of {function['name']!r}")
    function = {"name": function["name"], "arguments": arguments}
    others = {key: value for key, value in call.items() if key not in function}
    return {"type": "function", **others, "function": function}


def _from_json(value: Any, what: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise BadRow(f"{what} holds a string that is not JSON ({error.msg})") from None
