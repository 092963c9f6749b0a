"""Fitting a run that samples its own targets. No batch is known before, so costs are estimated."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import mlx.core as mx

from ... import trees
from ...lm.chunking import STREAMED, format_chunking
from ...lm.sampling import CACHE_STEP
from ...offloading.inplace import keep_in_memory
from ...offloading.weights import bytes_on_disk
from ...planning.choosing import least_budget
from ...planning.costs import Costs
from ...planning.strategies import KEEP
from ...training.step import TrainStep, planner_of
from ..config import Config
from ..events import Working, emit
from ..model import pretrained
from ..objectives.rollouts import MOST_SAMPLED, Passes, Rollouts
from ..optimizers import make_optimizer
from ..ranks import most_of_ranks, rank_count
from .choosing import Fit, TooSmall, advised, budget_of, choose, rows_on_a_rank
from .estimated import Estimated, Forecast, forecast
from .inference import cache_bytes
from .measured import Training
from .placements import Placement, format_disk, placements
from .steps import chunker_of, make_step

_DIVISORS = (1, 2, 4, 8)
"""What the head's chunks and all of the sizes below are divided by."""
_SCORED, _PREFILL = 4, 512
_LOGITS_COPIES = 6
"""Drawing a token holds its logits in so many forms."""
_SLACK = 1.25
"""MLX allocates for further operations while the earlier ones run."""


def fit_sampling(
    load: Callable[[], Any],
    objective: Rollouts,
    config: Config,
    kept: tuple[Placement, Fit] | None,
) -> Training:
    """Read the model that ``load`` gives lazily, and choose how it runs, or do as ``kept``."""
    emit(Working("Planning the memory"))
    budget = budget_of(config) - most_of_ranks(mx.get_active_memory())
    choices = [kept[0]] if kept else placements(load(), config.dtype, budget)
    footprint, fit = choose(
        choices, lambda each: _Sampling(load(), each, objective, config), budget, kept and kept[1]
    )
    base = pretrained.read_weights(model := load(), config.model, *footprint.placement)
    text, room = footprint.words(fit), budget - footprint.fixed
    if footprint.placement.is_on_disk:
        before = mx.get_active_memory()
        keep_in_memory(model, room - footprint.need(fit, footprint.length))
        room -= mx.get_active_memory() - before
        text += "\n" + format_disk(bytes_on_disk(model), mx.get_active_memory())
    chunker, optimizer = chunker_of(model), make_optimizer(config)
    if fit.chunking[0] and STREAMED[0] not in chunker:
        least = advised(
            footprint.fixed, footprint.need(Fit((0, _DIVISORS[-1]), 1), footprint.length)
        )
        raise TooSmall(
            f"This model's blocks cannot be streamed, so it needs --memory-budget {least}."
        )
    chunker.apply(fit.chunking)
    objective.passes = footprint.passes(fit)
    step = _make_step(model, partial(objective.loss, chunker.loss), optimizer, config, room)
    planner_of(step).assume((objective.largest(1, footprint.length), {}), footprint.costs(fit))
    return Training(model, optimizer, step, chunker.loss, footprint.placement, fit, base, text)


def estimate_sampling(load: Callable[[], Any], objective: Rollouts, config: Config) -> Forecast:
    """Foresee what :func:`fit_sampling` would choose."""
    return forecast(load, partial(_Sampling, objective=objective, config=config), config)


def _make_step(model: Any, loss: Any, optimizer: Any, config: Config, room: int) -> TrainStep:
    """Each prompt is a micro-batch with shapes of its own, so a compiled graph would serve once."""
    count = rows_on_a_rank(config) * config.grad_accumulation_steps
    sizes = {"batch_size": rank_count(), "grad_accumulation_steps": count}
    options = config.model_copy(update=sizes)
    return make_step(model, loss, optimizer, options, Fit((0, 1), 1), room, may_compile=False)


