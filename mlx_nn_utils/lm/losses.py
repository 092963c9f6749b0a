"""The next-token loss and log-probabilities, with the head computed in chunks."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..chunking.chunked import chunked_loss, chunked_map
from ..precision import widen
from ..rows import require_count
from .head import Cut, find_cut
from .last_mlp import LastMlp, find_last_mlp
from .targets import max_targets_of, positions_of

_CPU_LOGITS, _GPU_LOGITS = 2**21, 2**25
"""The logits of a chunk. A GPU needs more rows to be busy."""
_LEAST_ROWS = 32


def make_loss(model: nn.Module, *, chunk_size: int | None = None) -> "NextTokenLoss":
    """Make ``loss(model, batch, lengths=None, *, mask=None, **inputs)``, the next-token loss.

    It gives the mean cross-entropy in float32, and the number of tokens that it is a mean over.
    As in mlx-lm's ``default_loss``, each row of ``lengths`` holds the first and the last position
    of the targets that count. ``mask`` has the shape ``(batch, length - 1)``, and is true where the
    target counts. With neither, all do. ``inputs``, such as ``input_embeddings``, go to the model.

    Args:
        model: A model that maps tokens to logits.
        chunk_size: The tokens whose logits are alive at once; by default a number that suits the
            vocabulary and the device.
    """
    return chunked_head(model, chunk_size, "[make_loss]")


def make_log_probs(model: nn.Module, *, chunk_size: int | None = None) -> Callable[..., mx.array]:
    """Make ``log_probs(model, tokens, mask=None)``: each next token's log-probability, in float32.

    The result and the mask have the shape ``(batch, length - 1)``. Where the mask is false, the
    result is 0, and the head is not computed. The function also takes other models of the same
    class, such as a frozen reference. The arguments are those of :func:`make_loss`.
    """
    return chunked_head(model, chunk_size, "[make_log_probs]").log_probs


def chunked_head(model: nn.Module, chunk_size: int | None, who: str) -> "NextTokenLoss":
    """Make the loss of a model, cut before its head. Errors name ``who``."""
    if chunk_size is not None:
        require_count(chunk_size, f"{who} chunk_size")
    cut = find_cut(model, who)
    size = chunk_size or default_chunk_size(cut.vocabulary)
    return NextTokenLoss(cut, size, find_last_mlp(model, cut))


def default_chunk_size(vocabulary: int) -> int:
    """Give the tokens of a chunk that suit the device."""
    rows = (_CPU_LOGITS if mx.default_device() == mx.cpu else _GPU_LOGITS) // vocabulary
    return max(1 << max(rows.bit_length() - 1, 0), _LEAST_ROWS)


@dataclass(frozen=True)
class NextTokenLoss:
    """What :func:`make_loss` gives. The logits are divided by ``temperature``."""

    cut: Cut
    chunk_size: int
    last_mlp: LastMlp | None = None
    temperature: float = 1.0

    def __call__(
        self, model: nn.Module, batch: Any, lengths: Any = None, *, mask: Any = None, **inputs: Any
    ) -> tuple[mx.array, mx.array]:
        return self.with_max_targets(None, model, batch, lengths, mask=mask, **inputs)

    def with_max_targets(
        self,
        max_targets: int | None,
        model: nn.Module,
        batch: Any,
        lengths: Any = None,
        /,
        mask: Any = None,
        **inputs: Any,
    ) -> tuple[mx.array, mx.array]:
        """Give the loss, knowing that no more than ``max_targets`` targets count."""
        who = self.cut.who
        batch = _require_tokens(batch, who)
        mask = require_mask(mask, batch[:, 1:].shape, who)
        mask = mask if lengths is None else mask & _between(batch, lengths, who)
        return self.weighted(model, batch, mask, max_targets, inputs)

    def weighted(
        self,
        model: nn.Module,
        tokens: mx.array,
        weights: mx.array,
        max_targets: int | None,
        inputs: dict[str, Any] | None = None,
    ) -> tuple[mx.array, mx.array]:
        """Give the loss and its count, if each target counts so many times."""
        mask = weights.astype(mx.bool_)
        max_targets = max_targets_of(mask) if max_targets is None else max_targets
        hidden = self._hidden(model, tokens, mask, max_targets, inputs or {})
        rows = [hidden.flatten(0, 1), tokens[:, 1:].flatten(), weights.flatten()]
        if (chosen := positions_of(mask, max_targets)) is not None:
            rows = [array[chosen] for array in rows]
        with self.cut.for_chunks(model, rows[0]):
            total = chunked_loss(partial(_summed, self, model), *rows, chunk_size=self.chunk_size)
        return total / mx.maximum(count := weights.sum(), 1), count

    def log_probs(self, model: nn.Module, tokens: Any, mask: Any = None) -> mx.array:
        """Give the log-probability of each next token."""
        tokens = _require_tokens(tokens, self.cut.who)
        return self.of_last(model, tokens, tokens.shape[1] - 1, mask)

    def of_last(self, model: nn.Module, rows: mx.array, count: int, mask: Any) -> mx.array:
        """Give the log-probabilities of the last ``count`` tokens of rows, in any batch axes."""
        tokens, targets = rows.flatten(0, -2), rows[..., -count:]
        if mask is None:
            needed, most = mx.ones(targets.shape, mx.bool_), targets.size
        else:
            needed = require_mask(mask, targets.shape, self.cut.who)
            most = max_targets_of(needed)
        padding = [(0, 0), (tokens.shape[1] - 1 - count, 0)]
        hidden = self._hidden(model, tokens, mx.pad(needed.flatten(0, -2), padding), most, {})
        return self.of_hidden(model, hidden[:, -count:], targets, mask, most)

    def of_hidden(
        self,
        model: nn.Module,
        hidden: mx.array,
        targets: mx.array,
        mask: Any,
        max_targets: int | None = None,
    ) -> mx.array:
        """Give the log-probability of each target, from the hidden state before it."""
        rows, chosen = [hidden.flatten(0, -2), targets.flatten()], None
        if mask is not None:
            mask = require_mask(mask, targets.shape, self.cut.who)
            chosen = positions_of(mask, max_targets or max_targets_of(mask))
        rows = rows if chosen is None else [array[chosen] for array in rows]
        with self.cut.for_chunks(model, rows[0]):
            losses = chunked_map(partial(_nll, self, model), *rows, chunk_size=self.chunk_size)
        if chosen is not None:
            losses = mx.zeros(targets.size, losses.dtype).at[chosen].add(losses)
        found: mx.array = -losses.reshape(targets.shape)
        return found if mask is None else mx.where(mask, found, 0)

    def _hidden(
        self, model: nn.Module, tokens: mx.array, mask: mx.array, most: int, inputs: dict[str, Any]
    ) -> mx.array:
        """Give the hidden state before each next token. It is right where ``mask`` is true."""
        shape, embeddings = tokens[:, :-1].shape, inputs.get("input_embeddings")
        if embeddings is not None and embeddings.shape[:2] == tokens.shape:
            inputs["input_embeddings"] = embeddings[:, :-1]
        with self.last_mlp.only_for(model, mask, most) if self.last_mlp else nullcontext():
            hidden = self.cut.trunk(model, tokens[:, :-1], **inputs)
        if hidden.shape[:2] != shape:
            raise ValueError(
                f"{self.cut.who} With {', '.join(inputs)}, the model gave {hidden.shape[:2]} "
                f"positions for {shape} tokens. Give the batch a token for each position."
            )
        return hidden


def _nll(loss: NextTokenLoss, model: nn.Module, hidden: mx.array, targets: mx.array) -> mx.array:
    logits = widen(loss.cut.head(model, hidden))
    scaled = logits if loss.temperature == 1 else logits / loss.temperature
    return nn.losses.cross_entropy(scaled, targets)


def _summed(
    loss: NextTokenLoss, model: nn.Module, hidden: mx.array, targets: mx.array, weights: mx.array
) -> mx.array:
    losses = _nll(loss, model, hidden, targets)
    return mx.where(weights, losses if weights.dtype == mx.bool_ else losses * weights, 0).sum()


def require_mask(given: Any, shape: tuple[int, ...], who: str) -> mx.array:
    """Give a boolean mask of the targets' ``shape``. None stands for all."""
    if given is None:
        return mx.ones(shape, mx.bool_)
    mask = given if isinstance(given, mx.array) else mx.array(given)
    if mask.shape != shape:
        raise ValueError(
            f"{who} mask must have one entry for each target, the shape {shape}, but has "
            f"{mask.shape}. A row's first token is no target: for a mask of tokens, pass "
            "mask[:, 1:]."
        )
    return mx.stop_gradient(mask.astype(mx.bool_))


def _require_tokens(given: Any, who: str) -> mx.array:
    """Give a batch of at least one row of two tokens."""
    tokens = given if isinstance(given, mx.array) else mx.array(given)
    if tokens.ndim == 2 and (not len(tokens) or tokens.shape[1] < 2):
        raise ValueError(
            f"{who} The batch of the shape {tokens.shape} has no token to predict. It needs at "
            "least one row of two tokens; skip empty batches."
        )
    if tokens.ndim != 2 or not mx.issubdtype(tokens.dtype, mx.integer):
        raise ValueError(
            f"{who} The tokens must be integers of the shape (batch, length), but are "
            f"{tokens.dtype} {tokens.shape}. For one sequence, pass tokens[None]."
        )
    return tokens


def _between(batch: mx.array, given: Any, who: str) -> mx.array:
    lengths = given if isinstance(given, mx.array) else mx.array(given)
    if lengths.shape != (len(batch), 2):
        raise ValueError(
            f"{who} lengths must have the shape {(len(batch), 2)}, but has {lengths.shape}. Give "
            "each row the first and the last position of the targets that count, or pass mask=."
        )
    positions = mx.arange(1, batch.shape[1])
    return (positions >= lengths[:, :1]) & (positions <= lengths[:, 1:])
