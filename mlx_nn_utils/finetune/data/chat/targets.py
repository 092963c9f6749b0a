"""Choosing the targets in the text of a conversation, and making the last reply stop.

Note [Teaching a model to stop]
Generation stops only at one of the tokenizer's ``eos_token_ids``. If the template closes a reply
with another token or with none, the last reply gets a stop token directly after its own text, and
so nothing else is generated before it. Earlier replies keep the template's closing, as a prompt
will have it, but it is no target: a model cannot tell which reply is the last.
"""

from ..forms.messages import Chat
from ..rows import BadRow, Row
from .replies import Span, Trace
from .template import Template

STOPPED = "got a stop token after the last reply"


def with_targets(
    template: Template, chat: Chat, text: str, train_on: str, row: Row
) -> tuple[str, list[Span] | None]:
    """Give the text to train on, and the spans of its targets, or None if all are."""
    messages = chat.messages
    muted = [i for i, message in enumerate(messages) if message.get("weight") == 0]
    # A reply that opens the conversation has no prompt.
    replies = {i for i, message in enumerate(messages) if i and message["role"] == "assistant"}
    wanted = sorted(replies.difference(muted))[-1 if train_on == "last" else 0 :]
    if train_on != "all" or muted:
        return _traced(template, chat, text, wanted, muted if train_on == "all" else None, row)
    is_last = wanted[-1:] == [len(messages) - 1]
    if not wanted or not template.stops or (is_last and text.rstrip().endswith(template.stops)):
        return text, None
    try:
        return _traced(template, chat, text, wanted, [], row)
    except BadRow:  # The replies cannot be found, but the end of the row can.
        if not text.rstrip().endswith(template.stops):
            row.adjustments.add(STOPPED)
            text = stopped(template, text, template.stop_after(messages[-1]))
        return text, None


def stopped(template: Template, text: str, stop: str) -> str:
    """End a text with ``stop``, in place of the template's closing if it has that."""
    closing = next(filter(text.rstrip().endswith, template.closings), None)
    return (text.rstrip().removesuffix(closing) if closing else text) + stop


def _traced(
    template: Template, chat: Chat, text: str, wanted: list[int], muted: list[int] | None, row: Row
) -> tuple[str, list[Span]]:
    """The targets are the ``wanted`` replies; or all but the ``muted`` messages, if given."""
    trace, messages = Trace(template, chat, text), chat.messages
    replies = [trace.reply(i) for i in wanted]
    spans, holes = [(reply.start, reply.end) for reply in replies], list[Span]()
    for i in muted or ():
        if i and messages[i]["role"] == "assistant":
            holes.append(((reply := trace.reply(i)).start, reply.end))
        else:
            holes.append(trace.prompt(i))
    if replies and not replies[-1].stops and template.stops:
        row.adjustments.add(STOPPED)
        *earlier, last = replies
        stop = template.stop_after(messages[wanted[-1]])
        rest = text[last.said :] if wanted[-1] < len(messages) - 1 else ""
        text, moved = text[: last.said] + stop + rest, len(stop)
        spans = [(r.start, r.end if r.stops else r.said) for r in earlier]
        spans.append((last.start, last.said + moved))
        holes = [(a + moved, b + moved) if a >= last.said else (a, b) for a, b in holes]
        holes += [(r.said, r.end) for r in earlier if not r.stops]
    return text, spans if muted is None else _between(holes, len(text))


def _between(holes: list[Span], length: int) -> list[Span]:
    spans, start = [], 0
    for first, end in sorted(hole for hole in holes if hole[0] < hole[1]):
        spans += [(start, first)] * (start < first)
        start = max(start, end)
    return spans + [(start, length)] * (start < length)
