"""Running a tokenizer's chat template, and learning its habits from small conversations."""

import datetime
import json
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from ..forms.messages import Chat, Message
from ..rows import BadRow

MARK = re.compile(r"qzMARK(\d+)KRAMzq")

_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_FUNCTION = {"name": "f", "arguments": {"key": "value"}}
_CALL = {"id": "123456789", "type": "function", "function": _FUNCTION}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
ASKING = {"role": "user", "content": "a"}


def mark(i: int) -> str:
    """Give a word that no text has, and that no template changes."""
    return f"qzMARK{i}KRAMzq"


def with_mark(text: str, i: int) -> str:
    """Put the mark before any white space at the end, which a template may trim."""
    end = len(text.rstrip())
    return text[:end] + mark(i) + text[end:]


def shared(one: Sequence[Any], other: Sequence[Any]) -> int:
    """Count the items that two sequences start with alike."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(one), len(other)))


def with_calls(chat: Chat, change: Callable[[Message], Message]) -> Chat:
    """Change the function of each tool call."""

    def changed(message: Message) -> Message:
        calls = [c | {"function": change(c["function"])} for c in message.get("tool_calls", ())]
        return message | {"tool_calls": calls} if calls else message

    return chat._replace(messages=list(map(changed, chat.messages)))


class Dated:
    """A tokenizer whose chat template takes ``date`` for today. The tokenizer is not changed."""

    def __init__(self, tokenizer: Any, date: datetime.date) -> None:
        self._tokenizer, self._date = tokenizer, date

    def apply_chat_template(self, messages: Any, **options: Any) -> Any:
        """Render messages as the tokenizer does."""
        dated = self.get_chat_template(None, options.get("tools"))
        return self._tokenizer.apply_chat_template(messages, chat_template=dated, **options)

    def get_chat_template(self, *arguments: Any) -> str:
        """Transformers passes no function to a template, so the date goes into its source."""
        source = self._tokenizer.get_chat_template(*arguments)
        return _TODAY.sub(lambda call: f"{call[1]}{self._date.strftime(call[2])}{call[1]}", source)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)


class Template:
    """A tokenizer's chat template.

    Attributes:
        source: Its text, which is empty if it is written in Python.
        is_dated: Whether it asks for today's date.
        tokenizer: One that gives it the run's date instead.
    """

    def __init__(self, tokenizer: Any, date: datetime.date) -> None:
        sources = tokenizer.chat_template or ""
        self.source = sources if isinstance(sources, str) else "".join(sources.values())
        self.is_dated = bool(_TODAY.search(self.source))
        self.tokenizer = Dated(tokenizer, date) if self.is_dated else tokenizer

    def render(self, chat: Chat, is_prompt: bool = False) -> str:
        """Give the text of a conversation; as a prompt, with the header of the next reply."""
        if any("tool_calls" in m for m in chat.messages) and not self._takes_objects:
            chat = with_calls(
                chat, lambda f: f | {"arguments": json.dumps(f["arguments"], ensure_ascii=False)}
            )
        return self.apply(chat, is_prompt)

    def apply(self, chat: Chat, is_prompt: bool = False) -> str:
        """Render a conversation just as it is."""
        more = {"enable_thinking": False} if chat.without_thinking else {}
        try:
            text: str = self.tokenizer.apply_chat_template(
                chat.messages,
                tools=chat.tools,
                add_generation_prompt=is_prompt,
                tokenize=False,
                **more,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise BadRow(f"the chat template cannot take this row ({error!r:.300})") from None
        return text

    def settle(self, chat: Chat) -> tuple[Chat, str]:
        """Render a conversation, without thinking if the template demands reasoning otherwise."""
        try:
            return chat, self.render(chat)
        except BadRow as fault:
            chat = chat._replace(without_thinking=True)
            try:
                return chat, self.render(chat)
            except BadRow:
                raise fault from None

    def probe(self, *messages: Message) -> str:
        """Give the text of a made-up conversation, or nothing if the template refuses it."""
        try:
            return self.settle(Chat(list(messages)))[1]
        except BadRow:
            return ""

    @cached_property
    def stops(self) -> tuple[str, ...]:
        """The tokens at which generation stops. The tokenizer's own EOS token is the first."""
        eos = self.tokenizer.eos_token_id
        tokens = sorted(
            self.tokenizer.eos_token_ids - {None}, key=lambda token: (token != eos, token)
        )
        return tuple(filter(str.strip, (self.tokenizer.decode([token]) for token in tokens)))

    @cached_property
    def closings(self) -> tuple[str, ...]:
        """The special tokens that follow a reply, whether or not generation stops at them."""
        special = sorted(self.tokenizer.get_added_vocab(), key=len, reverse=True)
        after = (self.glue.get(i, "").lstrip() for i in (1, 3))
        return tuple(filter(str.strip, (next(filter(a.startswith, special), "") for a in after)))

    @cached_property
    def glue(self) -> dict[int, str]:
        """What follows each of two questions and their replies, and at -1 what comes first."""
        roles = ["user", "assistant"] * 2
        text = self.probe(*({"role": role, "content": mark(i)} for i, role in enumerate(roles)))
        pieces = MARK.split(text)
        return dict(zip([-1, *map(int, pieces[1::2])], pieces[::2], strict=True))

    def stop_after(self, reply: Message) -> str:
        """Give the token to end such a reply with: the next turn's header, if that is a stop."""
        return self._stops_after["tool_calls" in reply]

    @cached_property
    def _stops_after(self) -> list[str]:
        result = {"role": "tool", "content": "c", "tool_call_id": _CALL["id"]}
        found = []
        for reply, following in (
            ({"role": "assistant", "content": "b"}, ASKING),
            (_CALLING, result),
        ):
            short, long = self.probe(ASKING, reply), self.probe(ASKING, reply, following)
            rest = long[shared(short, long) :].lstrip()
            found.append(next(filter(rest.startswith, self.stops), self.stops[0]))
        return found

    def is_rendered(self, text: str) -> bool:
        """Tell a text that already starts as a turn does, or ends with the header of a reply."""
        start = text.lstrip().removeprefix(self._bos).lstrip()
        return start.startswith(self._openers) or self.ends_with_header(text)

    def ends_with_header(self, text: str) -> bool:
        """Tell a prompt that is ready for the model."""
        tag, header = self._header
        if not tag or tag not in text:
            return False
        return (
            "".join(text.split()).removesuffix("</think>").removesuffix("<think>").endswith(header)
        )

    @cached_property
    def space_after_header(self) -> str:
        """The white space that ends the header of a reply."""
        header = re.split("</?think>", self.glue.get(0, ""))[0]
        return header[len(header.rstrip()) :]

    def unclosed(self, reply: str) -> str:
        """Take from the end of a reply each token that closes a turn or stops generation."""
        ends, end = self.stops + self.closings, len(reply)
        stop = len(reply.rstrip())
        while reply.endswith(ends, 0, stop):
            stop = end = stop - max(len(x) for x in ends if reply.endswith(x, 0, stop))
            while reply[stop - 1 : stop].isspace():
                stop -= 1
        return reply[:end]

    def has_turn(self, text: str) -> bool:
        """Tell a text in which one turn ends and another starts."""
        for tag, between in self._between_turns:
            if tag in text and between in "".join(text.split()):
                return True
        return False

    @cached_property
    def _between_turns(self) -> list[tuple[str, str]]:
        """What stands before a reply and after it, without white space; each after a tag of it."""
        both = self._header[1], "".join(self.glue.get(1, "").split())
        return [(tag[0], each) for each in both if (tag := _TAG.search(each))]

    def with_bos(self, text: str) -> str:
        """Start a text with the BOS token, if the template does."""
        is_wanted = self.glue[-1].startswith(self._bos) and not text.startswith(self._bos)
        return self._bos * is_wanted + text

    @cached_property
    def _bos(self) -> str:
        """The BOS token, unless it opens each turn."""
        bos = str(self.tokenizer.bos_token or "")
        return "" if bos in self.glue.get(0, "") else bos

    @cached_property
    def _openers(self) -> tuple[str, ...]:
        """The header of a question from its first tag on, and that of a system prompt."""
        before = self.glue.get(1, "").strip()
        for end in (*self.closings, self._bos):
            before = before.removeprefix(end).lstrip() or before
        return (before, before.replace("user", "system")) if _TAG.match(before) else ()

    @cached_property
    def _header(self) -> tuple[str, str]:
        """What stands between a question and its reply, without white space; and its last tag."""
        header = "".join(re.split("</?think>", self.glue.get(0, ""))[0].split())
        return next(reversed(_TAG.findall(header)), ""), header

    @cached_property
    def _takes_objects(self) -> bool:
        """Whether it writes a call's arguments as JSON itself. If not, it needs a string."""
        try:
            return "{'key'" not in self.apply(Chat([ASKING, _CALLING]))
        except BadRow:
            return False