class _Sampling(Estimated):
    def __init__(self, model: Any, placement: Placement, objective: Rollouts, config: Config):
        super().__init__(model, placement, 1, objective.longest("train", "valid"))
        self._prompt, self._completion = objective.sizes("train", "valid")
        self._group = config.num_generations
        step = _make_step(model, len, make_optimizer(config), config, 1)
        self._overhead, self._gradients = planner_of(step).overhead(), _gradient_bytes(model)
        self.fixed += step.state_bytes() + objective.held_bytes(model)
        self._cache = cache_bytes(model, self.length + CACHE_STEP)

    def fits(self) -> Iterator[Fit]:
        yield from (Fit((0, divisor), 1) for divisor in _DIVISORS)
        yield from (Fit((slices, _DIVISORS[-1]), 1) for slices, _ in STREAMED)

    def passes(self, fit: Fit) -> Passes:
        """Give the sizes that ``fit`` stands for."""
        slices, divisor = fit.chunking
        sizes = MOST_SAMPLED, _PREFILL, _SCORED
        sampled, prefill, scored = (max(size // divisor, 1) for size in sizes)
        return Passes(sampled, prefill, scored, is_streamed=bool(slices))

    def need(self, fit: Fit, length: int) -> int:
        return max(least_budget(self.costs(fit), self._overhead), self._to_sample(fit))

    def described(self, fit: Fit, budget: int) -> tuple[str, int]:
        need = self.need(fit, self.length)
        on_disk = sum(self._reads.values()) + self._head_read
        lines = [self.words(fit), *["Computing in float32."] * (self.placement.dtype == "float32")]
        lines += ["Weights stay on disk."] * self.placement.is_on_disk
        return "\n".join(lines), min(self.fixed + need + on_disk, budget)

    def words(self, fit: Fit) -> str:
        """Say how the work is divided."""
        passes = self.passes(fit)
        again = ", each with its prompt" * passes.is_streamed
        return (
            f"{format_chunking(*self._estimate(1, self.length).sizes(fit.chunking))} Completions: "
            f"{passes.sampled} sampled at once, and {passes.scored} trained at once{again}."
        )

    def costs(self, fit: Fit) -> Costs:
        """Give the peak of one group. Its blocks are always recomputed, so no plan sees them."""
        rows, prompt, own = self.passes(fit).scored, self._prompt, self._completion
        kept, work = self._pass(fit)
        head = self._costs(Fit(fit.chunking, rows), own + 2, self._reads).head
        if fit.chunking[0]:
            peak = kept + max(work, head)
        else:
            # The prompt's cache has a gradient, which is a sum over the micro-batches.
            held = kept * prompt // self.length + 3 * self._cache * prompt // self.length
            # A completion attends to the prompt too, so it has its share of a whole row.
            share, widened = rows * own / self.length, 6 * rows * self._cache // len(self._reads)
            read = max(self._reads.values())
            chunk = kept * share + max((work - read) * share + read + widened, head)
            peak = held + int(max(work, chunk))
        return Costs([], peak + 3 * self._gradients, self._gradients, self._gradients)

    def _pass(self, fit: Fit) -> tuple[int, int]:
        """Give what all blocks keep of a whole row if they are recomputed, and the peak of one."""
        blocks = self._costs(fit, self.length + 1, self._reads).blocks
        kept = (o.kept for block in blocks for way, o in block.options.items() if way != KEEP)
        return sum(kept), max(block.work for block in blocks)

    def _to_sample(self, fit: Fit) -> int:
        passes, vocabulary = self.passes(fit), self._estimate(1, self.length).vocabulary
        share, read = min(passes.prefill / self.length, 1), max(self._reads.values())
        prefill = (self._pass(Fit((0, 1), 1))[1] - read) * share + read
        caches, logits = passes.sampled * self._cache, 4 * vocabulary * passes.sampled
        token = _LOGITS_COPIES * logits + 2 * caches / len(self._reads) + read
        # The prompts' own caches stay until they are joined, and the last one's for its other rows.
        prompts = (-(-passes.sampled // self._group) + 1) * self._cache
        return int(prompts + max(_SLACK * prefill, caches + _SLACK * token) + self._head_read)


def _gradient_bytes(model: Any) -> int:
    return 4 * sum(x.size for x in trees.leaves(model.trainable_parameters()))
