"""Rendering conversations with their targets, most of them with one run of the template.

Checking a text and finding its replies takes several runs. So that is done once for each sequence
of roles, with placeholders for the contents. A row whose own text is that outline with its contents
filled in has lost nothing, and has its targets in the same places.
"""

import re
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

from transformers.utils import chat_template_utils

from ..forms.messages import Chat
from ..rows import BadRow, Row
from .omissions import check_omissions, check_roles
from .replies import Span
from .targets import STOPPED, stopped, with_targets
from .template import Template

READY_MADE = "already have the chat template, and do not get it again"
CLOSED = "already have a token that ends their text, and do not get it again"

_PLACEHOLDER = re.compile(r"qzTEXT(\d+)TXETzq")
_MOST_MESSAGES, _MOST_OUTLINES = 16, 1000

Targeted = tuple[str, list[Span] | None]
"""A text, and the spans of its targets, or None if all are."""


class _Outline(NamedTuple):
    rendered: str
    """The template's text, as a format string for the contents."""
    final: str
    """The same, with any stop token that it gets."""
    order: list[int]
    """The messages in the order in which it has them."""
    bounds: list[tuple[int, int]] | None
    """For each end of each span, how many contents come before it, and other characters."""
    adjustments: set[str]
    render: Callable[[Chat], str]

    @classmethod
    def of(cls, template: Template, blank: Chat, targeted: Targeted, row: Row) -> "_Outline":
        rendered = template.apply(blank)
        render = _directly(template, blank, rendered) or template.apply
        final, spans = targeted
        parts = [_PLACEHOLDER.subn("", final[:end]) for span in spans or () for end in span]
        bounds = None if spans is None else [(count, len(rest)) for rest, count in parts]
        forms = (text.replace("{", "{{").replace("}", "}}") for text in (rendered, final))
        rendered, final_form = (_PLACEHOLDER.sub(r"{\1}", form) for form in forms)
        order = list(map(int, _PLACEHOLDER.findall(final)))
        return cls(rendered, final_form, order, bounds, row.adjustments, render)

    def fill(self, chat: Chat) -> Targeted | None:
        contents, text = [message["content"] for message in chat.messages], self.render(chat)
        if self.rendered.format(*contents) != text:
            contents = list(map(str.strip, contents))
            if self.rendered.format(*contents) != text:
                return None
        text = text if self.final == self.rendered else self.final.format(*contents)
        if self.bounds is None:
            return text, None
        before = [0, *accumulate([len(contents[i]) for i in self.order])]
        ends = [before[count] + rest for count, rest in self.bounds]
        return text, list(zip(ends[::2], ends[1::2], strict=True))


def _directly(template: Template, blank: Chat, text: str) -> Callable[[Chat], str] | None:
    """Give a function that runs the compiled template itself, if it gives ``text`` for ``blank``.

    Transformers takes three times as long to prepare a conversation as the template takes to run.
    """
    tokenizer = template.tokenizer

    def render(chat: Chat) -> str:
        try:
            given = variables | {"messages": chat.messages}
            context = environment.context_class(environment, given, compiled.name, compiled.blocks)
            return "".join(compiled.root_render_func(context))
        except Exception:  # The usual way tells what is wrong.
            return ""

    try:
        compiled = chat_template_utils._compile_jinja_template(tokenizer.get_chat_template(None))
    except (AttributeError, ValueError):  # It is not a template in Jinja, or the name has changed.
        return None
    environment = compiled.environment
    variables = {**compiled.globals, **tokenizer.special_tokens_map, "tools": None}
    variables |= {"documents": None, "add_generation_prompt": False}
    variables |= {"enable_thinking": tokenizer.has_thinking}
    return render if render(blank) == text else None


def _check_one_turn(template: Template, reply: str, i: int, row: Row) -> None:
    if template.has_turn(reply):
        fault = f"the reply in message {i + 1} holds a further turn, with the template's markers"
        row.drop("turns", fault, "Make each turn a message", "learn it all as one reply")


