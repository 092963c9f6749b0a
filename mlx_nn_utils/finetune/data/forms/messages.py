"""Reading messages of any known spelling into the form that chat templates take."""

import json
import math
import unicodedata
from typing import Any, NamedTuple

from ..rows import MAX_TURNS, BadRow, Row, from_json, is_blank, usual_name

Message = dict[str, Any]

ROLES = ("system", "user", "assistant", "tool", "developer", "ipython")
REASONING = ("reasoning_content", "thinking", "reasoning")

_ROLES = {role: role for role in ROLES}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant")
_ROLES |= {"human": "user", "observation": "tool", "function_response": "tool", "function": "tool"}

MARKS = dict.fromkeys(("weight", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"), True)
MARKS |= dict.fromkeys(("loss", "label", "train", "train_on", "training", "trainable"), True)
MARKS |= {"masked": False, "mask": False}
"""The keys with which tools mark a message, and the value that makes it a target."""
_KEYS = {*MARKS, *REASONING, "tool_calls"}
_TRUTHS = dict.fromkeys(("1", "1.0", "true"), True) | dict.fromkeys(("0", "0.0", "false"), False)
_PART_KEYS = {"type", "text", "cache_control", "annotations", "logprobs"}
_IN_PLACE_OF_CONTENT = {
    "assistant": ("tool_calls", "function_calls", "refusal", *REASONING),
    "system": ("tools", "functions"),
}
_TWICE = "have JSON that was encoded twice"


class Chat(NamedTuple):
    """A conversation. Each content is a string, and each call's arguments are parsed.

    A message with the ``weight`` 0 is no target.
    """

    messages: list[Message]
    tools: list[Any] | None = None
    is_plain: bool = False
    """Whether it is a prompt and a completion, which also make sense without a template."""
    without_thinking: bool = False
    """Whether to switch the template's thinking off."""


def chat_of(row: Row, messages: list[Message], is_plain: bool) -> tuple[Chat, list[str]]:
    """Add the row's own system prompt and tools to its messages, and name their columns."""
    values, used = row.values, ["tools"]
    if len(messages) > MAX_TURNS:
        raise BadRow(f"the row has more than {MAX_TURNS:,} turns. Split it, or remove it")
    for key in ("system", "system_prompt"):
        if values.get(key) and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": row.string(key)}, *messages]
            used.append(key)
            if key != "system":
                row.adjustments.add("have their system_prompt as the first message")
    tools = values.get("tools") and _decoded(row, values["tools"], "'tools'")
    if not tools and "functions" in values and str(values["functions"]).startswith("["):
        tools, used = _functions(row), [*used, "functions"]
    if not tools:
        return Chat(messages, None, is_plain), used
    if not isinstance(tools, list):
        raise BadRow("'tools' must be a list")
    if any(isinstance(tool, str) for tool in tools):
        row.adjustments.add(_TWICE)
    return Chat(messages, _only_json([from_json(t, "'tools'") for t in tools]), is_plain), used


def _functions(row: Row) -> list[Any]:
    """Give OpenAI's older list of functions as tools."""
    listed = [
        from_json(x, "'functions'") for x in from_json(row.values["functions"], "'functions'")
    ]
    if listed:
        row.adjustments.add("have their functions as tools")
    return [
        {"type": "function", "function": x} if isinstance(x, dict) and "name" in x else x
        for x in listed
    ]


def turns(row: Row, key: str, role: str | None) -> list[Message]:
    """Read a list of messages; or, if there is a ``role`` for it, a string or one message."""
    value = row.values[key]
    if role and not isinstance(value, (list, dict)):
        return [{"role": role, "content": row.string(key)}]
    listed = [value] if role and isinstance(value, dict) else from_json(value, repr(key))
    if not (isinstance(listed, list) and listed and all(map(_is_message, listed))):
        raise BadRow(f"{key!r} must list objects with a role and content, or with from and value")
    return [_message(row, turn) for turn in listed]


def _is_message(turn: Any) -> bool:
    return isinstance(turn, dict) and bool(turn.get("role") or turn.get("from"))


def _message(row: Row, turn: Message) -> Message:
    if len(turn) == 2 and turn.get("role") in ROLES and isinstance(turn.get("content"), str):
        return turn
    message = {key: value for key, value in turn.items() if value is not None}
    for key in [key for key in message if key not in _KEYS and usual_name(key) in _KEYS]:
        message.setdefault(usual_name(key), message.pop(key))
        row.adjustments.add("have a message's key in another spelling")
    speaker = str(message.pop("role", None) or message.get("from"))
    meant = unicodedata.normalize("NFKC", speaker).strip(" .").lower()
    if meant not in _ROLES and not turn.get("role"):
        raise BadRow(
            f"'from' must be human, gpt, system, function_call or observation, not {speaker!r}"
        )
    if meant in _ROLES and turn.get("role") and speaker != meant:
        row.adjustments.add("have a role in another spelling")
    role = _ROLES.get(meant, speaker)
    message.pop("from", None)
    content = message.pop("content" if "content" in message else "value", None)
    if message.get("value") == content:
        message.pop("value", None)
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if meant == "function_call" and not calls:
        calls, content = content, None
    if calls := _decoded(row, calls or None, "a tool call"):
        listed = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = _only_json([_call(row, call) for call in listed])
    if content is None and message.keys().isdisjoint(_IN_PLACE_OF_CONTENT.get(role, ())):
        raise BadRow(f"the {role}'s content is null or missing. Mend the row, or remove it")
    _settle_weight(row, message, role)
    return message | {"role": role, "content": _content(row, content, role)}


def _settle_weight(row: Row, message: Message, role: str) -> None:
    """Turn each tool's mark of a message that is no target into the ``weight`` 0."""
    is_target = True
    for key in sorted(message.keys() & MARKS.keys()):
        value = message[key]
        truth = _TRUTHS.get(str(value).strip().lower())
        if truth is None and key != "label":  # Any other label names a class, or ranks a reply.
            fault = f"a message has the {key} {value!r}, but it is either a target or none"
            row.drop(key, fault, "Make it 0 or 1")
        is_target &= truth in (None, MARKS[key])
    if not is_target:
        message["weight"] = 0
        what = "a reply" if role == "assistant" else "a prompt"
        if role == "assistant" or row.config.train_on == "all":
            row.adjustments.add(f"have {what} that is marked as no target")


def _content(row: Row, value: Any, role: str) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, float) and not math.isfinite(value):
        raise BadRow(
            f"the {role}'s content is {value}, a missing value. Mend the row, or remove it"
        )
    parts: list[Any] = value if isinstance(value, list) and value else [None]
    if all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        if all(map(_is_only_text, parts)):
            return "".join(part["text"] for part in parts)
        row.adjustments.add("have a tool's result with further keys, which is written as JSON")
    if role == "tool" or not isinstance(value, (list, dict)):
        return json.dumps(_only_json(value), ensure_ascii=False)
    raise BadRow(
        f"the {role}'s content must be a string, or a list of parts that are all text. Move "
        "thinking to the message's reasoning_content, calls to its tool_calls, and remove rows "
        "with images or sound"
    )


def _is_only_text(part: Message) -> bool:
    is_text = str(part.get("type") or "text").endswith("text")
    return is_text and all(key in _PART_KEYS or is_blank(x) for key, x in part.items())


def _call(row: Row, call: Any) -> Message:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow("a tool call needs a function with a name")
    name, key = function["name"], "arguments"
    for other in ("parameters", "args", "input"):
        if not function.get(key) and function.get(other):
            key = other
            row.adjustments.add(f"have a call whose arguments are under {key!r}")
    arguments = _decoded(row, function.get(key) or {}, f"the call of {name!r}")
    others = {k: x for k, x in call.items() if k not in ("name", "arguments", key)}
    return {"type": "function", **others, "function": {"name": name, "arguments": arguments}}


def _decoded(row: Row, value: Any, what: str) -> Any:
    value = from_json(value, what)
    while isinstance(value, str) and value.lstrip().startswith(("{", "[", '"')):
        value = from_json(value, what)
        row.adjustments.add(_TWICE)
    return value


def _only_json(value: Any) -> Any:
    """A template would write the name of any other type, such as a date that Arrow has parsed."""
    try:
        json.dumps(value)
    except TypeError as error:
        raise BadRow(f"a value has no form in JSON ({error}). Make it a string") from None
    return value
