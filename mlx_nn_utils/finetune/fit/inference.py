"""Fitting forward passes and generation, whose costs are estimated."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

from ... import trees
from ...lm.caches import parts_of
from ...lm.chunking import STREAMED
from ...lm.losses import NextTokenLoss
from ...offloading.inplace import keep_in_memory
from ..config import Config
from ..events import Working, emit
from ..model import pretrained
from ..model.vocabulary import vocabulary_size
from .choosing import Fit, budget_of, choose, rows_on_a_rank
from .estimated import Estimated, Forecast, forecast
from .placements import Placement, placements
from .steps import chunker_of

_SLACK = 2
"""MLX allocates for further operations while the earlier ones run."""
_CACHE_STEP = 256
"""mlx-lm's caches grow by so many tokens."""
_CACHE_COPIES = 2
"""A batch's cache is copied when it grows, and when rows join or leave."""
_MOST_GENERATING = 32


class Inference(NamedTuple):
    """A model that is ready to score and to generate within the budget.

    Attributes:
        rows: How many one rank may score in one pass.
        generating: How many may generate side by side.
        prefill: The tokens of all prompts that may go through the model in one pass.
    """

    model: Any
    loss: NextTokenLoss
    rows: int
    generating: int
    prefill: int


class RowSizes(NamedTuple):
    """The ``sequences`` in a row, their greatest ``length``, and that which generation reaches."""

    sequences: int
    length: int
    generated: int = 0


def fit_inference(load: Callable[[], Any], rows: RowSizes, config: Config) -> Inference:
    """Read the model that ``load`` gives lazily, as far as the budget has room for it."""
    budget = budget_of(config) - mx.get_active_memory()
    choices = placements(model := load(), config.dtype, budget)
    footprint, fit = choose(choices, lambda each: _Forward(load(), each, rows, config), budget)
    emit(Working("Reading weights"))
    pretrained.read_weights(model, config.model, *footprint.placement)
    spare, generating = footprint.sharing(fit, budget)
    if footprint.placement.is_on_disk:
        keep_in_memory(model, spare)
    chunker = chunker_of(model.freeze())
    chunker.apply(fit.chunking)
    return Inference(model, chunker.loss, fit.rows, generating, footprint.tokens_at_once(fit))


def estimate_inference(load: Callable[[], Any], rows: RowSizes, config: Config) -> Forecast:
    """Foresee what :func:`fit_inference` would choose."""
    return forecast(load, partial(_Forward, rows=rows, config=config), config)


class _Forward(Estimated):
    def __init__(self, model: Any, placement: Placement, rows: RowSizes, config: Config) -> None:
        super().__init__(model, placement, rows.sequences, rows.length)
        self._generated, self._most_rows = rows.generated, rows_on_a_rank(config)
        model.freeze().eval()

    def fits(self) -> Iterator[Fit]:
        halvings = range(self._most_rows.bit_length())
        yield from (Fit((0, 1), self._most_rows >> halving) for halving in halvings)
        yield from (Fit(chunking, 1) for chunking in STREAMED)

    def need(self, fit: Fit, length: int) -> int:
        costs = self._costs(fit, length, self._reads)
        return _SLACK * max(costs.head, *(block.work for block in costs.blocks)) + self._cache

    def described(self, fit: Fit, budget: int) -> tuple[str, int]:
        kept = min(self.sharing(fit, budget)[0], sum(self._reads.values()) + self._head_read)
        lines = [*self._lines(fit), f"{fit.rows} row(s) at a time."]
        lines += ["Weights stay on disk."] * self.placement.is_on_disk
        return " ".join(lines), self.fixed + kept + self.need(fit, self.length)

    def sharing(self, fit: Fit, budget: int) -> tuple[int, int]:
        """Share the room that is left: give the bytes for weights, and the rows that generate."""
        spare = budget - self.fixed - self.need(fit, self.length)
        more = min(spare // self._cache, _MOST_GENERATING - 1) if self._cache else 0
        return (spare - more * self._cache) // 2, 1 + more

    def tokens_at_once(self, fit: Fit) -> int:
        """Count the tokens that a block takes at once under ``fit``."""
        slices = self._estimate(fit.rows, self.length).sizes(fit.chunking)[1]
        return fit.rows * min([self.length, *slices])

    @cached_property
    def _cache(self) -> int:
        """What one row takes while it generates: its cache, and its logits in their forms."""
        if not self._generated:
            return 0
        tokens = -(-self._generated // _CACHE_STEP) * _CACHE_STEP
        return _CACHE_COPIES * (cache_bytes(self._model, tokens) + 8 * vocabulary_size(self._model))


def cache_bytes(model: Any, tokens: int) -> int:
    """Count what one row's caches hold after so many tokens. This evaluates nothing."""
    caches = make_prompt_cache(model)
    model(mx.ones((1, _CACHE_STEP), mx.int32), cache=caches)
    total = 0
    for cache in (each for each in parts_of(caches) if not each.empty()):
        size = sum(getattr(x, "nbytes", 0) for x in trees.leaves(cache.state))
        total += size * tokens // _CACHE_STEP if hasattr(cache, "update_and_fetch") else size
    return total