class Renderer:
    """Renders conversations with one template."""

    def __init__(self, template: Template) -> None:
        self._template = template
        self._outlines: dict[tuple[object, ...], _Outline | None] = {}

    def __call__(self, chat: Chat, train_on: str, row: Row) -> Targeted:
        """Render a conversation, whose targets are ``all``, its ``replies`` or the ``last``."""
        template = self._template
        for i, message in enumerate(chat.messages):
            if message["role"] in ("user", "system") and template.is_rendered(message["content"]):
                return self._ready_made(chat, i, train_on, row)
        chat = self._without_markers(chat, row)
        if template.is_dated:
            row.adjustments.add("got the run's date from the chat template")
        if (outline := self._outline(chat, train_on, row)) and (targeted := outline.fill(chat)):
            row.adjustments |= outline.adjustments
            return targeted
        return self._checked(chat, train_on, row)

    def _without_markers(self, chat: Chat, row: Row) -> Chat:
        """Take from the end of each reply the tokens that it will be closed with."""
        template, last = self._template, len(chat.messages) - 1
        for i, message in enumerate(chat.messages):
            if message["role"] != "assistant":
                continue
            _check_one_turn(template, content := template.unclosed(message["content"]), i, row)
            if content != message["content"] and (template.closings or i == last):
                row.adjustments.add(CLOSED)
                messages = list(chat.messages)
                messages[i] = message | {"content": content}
                chat = chat._replace(messages=messages)
        return chat

    def _checked(self, chat: Chat, train_on: str, row: Row) -> Targeted:
        check_roles(self._template, chat)
        chat, text = self._template.settle(chat)
        if chat.without_thinking:
            row.adjustments.add("have no reasoning, and are rendered with thinking off")
        check_omissions(self._template, chat, text, row)
        return with_targets(self._template, chat, text, train_on, row)

    def _outline(self, chat: Chat, train_on: str, row: Row) -> _Outline | None:
        if chat.tools or len(chat.messages) > _MOST_MESSAGES:
            return None
        shape: list[object] = [train_on]
        for message in chat.messages:
            role, start, weight = message["role"], message["content"][:1], message.get("weight")
            if len(message) > 2 + (weight in (0, 1)) or not message["content"].strip():
                return None
            if role == "assistant" and (start in "<[" or start.isspace()):
                return None  # It could go on as the generation prompt does.
            shape += (role, weight)
        if (key := tuple(shape)) not in self._outlines and len(self._outlines) < _MOST_OUTLINES:
            messages = [m | {"content": f"qzTEXT{i}TXETzq"} for i, m in enumerate(chat.messages)]
            blank, other = Chat(messages), Row({}, {}, row.config, row.features)
            try:
                targeted = self._checked(blank, train_on, other)
                self._outlines[key] = _Outline.of(self._template, blank, targeted, other)
            except BadRow:
                self._outlines[key] = None
        return self._outlines.get(key)

    def _ready_made(self, chat: Chat, i: int, train_on: str, row: Row) -> Targeted:
        """Take a prompt that has its template as it is, with the one reply that follows it."""
        template, (first, *others) = self._template, chat.messages
        is_alone = [m.keys() - {"weight"} for m in others] == [{"role", "content"}]
        is_alone = is_alone and others[0]["role"] == "assistant" and others[0].get("weight") != 0
        if i or chat.tools or not is_alone or not template.ends_with_header(first["content"]):
            raise BadRow(
                f"message {i + 1} already has the chat template's markers, and would get them "
                "again. Remove them, or write the whole conversation as a row of 'text'"
            )
        row.adjustments.add(READY_MADE)
        prompt, reply = template.with_bos(first["content"]), others[0]["content"]
        _check_one_turn(template, template.unclosed(reply), 1, row)
        space = template.space_after_header
        if not prompt.rstrip().endswith("think>") and prompt != prompt.rstrip() + space:
            prompt, reply = prompt.rstrip() + space, reply.removeprefix(space)
        text = prompt + reply
        if template.stops and not text.rstrip().endswith(template.stops):
            row.adjustments.add(STOPPED)
            ending = next(filter(template.stops.__contains__, template.closings[-1:]), None)
            text = stopped(template, text, ending or template.stop_after(others[0]))
        return text, None if train_on == "all" else [(len(prompt), len(text.rstrip()))]
