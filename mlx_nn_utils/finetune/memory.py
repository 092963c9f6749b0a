"""Turning one figure for all of MLX's memory into a train step."""

import os
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.optimizers import Adam, AdamW, Optimizer
from mlx_lm.cli_ui import rprint

from .. import BudgetError, TrainStep, lm, make_train_step
from ..lm.chunking import Chunker, Chunking
from ..lm.estimating import Estimate
from ..lm.head import NoCut
from ..lm.losses import NextTokenLoss
from ..offloading.inplace import keep_in_memory
from ..offloading.weights import on_disk
from ..optimizers import Adam8bit
from ..planning.choosing import choose_chunking
from ..planning.costs import Costs
from ..planning.plan import in_mib
from ..planning.strategies import KEEP
from ..state.snapshot import snapshot_of_data
from ..training.step import planner_of
from .objectives.base import Objective
from .options import Options
from .ranks import most_of_ranks, on_any_rank

_MOST_NOISE = 2**26
"""What the next run may measure more than this one."""
_BATCH_COPIES = 16
"""Room for the tokens of a batch, in its several forms."""
_ROOMY = 4
"""A budget of so many times the estimate for all blocks at once needs no measuring."""
_STEP_OPTIONS = ("max_grad_norm", "master_weights", "shard_state")


class Fit(NamedTuple):
    """How a run fits into its budget. A saved run holds these as a list, so add to the end."""

    slices: int
    chunks: int
    in_backward: bool = False


def device_budget() -> int:
    """Give what the device recommends, or else three quarters of its memory."""
    info: Any = mx.device_info()
    total = info.get("total_memory") or os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return int(info.get("max_recommended_working_set_size") or 0.75 * total)


def savings_for(model: Any) -> Chunker:
    """Give the savings of a model, with the head in chunks if one is found."""
    try:
        return Chunker(model, lm.make_loss(model))
    except ValueError as error:
        rprint(f"Warning: the head is computed whole. {error}")
        return Chunker(model, NextTokenLoss(NoCut("[lora]", type(model), "", (), 0), 2**10))


def fitted_step(
    model: Any,
    optimizer: Optimizer,
    savings: Chunker,
    objective: Objective,
    options: Options,
    saved: Any,
) -> tuple[TrainStep, Fit]:
    """Make the step that saves no more than the longest rows call for, or as ``saved`` says."""
    length = objective.longest
    rows, count = rows_of(options), options.grad_accumulation_steps
    make = step_maker(model, optimizer, options)
    fixed = beside_weights(make(savings.loss), length, options) + mx.get_active_memory()
    room = options.memory_budget - fixed
    if on_any_rank(room <= 0):
        raise BudgetError(
            f"The weights and the optimizer's state take {in_mib(fixed)}, and --memory-budget is "
            f"{in_mib(options.memory_budget)}. Raise it to what --dry-run names, quantize, or "
            "train fewer weights." + _offer_of_8_bits(partial(make, savings.loss), optimizer, fixed)
        )

    @lru_cache(1)  # The last step has measured the largest batch.
    def step_under(fit: Fit) -> Any:
        savings.apply((fit.slices, fit.chunks))
        return make(
            partial(objective.loss, savings.loss),
            memory_budget=room,
            compile=not fit.slices,  # The graph of so many slices is too slow to compile.
            update_in_backward=fit.in_backward or options.update_in_backward,
        )

    def excess(fit: Fit, length: int) -> int:
        return most_of_ranks(
            step_under(fit).least_budget(*objective.largest(rows * count, length)) - room
        )

    fits, fastest = fits_of(savings, options), Fit(0, 1)
    costs = _roomy_costs(model, rows * objective.sets["train"].sequences, length, room // count)
    if not on_any_rank(costs is None or Fit(*saved or fastest) != fastest) and costs:
        planner_of(step_under(fastest)).assume((objective.largest(rows, length), {}), costs)
        return step_under(fastest), fastest
    try:
        fit = choose_chunking(fits, excess, length, 0) if on_any_rank(not saved) else Fit(*saved)
    except BudgetError as error:
        least = room + error.least
        raise BudgetError(
            f"Batches of {rows} rows of {length} tokens need --memory-budget "
            f"{advised(fixed, least)}. Raise it, lower --max-seq-length, or lower "
            "--batch-size and raise --grad-accumulation-steps."
            + _offer_of_8_bits(partial(make, savings.loss), optimizer, fixed + least)
        ) from None
    return step_under(fit), fit


def _roomy_costs(model: Any, rows: int, length: int, room: int) -> Costs | None:
    """Estimate the costs, if they fit so easily that measuring them would only take time."""
    if on_disk(model):
        return None
    before = snapshot_of_data(model)
    try:
        costs = Estimate(model, rows, length - 1).costs((0, 1))
    except Exception:  # Then it is measured.
        return None
    finally:
        before.restore()
    blocks = sum(b.work + b.options[KEEP].kept + b.gradients for b in costs.blocks)
    return costs if _ROOMY * (blocks + costs.head + costs.outside_blocks) < room else None


def step_maker(model: Any, optimizer: Optimizer, options: Options) -> Any:
    """Give ``make_train_step``, with all that the options say about it."""
    shared = {name: getattr(options, name) for name in _STEP_OPTIONS}
    count = options.grad_accumulation_steps
    return partial(make_train_step, model, optimizer=optimizer, micro_batches=count, **shared)


def beside_weights(step: TrainStep, length: int, options: Options) -> int:
    """Count what a run holds between steps, other than the weights."""
    rows: int = rows_of(options) * options.grad_accumulation_steps
    return step.state_bytes() + _BATCH_COPIES * rows * length


def fits_of(savings: Iterable[Chunking], options: Options) -> Iterator[Fit]:
    """List them from the fastest on."""
    orders = [False] if options.update_in_backward else [False, True]
    return (Fit(*saving, in_backward) for saving in savings for in_backward in orders)


def keep_what_fits(model: Any, step: TrainStep, objective: Objective, options: Options) -> None:
    """Read as many weights for good as leave ``step`` an ample budget."""
    planner, rows = planner_of(step), rows_of(options) * options.grad_accumulation_steps
    step.least_budget(*objective.largest(rows, objective.longest))
    keep_in_memory(model, -most_of_ranks(planner.comfortable_budget() - planner.budget))


def worded_disk(on_disk: int, resident: int) -> str:
    """Say where the weights are."""
    return f"Weights: {in_mib(resident)} stay in memory, and {in_mib(on_disk)} on disk."


def rows_of(options: Options) -> int:
    """Count the rows of a micro-batch on one rank."""
    return int(options.batch_size // mx.distributed.init().size())


def advised(fixed: int, least: int) -> str:
    """Give a value for --memory-budget that leaves room for another measurement of ``least``."""
    return f"{(fixed + least + min(least // 2, _MOST_NOISE)) // 10**6 + 1}MB"


def _offer_of_8_bits(make: Any, optimizer: Optimizer, total: int) -> str:
    """Say what 8-bit state would save of ``total``, if that is worth its change of the results."""
    if type(optimizer) not in (Adam, AdamW):
        return ""
    less = make().state_bytes() - make(optimizer=Adam8bit(0.0), master_weights=False).state_bytes()
    flags = f"--optimizer {type(optimizer).__name__.lower()}8bit"
    flags += " in place of --master-weights" * make.keywords["master_weights"]
    offer = f" {flags} would save {in_mib(less)}, and changes the results slightly."
    return offer if less > total / 100 else ""
