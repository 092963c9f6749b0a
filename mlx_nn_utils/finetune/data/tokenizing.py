"""Turning many texts at once into tokens, and the spans of their targets into masks."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from .chat.replies import Span
from .chat.template import shared

_SAMPLE = "One line,\n\n and another."
_MANY = 16
"""For fewer texts, looking for a start that they share costs more than it saves."""
_START, _END = itemgetter(0), itemgetter(1)


class Templated(NamedTuple):
    """A chat template's text, and the spans of its targets, or None if all tokens are."""

    text: str
    spans: list[Span] | None


class Plain(NamedTuple):
    """A text that gets a BOS token, if the model has those, and an EOS token."""

    text: str
    prompt: str = ""
    """The start of the text that is no target."""
    has_reply: bool = False


Rendered = Templated | Plain


class Encoded(NamedTuple):
    """One sequence. The mask has a 1 for each token that is a target."""

    tokens: list[int]
    mask: bytearray


class BatchTokenizer:
    """Calls a tokenizer once for many texts."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._bos, self._eos = tokenizer.bos_token_id, tokenizer.eos_token_id
        self._stops = tokenizer.eos_token_ids
        # Only the backend tells where each token lies in the text. A tokenizer may do more than it.
        backend: Any = getattr(tokenizer, "backend_tokenizer", None)
        is_same = backend and all(
            tokenizer.encode(_SAMPLE, add_special_tokens=adds)
            == backend.encode(_SAMPLE, add_special_tokens=adds).ids
            for adds in (False, True)
        )
        self._backend = backend if is_same else None
        added = backend.get_added_tokens_decoder().values() if is_same else ()
        self._specials = [
            x.content for x in added if x.special and not (x.normalized or x.single_word)
        ]

    def __call__(self, sequences: Sequence[Rendered]) -> Iterator[Encoded]:
        """Encode the sequences, in their order."""
        plain = [each for each in sequences if isinstance(each, Plain)]
        templated = [each for each in sequences if isinstance(each, Templated)]
        texts = self._ids([each.text for each in plain], adds_special=True)
        prompts = self._ids([each.prompt for each in plain if each.prompt], adds_special=True)
        whole = self._whole([each.text for each in templated if each.spans is None])
        masked = self._masked([each for each in templated if each.spans is not None])
        for each in sequences:
            if isinstance(each, Plain):
                yield self._plain(next(texts), next(prompts) if each.prompt else [])
            elif each.spans is None:
                yield Encoded(tokens := next(whole), bytearray(b"\1") * len(tokens))
            else:
                yield next(masked)

    def _plain(self, tokens: list[int], prompt: list[int]) -> Encoded:
        tokens, prompt = (x[1:] if x[:2] == [self._bos] * 2 else x for x in (tokens, prompt))
        first = shared(prompt, tokens)
        if self._eos is not None and not self._stops.intersection(tokens[-1:]):
            tokens.append(self._eos)
        return Encoded(tokens, _mask(len(tokens), [(first, len(tokens))]))

    def _head(self, texts: list[str]) -> tuple[int, list[int]]:
        """Give the length and the tokens of a start that all texts share, as a system prompt.

        It is tokenized only once. It ends before a special token, at which a tokenizer starts anew.
        """
        if len(texts) < _MANY:
            return 0, []
        start = texts[0][: shared(min(texts), max(texts))]
        length = max(map(start.rfind, self._specials), default=0)
        if length > 0:
            head, rest, whole = self._ids([start[:length], texts[0][length:], texts[0]])
            if head + rest == whole:
                return length, head
        return 0, []

    def _whole(self, texts: list[str]) -> Iterator[list[int]]:
        length, head = self._head(texts)
        return (head + rest for rest in self._ids([text[length:] for text in texts]))

    def _masked(self, sequences: list[Templated]) -> Iterator[Encoded]:
        """Make each token a target that has a character in one of the spans."""
        if not self._backend:
            yield from map(self._masked_without_offsets, sequences)
            return
        texts = [each.text for each in sequences]
        first = min((span[0] for each in sequences for span in each.spans or ()), default=0)
        length, head = self._head(texts)
        length, head = (length, head) if length <= first else (0, [])
        rests = [text[length:] for text in texts]
        encodings = self._backend.encode_batch(rests, add_special_tokens=False)
        for (_, spans), encoding in zip(sequences, encodings, strict=True):
            offsets = encoding.offsets
            bounds = [
                (
                    len(head) + bisect_right(offsets, a - length, key=_END),
                    len(head) + bisect_left(offsets, b - length, key=_START),
                )
                for a, b in spans or ()
            ]
            yield Encoded(head + encoding.ids, _mask(len(head) + len(offsets), bounds))

    def _masked_without_offsets(self, sequence: Templated) -> Encoded:
        """Count the tokens before each end of a span, from the last end at which a token ended."""
        text, spans = sequence.text, sequence.spans or []
        tokens, before, start, count = self._bare(text), {}, 0, 0
        for end in sorted({end for span in spans for end in span}):
            piece = self._bare(text[start:end])
            if piece == tokens[count : count + len(piece)]:
                start, count = end, count + len(piece)
                before[end] = count
            else:
                before[end] = shared(self._bare(text[:end]), tokens)
        return Encoded(tokens, _mask(len(tokens), [(before[a], before[b]) for a, b in spans]))

    def _ids(self, texts: list[str], adds_special: bool = False) -> Iterator[list[int]]:
        if self._backend:
            encodings = self._backend.encode_batch_fast(texts, add_special_tokens=adds_special)
            return (encoding.ids for encoding in encodings)
        return (list(self._tokenizer.encode(x, add_special_tokens=adds_special)) for x in texts)

    def _bare(self, text: str) -> list[int]:
        return next(self._ids([text]))


def _mask(length: int, bounds: list[Span]) -> bytearray:
    mask = bytearray(length)
    for first, stop in bounds:
        mask[first:stop] = b"\1" * (stop - first)
    return mask
