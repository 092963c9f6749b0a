"""Turning many texts at once into tokens, and the spans of their targets into masks."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from .chat.replies import Span
from .chat.template import shared

_SAMPLE = "One line,\n\n and another."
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

    def __call__(self, sequences: Sequence[Rendered]) -> Iterator[Encoded]:
        """Encode the sequences, in their order."""
        plain = [each for each in sequences if isinstance(each, Plain)]
        templated = [each for each in sequences if isinstance(each, Templated)]
        texts = self._ids([each.text for each in plain], adds_special=True)
        prompts = self._ids([each.prompt for each in plain if each.prompt], adds_special=True)
        whole = self._ids([each.text for each in templated if each.spans is None])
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

    def _masked(self, sequences: list[Templated]) -> Iterator[Encoded]:
        """Make each token a target that has a character in one of the spans."""
        if not self._backend:
            yield from map(self._masked_without_offsets, sequences)
            return
        texts = [each.text for each in sequences]
        encodings = self._backend.encode_batch(texts, add_special_tokens=False)
        for (_, spans), encoding in zip(sequences, encodings, strict=True):
            offsets = encoding.offsets
            bounds = [
                (bisect_right(offsets, a, key=_END), bisect_left(offsets, b, key=_START))
                for a, b in spans or ()
            ]
            yield Encoded(encoding.ids, _mask(len(offsets), bounds))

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
