"""The costs of a language model's pass, from the shapes of its weights alone."""

from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from .. import trees
from .._mlx.liveness import Liveness, liveness
from ..modules.hooks import Level, hooked, plain_class
from ..modules.parameters import swapped_parameters
from ..planning.costs import BlockCost, Costs, Option
from ..planning.strategies import KEEP, RECOMPUTE, STREAM
from .caches import for_slices, is_recurrent
from .chunking import Chunking, divided_size
from .losses import default_chunk_size
from .probing import blocks_of
from .streaming import default_slice_size

_RECURRENT_TOKENS = 32
"""A recurrence has operations for each token, so it is traced on so many and scaled up."""

_LOGITS_COPIES, _HIDDEN_COPIES, _SLICED_COPIES, _HEAD_SUMS = 3.5, 3, 6, 2
"""What the head holds of a chunk's logits and of the hidden state; what a streamed block holds of
its input; and the float32 sums of a trained head's gradient."""

_PREFIX_COPIES = 1


class _Block(NamedTuple):
    """What one block takes at one shape."""

    path: str
    memory: Liveness
    input: int
    gradients: int
    has_gradient: bool
    slice_size: int


class Estimate:
    """Traces a batch of ``rows`` by ``length`` tokens through an unevaluated model.

    Attributes:
        vocabulary: The logits of a token.
    """

    def __init__(self, model: Any, rows: int, length: int) -> None:
        blocks, paths = blocks_of(model), {id(m): path for path, m in model.named_modules()}
        caches = model.make_cache() if hasattr(model, "make_cache") else []
        caches = caches[-len(blocks) :]  # One before them is the embedding's, as in LongCat.
        self._caches = dict(zip(map(id, blocks), map(for_slices, caches), strict=False))
        self._outer = trees.nbytes(model.trainable_parameters())
        self._outer -= sum(trees.nbytes(block.trainable_parameters()) for block in blocks)
        self._has_gradient, self._length, self._tokens = self._outer > 0, length, rows * length
        self._blocks: list[_Block] = []
        self._kinds: dict[Any, Liveness] = {}
        with ExitStack() as hooks:
            for block in blocks:
                note = partial(self._note, paths[id(block)], block)
                hooks.enter_context(hooked([block], Level.WATCH, note))
            self.vocabulary: int = model(mx.ones((rows, length), mx.int32)).shape[-1]
        if not self._blocks:
            raise ValueError("the model calls no block in model.layers")

    def sizes(self, chunking: Chunking) -> tuple[int, set[int]]:
        """Give the tokens of the head's chunks, and those of the blocks' slices."""
        slices = {divided_size(b.slice_size, chunking[0]) for b in self._blocks if chunking[0]}
        return divided_size(default_chunk_size(self.vocabulary), chunking[1]), slices

    def costs(
        self, chunking: Chunking, reads: dict[str, int], head_read: int = 0, shared: int = 0
    ) -> Costs:
        """Give the costs, if the blocks, by path, and the head must first read so many bytes.

        The rows have ``shared`` positions in common.
        """
        blocks = [self._cost(b, chunking[0], reads.get(b.path, 0), shared) for b in self._blocks]
        hidden, chunk = self._blocks[-1].input, min(self.sizes(chunking)[0], self._tokens)
        head = int(_LOGITS_COPIES * 4 * chunk * self.vocabulary) + _HIDDEN_COPIES * hidden
        sums = _HEAD_SUMS * self._outer
        return Costs(blocks, max(head + head_read, sums), sums, self._outer)

    def frozen_bytes(self, tokens: int) -> int:
        """Count the results and the caches of the blocks without a gradient, for one row."""
        inputs = sum(block.input for block in self._blocks if not block.has_gradient)
        return 2 * inputs * tokens // self._tokens

    def _cost(self, block: _Block, slices: int, read: int, shared: int) -> BlockCost:
        spared = shared / self._length - shared / self._tokens
        # Each row still has a copy of the prefix's keys and values.
        copies = int(_PREFIX_COPIES * spared * block.input)
        kept, (held, peak) = int(block.input * (1 - spared)) * block.has_gradient, block.memory
        held, part = int(held * (1 - spared)) + copies, 1 - spared
        options = {KEEP: Option((held + read) * block.has_gradient, 0)}
        options |= {RECOMPUTE: Option(kept, 1)} if kept else {}
        if slices:
            part = min(divided_size(block.slice_size, slices) / self._length, part)
            options = {STREAM: Option(kept, 0)}
        peak = int((peak - block.gradients) * part) + block.gradients + 2 * copies
        peak += (block.gradients + _SLICED_COPIES * kept) * bool(slices)
        work = peak + read + 2 * block.input
        return BlockCost(block.path, options, work, block.gradients, bool(kept))

    def _note(self, path: str, block: Any, call: Any, x: mx.array, /, *args: Any, **kw: Any) -> Any:
        gradients, cache = trees.nbytes(block.trainable_parameters()), self._caches.get(id(block))
        self._has_gradient |= gradients > 0
        length = min(self._length, _RECURRENT_TOKENS) if is_recurrent(cache) else self._length
        x, args, kw = _resized((x, args, kw), self._length, length)
        leaves = trees.leaves([x, args, kw, block.parameters()])
        shapes = [(y.shape, y.dtype) if isinstance(y, mx.array) else type(y) for y in leaves]
        kind = plain_class(block), gradients, self._has_gradient, *shapes
        if kind not in self._kinds:
            found = _traced(block, call, x, args, kw, self._has_gradient)
            self._kinds[kind] = Liveness(*(size * self._length // length for size in found))
        size = x.nbytes * self._length // length
        facts = size, gradients, self._has_gradient, default_slice_size(cache)
        self._blocks.append(_Block(path, self._kinds[kind], *facts))
        return _resized(call(x, *args, **kw), length, self._length)


def _resized(tree: Any, old: int, new: int) -> Any:
    """Give the arrays that have ``old`` tokens so many ``new`` ones."""

    def resized(x: Any) -> Any:
        has_tokens = old != new and isinstance(x, mx.array) and x.shape[1:2] == (old,)
        return mx.zeros((len(x), new, *x.shape[2:]), x.dtype) if has_tokens else x

    return trees.map_leaves(resized, tree)


def _traced(
    block: nn.Module, call: Any, x: mx.array, args: Any, kwargs: Any, has_gradient: bool
) -> Liveness:
    given = [x, mx.zeros_like(x), block.parameters(), args, kwargs]
    leaves = trees.leaves(given)
    inputs = [leaf for leaf in leaves if isinstance(leaf, mx.array)]

    def forward(x: mx.array, trainable: Any, seed: mx.array, args: Any, kwargs: Any) -> Any:
        with swapped_parameters(block, trainable):
            y = trees.leaves(call(x, *args, **kwargs))[0]
        return (y * seed).sum(), y

    def both(with_weights: bool, *arrays: mx.array) -> list[mx.array]:
        rest = iter(arrays)
        filled = [next(rest) if isinstance(leaf, mx.array) else leaf for leaf in leaves]
        x, seed, parameters, *others = trees.with_leaves(given, filled)
        with swapped_parameters(block, parameters):
            trainable = block.trainable_parameters() if with_weights else {}
            if not has_gradient:
                return [forward(x, {}, seed, *others)[1]]
            (_, y), gradients = mx.value_and_grad(forward, (0, 1))(x, trainable, seed, *others)
        return [y, *trees.leaves(gradients)]

    try:
        return liveness(partial(both, True), inputs)
    except ValueError:  # MLX cannot describe the gradient of experts' weights, or a GPU's kernel.
        with mx.stream(mx.cpu):
            held, peak = liveness(partial(both, False), inputs)
        return Liveness(held, peak + trees.nbytes(block.trainable_parameters()))
