"""The gradient over any number of completions of one prompt, in the memory of a few.

Note [Completions in micro-batches]
The prompt goes forward once, into the caches that generation uses. Each micro-batch of completions
is a region that reads those caches, so the backward pass takes one micro-batch after the other,
adds up the caches' gradients, and then goes through the prompt once. A micro-batch's first run is
only traced, since sampling has already given its values. Each block is recomputed, and gets its own
copy of its cache, which is repeated for the rows only within that call.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ... import trees
from ..._mlx.handles import node_id
from ..._mlx.nodes import Arrays, own_node, zeros
from ...engine.region import Region, repoint
from ...engine.tape import Tape
from ...modules.hooks import Level, hooked
from ...state.boundary import Opaque
from ..caches import parts_of
from ..losses import NextTokenLoss
from ..probing import blocks_of, differ, probing

Tokens = Sequence[int]
Term = Callable[[list[int], mx.array], mx.array]
"""Gives a sum from the numbers of some completions and their log-probabilities, padded with 0."""

_LEAST = 2
"""The positions of a pass. Many blocks take a single one for generation, without a gradient."""
_PROBE_PROMPT, _PROBE_COMPLETIONS = [1, 2, 3, 4], [[5, 6, 7], [3, 1, 2]]


@dataclass(frozen=True)
class Scorer:
    """Scores the completions of a prompt.

    Attributes:
        make_cache: Gives the model's empty caches. Without it, each completion is a whole row.
        rows: The completions of a micro-batch.
        is_streamed: Whether the blocks recompute themselves, in slices of whole rows.
        shares_caches: Whether a block reads what another has cached, which must then be kept.
    """

    loss: NextTokenLoss
    make_cache: Callable[[Any], list[Any]] | None
    rows: int
    is_streamed: bool = False
    shares_caches: bool = False

    def verified(self, model: nn.Module, warn: Callable[[str], None]) -> "Scorer":
        """Give a scorer that shares the prompt as generation would, or say why there is none."""
        for scorer in (self, replace(self, shares_caches=True)) if self.make_cache else ():
            try:
                with probing(model):
                    scorer._require_as_in_generation(model)
                return scorer
            except Exception as error:
                reason = str(error)
        if self.make_cache:
            warn(f"In training, the prompt runs again for each completion of this model: {reason}")
        return replace(self, make_cache=None, rows=1)

    def log_probs(self, model: nn.Module, prompt: Tokens, completions: Sequence[Tokens]) -> Arrays:
        """Evaluate the log-probability of each token of each completion."""
        cache, rest = self._prefix(model, prompt)
        found: dict[int, mx.array] = {}
        for numbers in self._micro_batches(completions):
            mx.eval(scores := self._scores(model, cache, rest, [completions[i] for i in numbers]))
            found |= {i: scores[row, : len(completions[i])] for row, i in enumerate(numbers)}
        return [found[i] for i in range(len(completions))]

    def zero_with_gradient(
        self, model: nn.Module, prompt: Tokens, completions: Sequence[Tokens], term: Term
    ) -> mx.array:
        """Give 0, with the gradient of the sum of ``term`` over all micro-batches."""
        cache, rest = self._prefix(model, prompt)
        terms = []
        with Tape() as tape:
            for numbers in self._micro_batches(completions):
                rows = [completions[i] for i in numbers]
                arguments = partial(term, numbers), model, cache, rest, rows
                terms.append(tape.record(_OnlyBackward(self._term, arguments)))
        return mx.stack(terms).sum()

    def _require_as_in_generation(self, model: nn.Module) -> None:
        assert self.make_cache
        ours = mx.stack(self.log_probs(model, _PROBE_PROMPT, _PROBE_COMPLETIONS))
        rows = mx.array([_PROBE_PROMPT + each for each in _PROBE_COMPLETIONS])
        hidden = self.loss.cut.trunk(model, rows[:, :-1], cache=self.make_cache(model))
        theirs = self.loss.of_hidden(model, hidden, rows[:, 1:], None)[:, -ours.shape[1] :]
        if differ(ours, theirs.astype(hidden.dtype)):
            raise ValueError("its blocks give another result through a repeated cache")

    def _micro_batches(self, completions: Sequence[Tokens]) -> list[list[int]]:
        """Put those of like length together. Each micro-batch is as wide as its own longest."""
        order = sorted(range(len(completions)), key=lambda i: len(completions[i]))
        return [order[start : start + self.rows] for start in range(0, len(order), self.rows)]

    def _prefix(self, model: nn.Module, prompt: Tokens) -> tuple[Any, Tokens]:
        """Give the caches after all of the prompt but its last token, and the tokens left over."""
        if not self.make_cache:
            return None, prompt
        cache = self.make_cache(model)
        if len(prompt) <= _LEAST:
            return cache, prompt
        for part in parts_of(cache):
            if hasattr(part, "step"):
                part.step = 1  # It gets no spare room.
        self._trunk(model, mx.array([prompt[:-1]]), cache, fills=True)
        return cache, prompt[-1:]

    def _term(self, term: Callable[[mx.array], mx.array], *arguments: Any) -> mx.array:
        return term(self._scores(*arguments))

    def _scores(self, model: nn.Module, cache: Any, rest: Tokens, rows: list[Tokens]) -> mx.array:
        width = max(_LEAST, *map(len, rows))
        tokens = mx.array([[*rest, *row] + [0] * (width - len(row)) for row in rows])
        mask = mx.arange(width) < mx.array([[len(row)] for row in rows])
        hidden = self._trunk(model, tokens[:, :-1], _copied(cache, 1), self.shares_caches)
        scores = self.loss.of_hidden(model, hidden[:, -width:], tokens[:, -width:], mask)
        return scores[:, : max(map(len, rows))]

    def _trunk(self, model: nn.Module, tokens: mx.array, cache: Any, fills: bool) -> mx.array:
        holders = filter(lambda each: each is not None, [*trees.leaves(cache), *parts_of(cache)])
        hook = _Recompute(dict.fromkeys(map(id, holders), True), len(tokens), fills)
        with hooked([] if self.is_streamed else blocks_of(model), Level.RECOMPUTE, hook):
            return self.loss.cut.trunk(model, tokens, **{"cache": cache} if cache else {})


class _OnlyBackward(Region):
    """A region whose first run is never evaluated. Its result is 0."""

    def run(self, wait_for: mx.array | None = None) -> tuple[Any, Arrays]:
        result, handles = super().run(wait_for)
        repoint([*handles, *self.outputs], {node_id(result): own_node(zeros(result))})
        return result, handles


@dataclass(frozen=True)
class _Recompute(Opaque):
    """The hook that calls a block as a region, with its caches repeated for ``rows``.

    Attributes:
        unused: By id, whether no block has yet got each object that is or holds a cache.
        fills: Whether the caches keep what the blocks add to them.
    """

    unused: dict[int, bool]
    rows: int
    fills: bool

    def __call__(self, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        leaves = trees.leaves(given := [args, kwargs])
        places = [i for i, leaf in enumerate(leaves) if id(leaf) in self.unused]
        caches = [leaves[i] for i in places]
        for i in places:
            if not (self.fills or self.unused[id(leaves[i])]):
                raise ValueError("two of its blocks share a cache")
            # The region must not hold the cache that will hold its results: that is a cycle.
            self.unused[id(leaves[i])], leaves[i] = False, _copied(leaves[i], 1)
        arguments = call, trees.with_leaves(given, leaves), places, self.rows, self.fills
        with Tape() as tape:
            result, states = tape.record(Region(_with_own_caches, arguments))
        for part, state in zip(parts_of(caches) if self.fills else [], states, strict=True):
            vars(part).update(state)
        return result


def _with_own_caches(call: Any, given: Any, places: list[int], rows: int, fills: bool) -> Any:
    leaves = trees.leaves(given)
    for i in places:
        leaves[i] = _copied(leaves[i], rows)
    args, kwargs = trees.with_leaves(given, leaves)
    result, parts = call(*args, **kwargs), parts_of([leaves[i] for i in places])
    return result, [dict(vars(part)) for part in parts if fills]


def _copied(cache: Any, rows: int) -> Any:
    """Copy the caches of one row for so many rows. Their arrays take no further memory."""

    def copied(leaf: Any) -> Any:
        if not isinstance(leaf, mx.array):
            return _copied(leaf, rows) if id(leaf) in inner else leaf
        is_narrow = rows > 1 and leaf.ndim > 1
        return mx.broadcast_to(leaf, (rows, *leaf.shape[1:])) if is_narrow else copy.copy(leaf)

    if cache is None or trees.is_branch(cache):
        return cache and trees.map_leaves(partial(_copied, rows=rows), cache)
    twin, inner = copy.copy(cache), set(map(id, getattr(cache, "caches", ())))
    vars(twin).update(trees.map_leaves(copied, dict(vars(cache))))
    return twin
