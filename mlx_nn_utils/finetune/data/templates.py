"""Rendering a conversation with the model's chat template, and finding the replies in the text.

Note [Finding a reply]
A rendered prompt need not be the start of the rendered row: templates move the system prompt, strip
reasoning from earlier turns, and add to a generation prompt. So the row is rendered once more, with
a mark at the end of each message. After the mark before a reply, all that the generation prompt
would also have there is the reply's header. The reply ends with the first end-of-turn token after
its own content.
"""

import json
import re
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import Any

from .. import events
from .formats import BadRow, Chat, Message

Span = tuple[int, int]

_MARK = re.compile(r"qzMARK(\d+)KRAMzq")
_OPEN_TAG = re.compile(r"[<\[][^<>\[\]\n]*$")
_ELSE = "Use --train-on all, or another template"


def _mark(i: int) -> str:
    return f"qzMARK{i}KRAMzq"


def shared(one: Sequence[Any], other: Sequence[Any]) -> int:
    """Count the items that two sequences start with alike."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(one), len(other)))


class Template:
    """A tokenizer's chat template."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._has_seen_tools = tokenizer, False

    def render(self, chat: Chat) -> str:
        """Give the text, or raise if it lacks a tool call."""
        text = self._render(chat)
        if count := sum(len(message.get("tool_calls", ())) for message in chat.messages):
            marks = map(_mark, range(count))
            renamed = _with_calls(chat, lambda function: function | {"name": next(marks)})
            if len(set(_MARK.findall(self._render(renamed)))) < count:
                raise BadRow(
                    "the model's chat template drops this row's tool calls. Use a model whose "
                    "template has tools, or write the calls into the content"
                )
        if chat.tools and not self._has_seen_tools:
            self._has_seen_tools = True
            if self._render(chat._replace(tools=None)) == text:
                events.warn("The model's chat template leaves the rows' 'tools' out.")
        return text

    def replies(self, chat: Chat, text: str, wanted: Collection[int]) -> list[Span]:
        """Give the characters of each ``wanted`` message that the model would generate."""
        marked, rendered = self._marked(chat, text)
        ends, removed = {}, 0
        for match in _MARK.finditer(rendered):
            ends[int(match[1])] = match.start() - removed
            removed += len(match[0])
        return [self._reply(marked, text, ends, i) for i in wanted]

    def _marked(self, chat: Chat, text: str) -> tuple[Chat, str]:
        """Mark all messages; or, if the template reads how one ends, all others."""
        markable = [
            i for i, m in enumerate(chat.messages) if m["role"] != "assistant" or m["content"]
        ]
        rendered = self._render(marked := _with_marks(chat, markable))
        if _MARK.sub("", rendered) != text:
            alone = {i: self._render(_with_marks(chat, [i])) for i in markable}
            harmless = [i for i in markable if _MARK.sub("", alone[i]) == text]
            rendered = self._render(marked := _with_marks(chat, harmless))
        if _MARK.sub("", rendered) != text:
            raise BadRow(f"the chat template's text cannot be traced to the messages. {_ELSE}")
        return marked, rendered

    def _reply(self, marked: Chat, text: str, ends: dict[int, int], i: int) -> Span:
        anchor = max((j for j in ends if j < i), default=None)
        origin = 0 if anchor is None else ends[anchor]

        def since_anchor(count: int, is_prompt: bool) -> tuple[str, str]:
            """Render the first messages. Give what follows the anchor, and what the row shares."""
            own = self._render(marked._replace(messages=marked.messages[:count]), is_prompt)
            own = _MARK.sub("", own if anchor is None else own.rpartition(_mark(anchor))[2])
            return own, own[: shared(own, text[origin : origin + len(own)])]

        prompt, header = since_anchor(i, is_prompt=True)
        if header != prompt:
            header = _OPEN_TAG.sub("", header)
            is_continued = marked.messages[i - 1]["role"] == "assistant"
            closed = prompt[: shared(prompt, since_anchor(i, is_prompt=False)[0])]
            if len(header) < len(closed.rstrip()) and not is_continued:
                raise BadRow(f"the chat template does not show where a reply starts. {_ELSE}")
        start = origin + len(header)
        content_end = max(ends.get(i, start), start)
        limit = len(text)
        for j in (j for j, end in ends.items() if j > i and end >= start):
            content = _MARK.sub("", marked.messages[j]["content"]).strip()
            limit = min(limit, ends[j] - len(content) * text.endswith(content, 0, ends[j]))
        for pattern in self._ends_of_turn:
            if stop := pattern.search(text, content_end, limit):
                return start, stop.end()
        return start, max(origin + len(since_anchor(i + 1, is_prompt=False)[1]), content_end)

    @cached_property
    def _ends_of_turn(self) -> list[re.Pattern[str]]:
        """Match the tokens that stop generation; and else the special one that follows a reply."""
        tokenizer, roles = self._tokenizer, ["user", "assistant"] * 2
        chat = Chat([{"role": role, "content": _mark(i)} for i, role in enumerate(roles)])
        pieces = _MARK.split(self._render(chat))
        glue = dict(zip(pieces[1::2], pieces[2::2], strict=True))
        special = sorted(tokenizer.get_added_vocab(), key=len, reverse=True)
        stops = [tokenizer.decode([token]) for token in tokenizer.eos_token_ids]
        closings = [next(filter(glue.get(k, "").lstrip().startswith, special), "") for k in "13"]
        choices = ("|".join(map(re.escape, filter(str.strip, each))) for each in (stops, closings))
        return list(map(re.compile, filter(None, choices)))

    @cached_property
    def _takes_objects(self) -> bool:
        """Whether it writes a call's arguments as JSON itself. If not, it needs a string."""
        function = {"name": "f", "arguments": {"key": "value"}}
        call = {"id": "123456789", "type": "function", "function": function}
        reply = {"role": "assistant", "content": "", "tool_calls": [call]}
        try:
            return "{'key'" not in self._apply(Chat([{"role": "user", "content": "a"}, reply]))
        except BadRow:
            return False

    def _render(self, chat: Chat, is_prompt: bool = False) -> str:
        if any("tool_calls" in m for m in chat.messages) and not self._takes_objects:
            chat = _with_calls(
                chat, lambda f: f | {"arguments": json.dumps(f["arguments"], ensure_ascii=False)}
            )
        return self._apply(chat, is_prompt)

    def _apply(self, chat: Chat, is_prompt: bool = False) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                chat.messages, tools=chat.tools, add_generation_prompt=is_prompt, tokenize=False
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise BadRow(f"the chat template cannot take this row ({error!r})") from None
        return text


def _with_marks(chat: Chat, places: Collection[int]) -> Chat:
    """Put each mark before any white space, which a template may trim."""
    messages = list(chat.messages)
    for i in places:
        content = messages[i]["content"]
        end = len(content.rstrip())
        messages[i] = messages[i] | {"content": content[:end] + _mark(i) + content[end:]}
    return chat._replace(messages=messages)


def _with_calls(chat: Chat, change: Callable[[Message], Message]) -> Chat:
    def changed(message: Message) -> Message:
        calls = [c | {"function": change(c["function"])} for c in message.get("tool_calls", ())]
        return message | {"tool_calls": calls} if calls else message

    return chat._replace(messages=list(map(changed, chat.messages)))
