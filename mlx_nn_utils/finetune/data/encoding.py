"""Turning a text or a conversation into tokens, and a mask of its targets."""

import datetime
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..config import Config
from . import formats, pairs
from .formats import BadRow, Chat, Row
from .templates import Span, Template, shared

NO_TEMPLATE = (
    "the model has no chat template for these messages. Use its instruct version, put a "
    "chat_template.jinja into its folder, or write rows of 'text', or 'prompt' and 'completion'"
)

_SAMPLE = "One line,\n\n and another."


class Encoded(NamedTuple):
    """One sequence. The mask has a 1 for each token that is a target."""

    tokens: list[int]
    mask: bytearray


class Encoder:
    """Encodes rows with one tokenizer."""

    def __init__(self, tokenizer: Any, config: Config, date: datetime.date) -> None:
        self._train_on = config.train_on
        self._tokenizer, self._template = tokenizer, Template(tokenizer)
        # Only the backend tells where each token lies in the text.
        backend: Any = getattr(tokenizer, "backend_tokenizer", None)
        sample = tokenizer.encode(_SAMPLE, add_special_tokens=False)
        is_same = backend and backend.encode(_SAMPLE, add_special_tokens=False).ids == sample
        self._backend = backend if is_same else None

    def supervised(self, row: Row) -> Sequence[Encoded]:
        """Give the one sequence of a row to learn from."""
        return [self._encode(formats.parse(*row), self._train_on)]

    def pair(self, row: Row) -> Sequence[Encoded]:
        """Give the chosen and the rejected sequence."""
        parsed, train_on = pairs.parse(*row), "last" if self._train_on == "last" else "replies"
        sides = [self._encode(side, train_on) for side in parsed]
        if isinstance(parsed[0], str) or sides[0].tokens == sides[1].tokens:
            common = shared(sides[0].tokens, sides[1].tokens)
            for side in sides:
                side.mask[:common] = bytes(common)
        return sides

    def as_messages(self, row: Row) -> dict[str, Any]:
        """Give the row as mlx-lm's datasets take it."""
        chat = formats.parse(*row)
        if isinstance(chat, str):
            return row.values
        if not self._tokenizer.has_chat_template:
            raise BadRow(NO_TEMPLATE)
        key = formats.feature(row.config, "chat")
        is_known = chat.is_plain or (key in row.first and all("role" in m for m in row.values[key]))
        return row.values if is_known else {key: chat.messages, "tools": chat.tools}

    def _encode(self, row: Chat | str, train_on: str) -> Encoded:
        """Encode a row, whose targets are ``all`` its tokens, its ``replies`` or the ``last``."""
        try:
            if isinstance(row, str):
                return self._plain("", row)
            if self._tokenizer.has_chat_template:
                return self._chat(row, train_on)
            if not row.is_plain:
                raise BadRow(NO_TEMPLATE)
            *prompts, completion = (message["content"] for message in row.messages)
            prompt = "\n\n".join(prompts)
            is_masked = train_on != "all"
            return self._plain(*((prompt, completion) if is_masked else ("", prompt + completion)))
        except (TypeError, ValueError) as error:
            raise BadRow(f"the tokenizer cannot take this row ({error!r})") from None

    def _plain(self, prompt: str, completion: str) -> Encoded:
        """Encode text between one BOS token, if the model has those, and one EOS token."""
        tokens, eos = self._with_bos(prompt + completion), self._tokenizer.eos_token_id
        first = shared(self._with_bos(prompt), tokens) if prompt else 0
        if eos is not None and not self._tokenizer.eos_token_ids.intersection(tokens[-1:]):
            tokens.append(eos)
        return Encoded(tokens, bytearray(first) + b"\1" * (len(tokens) - first))

    def _with_bos(self, text: str) -> list[int]:
        tokens: list[int] = self._tokenizer.encode(text)
        return tokens[1:] if tokens[:2] == [self._tokenizer.bos_token_id] * 2 else tokens

    def _chat(self, chat: Chat, train_on: str) -> Encoded:
        text = self._template.render(chat)
        if train_on == "all":
            return self._with_spans(text, [(0, len(text))])
        # A reply that opens the conversation has no prompt, and one of weight 0 is only context.
        replies = [i for i, m in enumerate(chat.messages) if i and m["role"] == "assistant"]
        replies = [i for i in replies if chat.messages[i].get("weight") != 0]
        wanted = replies[-1:] if train_on == "last" else replies
        return self._with_spans(text, self._template.replies(chat, text, wanted))

    def _with_spans(self, text: str, spans: list[Span]) -> Encoded:
        """Make each token a target that has a character in one of the spans."""
        if self._backend:
            encoding = self._backend.encode(text, add_special_tokens=False)
            tokens, (starts, ends) = encoding.ids, zip(*encoding.offsets or [(0, 0)], strict=True)
            bounds = [(bisect_right(ends, a), bisect_left(starts, b)) for a, b in spans]
        else:
            tokens = self._bare(text)
            before = {end: shared(self._bare(text[:end]), tokens) for s in spans for end in s}
            bounds = [(before[a], before[b]) for a, b in spans]
        mask = bytearray(len(tokens))
        for first, stop in bounds:
            mask[first:stop] = b"\1" * len(mask[first:stop])
        return Encoded(tokens, mask)

    def _bare(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))
