"""The gradient over any number of completions of one prompt, in the memory of a few.

Note [Completions in micro-batches]
The prompt goes forward once, into the caches that generation uses. Each micro-batch of completions
is a region that reads those caches, so the backward pass takes one micro-batch after the other,
adds up the caches' gradients, and then goes through the prompt once. A micro-batch's first run is
only traced, since sampling has already given its values. Each block is recomputed, and gets its own
copy of its cache, which is repeated for the rows only within that call.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .. import trees
from .._mlx.handles import node_id
from .._mlx.nodes import Arrays, own_node, zeros
from ..engine.region import Region, repoint
from ..engine.tape import Tape
from ..modules.hooks import Level, hooked
from ..precision import is_half
from .caches import parts_of
from .losses import NextTokenLoss
from .probing import blocks_of, differ, probing

Tokens = Sequence[int]
Term = Callable[[list[int], mx.array], mx.array]
"""Gives a sum from the numbers of some completions and their log-probabilities, padded with 0."""

_LEAST = 2
"""The positions of a pass. Many blocks take a single one for generation, without a gradient."""
_PROBE_PROMPT, _PROBE_COMPLETIONS = [1, 2, 3, 4], [[5, 6, 7], [3, 1]]


@dataclass(frozen=True)
class Scorer:
    """Scores the completions of a prompt.

    Attributes:
        make_cache: Gives the model's empty caches. Without it, each completion is a whole row.
        rows: The completions of a micro-batch.
        is_streamed: Whether the blocks recompute themselves, in slices of whole rows.
    """

    loss: NextTokenLoss
    make_cache: Callable[[Any], list[Any]] | None
    rows: int
    is_streamed: bool = False

    def verified(self, model: nn.Module, warn: Callable[[str], None]) -> "Scorer":
        """Give this if the caches give what whole rows do, or else say why not and go without."""
        whole, given = replace(self, make_cache=None, rows=1), (_PROBE_PROMPT, _PROBE_COMPLETIONS)
        if not self.make_cache:
            return whole
        try:
            with probing(model):
                is_rough = is_half(self.loss.cut.trunk(model, mx.array([_PROBE_PROMPT])))
                ours, theirs = (
                    mx.concatenate(each.log_probs(model, *given))
                    for each in (self, replace(whole, rows=self.rows))
                )
            if differ(ours, theirs.astype(mx.float16) if is_rough else theirs):
                raise ValueError("its blocks give another result through their caches")
        except Exception as error:
            warn(f"In training, the prompt runs again for each completion of this model: {error}.")
            return whole
        return self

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

    def _micro_batches(self, completions: Sequence[Tokens]) -> list[list[int]]:
        """Put those of like length together. Each micro-batch is as wide as its own longest."""
        order = sorted(range(len(completions)), key=lambda i: len(completions[i]))
        return [order[start : start + self.rows] for start in range(0, len(order), self.rows)]

    def _prefix(self, model: nn.Module, prompt: Tokens) -> tuple[Any, Tokens]:
        """Give the caches after all of the prompt but its last token, and the tokens left over."""
        if not self.make_cache or len(prompt) <= _LEAST:
            return None, prompt
        cache = self.make_cache(model)
        for part in parts_of(cache):
            if hasattr(part, "step"):
                part.step = 1  # It gets no spare room.
        with self._recomputing(model, cache, fills=True):
            self.loss.cut.trunk(model, mx.array([prompt[:-1]]), cache=cache)
        return cache, prompt[-1:]

    def _term(self, term: Callable[[mx.array], mx.array], *arguments: Any) -> mx.array:
        return term(self._scores(*arguments))

    def _scores(self, model: nn.Module, cache: Any, rest: Tokens, rows: list[Tokens]) -> mx.array:
        width = max(_LEAST, *map(len, rows))
        tokens = mx.array([[*rest, *row] + [0] * (width - len(row)) for row in rows])
        mask = mx.arange(width) < mx.array([[len(row)] for row in rows])
        given = {"cache": _copied(cache, 1)} if cache else {}
        with self._recomputing(model, given.get("cache"), fills=False):
            hidden = self.loss.cut.trunk(model, tokens[:, :-1], **given)
        scores = self.loss.of_hidden(model, hidden[:, -width:], tokens[:, -width:], mask)
        return scores[:, : max(map(len, rows))]

    @contextmanager
    def _recomputing(self, model: nn.Module, cache: Any, fills: bool) -> Iterator[None]:
        hook = partial(_recomputed, _ids(cache), fills)
        with hooked([] if self.is_streamed else blocks_of(model), Level.RECOMPUTE, hook):
            yield


class _OnlyBackward(Region):
    """A region whose first run is never evaluated. Its result is 0."""

    def run(self, wait_for: mx.array | None = None) -> tuple[Any, Arrays]:
        result, handles = super().run(wait_for)
        repoint([*handles, *self.outputs], {node_id(result): own_node(zeros(result))})
        return result, handles


def _recomputed(unused: dict[int, bool], fills: bool, call: Any, /, *args: Any, **kw: Any) -> Any:
    """Call a block as a region. Only if it ``fills`` its caches are they changed."""
    leaves = trees.leaves(given := [args, kw])
    places = [i for i, leaf in enumerate(leaves) if id(leaf) in unused]
    caches = [leaves[i] for i in places]
    for i in places:
        if not unused[id(leaves[i])]:
            raise ValueError("two of its blocks share a cache")
        # The region must not hold the cache that will hold its results: that is a cycle.
        unused[id(leaves[i])], leaves[i] = False, _copied(leaves[i], 1)
    region = Region(_with_own_caches, (call, trees.with_leaves(given, leaves), places, fills))
    with Tape() as tape:
        result, states = tape.record(region)
    for part, state in zip(parts_of(caches) if fills else [], states, strict=True):
        vars(part).update(state)
    return result


def _with_own_caches(call: Any, given: Any, places: list[int], fills: bool) -> Any:
    leaves = trees.leaves(given)
    rows = len(next(leaf for leaf in leaves if isinstance(leaf, mx.array)))
    for i in places:
        leaves[i] = _copied(leaves[i], rows)
    args, kwargs = trees.with_leaves(given, leaves)
    result, parts = call(*args, **kwargs), parts_of([leaves[i] for i in places])
    return result, [dict(vars(part)) for part in parts if fills]


def _ids(cache: Any) -> dict[int, bool]:
    """Mark each object as unused through which a block may get its cache."""
    return {id(each): True for each in [*trees.leaves(cache), *parts_of(cache)] if each is not None}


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
