"""Finding the replies of a conversation in its text.

Note [Finding a reply]
A rendered prompt need not be the start of the rendered row: templates move the system prompt, strip
reasoning from earlier turns, and add to a generation prompt. So the row is rendered once more, with
a mark at the end of each message. After the mark before a reply, all that the generation prompt
would also have there is the reply's header. The reply ends with the first end-of-turn token after
its own content. The generation prompt of a late reply is rendered without the middle of the
conversation, so that the cost is linear in the turns.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Collection
from typing import NamedTuple

from ..forms.messages import Chat
from ..rows import BadRow
from .template import MARK, Template, mark, shared, with_mark

Span = tuple[int, int]

_OPEN_TAG = re.compile(r"[<\[][^<>\[\]\n]*$")
_LAST_TAG = re.compile(r"</[a-z_]{1,20}>$|/[a-z_]{0,3}think$")
_ELSE = "Use --train-on all, or another template"
_FEW = 16
"""So many messages are always rendered whole."""


class Reply(NamedTuple):
    """Where a reply lies: its own text until ``said``, and then what closes it until ``end``."""

    start: int
    said: int
    end: int
    stops: bool
    """Whether generation stops at its end."""


class Trace:
    """Where the messages of ``chat`` lie in its ``text``."""

    def __init__(self, template: Template, chat: Chat, text: str) -> None:
        self._template, self._chat, self._text = template, chat, text
        self._marked, rendered = self._with_harmless_marks()
        self._ends, removed = dict[int, int](), 0
        for match in MARK.finditer(rendered):
            self._ends[int(match[1])] = match.start() - removed
            removed += len(match[0])
        self._found = sorted(self._ends)
        self._replies = [i for i, m in enumerate(chat.messages) if i and m["role"] == "assistant"]

    def content(self, i: int) -> Span:
        """Give the characters of a message's content, or none if the template has changed it."""
        content, end = self._chat.messages[i]["content"].strip(), self._ends.get(i, 0)
        return end - len(content) * self._text.endswith(content, 0, end), end

    def prompt(self, i: int) -> Span:
        """Give characters that hold all of a message that is no reply."""
        start, end = self.content(i)
        if start == end and self._chat.messages[i]["content"].strip():
            start = min(self._ends.get(i - 1, 0), end)
        return start, end

    def reply(self, i: int) -> Reply:
        """Give the characters of a message that the model would generate."""
        text, ends, template = self._text, self._ends, self._template
        before = bisect_left(self._found, i)
        anchor = self._found[before - 1] if before else None
        origin = 0 if anchor is None else ends[anchor]
        start = origin + len(self._header(i, anchor))
        content_end = max(ends.get(i, start), start)
        following = self._found[(after := bisect_right(self._found, i)) : after + _FEW]
        limit = min((self.content(j)[0] for j in following if ends[j] >= start), default=len(text))
        for tokens in (template.stops, template.closings):
            pattern = re.compile("|".join(map(re.escape, tokens)))
            if tokens and (found := pattern.search(text, content_end, limit)):
                end, stops = found.end(), tokens is template.stops
                break
        else:
            own = self._since(anchor, i + 1, is_prompt=False)[1]
            end, stops = max(origin + len(own), content_end), False
        return Reply(start, min(self._said(i, content_end, end), end), end, stops)

    def _said(self, i: int, content_end: int, end: int) -> int:
        message, text = self._chat.messages[i], self._text
        if i in self._ends and "tool_calls" not in message:
            space = message["content"][len(message["content"].rstrip()) :]
            return content_end + len(space) * text.startswith(space, content_end)
        rest = text[content_end:end].rstrip()
        for closing in (self._template.glue.get(3, "").strip(), *self._template.closings):
            rest = rest.removesuffix(closing).rstrip()
        return content_end + len(rest)

    def _header(self, i: int, anchor: int | None) -> str:
        prompt, header = self._since(anchor, i, is_prompt=True)
        if header == prompt:
            return header
        header = _OPEN_TAG.sub("", header)
        closed = prompt[: shared(prompt, self._since(anchor, i, is_prompt=False)[0])]
        is_continued = self._chat.messages[i - 1]["role"] == "assistant"
        if len(header) < len(closed.removesuffix("<think>").rstrip()) and not is_continued:
            raise BadRow(f"the chat template does not show where a reply starts. {_ELSE}")
        return header

    def _since(self, anchor: int | None, count: int, is_prompt: bool) -> tuple[str, str]:
        """Render the first messages. Give what follows the anchor, and what the row shares."""
        messages, origin = self._marked.messages, 0 if anchor is None else self._ends[anchor]
        if count > _FEW and (earlier := bisect_right(self._replies, anchor or 0)):
            kept = messages[: self._replies[0]] + messages[self._replies[earlier - 1] : count]
        else:
            kept = messages[:count]
        own = self._template.render(self._marked._replace(messages=kept), is_prompt)
        own = MARK.sub("", own if anchor is None else own.rpartition(mark(anchor))[2])
        return own, own[: shared(own, self._text[origin : origin + len(own)])]

    def _with_harmless_marks(self) -> tuple[Chat, str]:
        """Mark all messages; or, if the template reads how some kind of them ends, all others."""
        kinds: dict[object, list[int]] = {}
        for i, m in enumerate(self._chat.messages):
            if m["role"] != "assistant" or m["content"]:
                end = m["content"].rstrip()[-24:]
                kind = m["role"], "tool_calls" in m, not end, *_LAST_TAG.findall(end)
                kinds.setdefault(i if len(self._chat.messages) <= _FEW else kind, []).append(i)
        found = self._try([i for each in kinds.values() for i in each])
        found = found or self._try([i for each in kinds.values() if self._try(each) for i in each])
        if not found:
            raise BadRow(f"the chat template's text cannot be traced to the messages. {_ELSE}")
        return found

    def _try(self, places: Collection[int]) -> tuple[Chat, str] | None:
        """Give the conversation with these marks and its text, unless they change the rest."""
        messages = list(self._chat.messages)
        for i in places:
            messages[i] = messages[i] | {"content": with_mark(messages[i]["content"], i)}
        rendered = self._template.render(marked := self._chat._replace(messages=messages))
        return (marked, rendered) if MARK.sub("", rendered) == self._text else None
