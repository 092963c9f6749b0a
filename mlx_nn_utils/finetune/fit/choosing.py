"""The one chooser: the first placement, and in it the fastest fit, that the budget holds."""

import gc
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import mlx.core as mx

from ...lm.chunking import Chunking
from ...planning.choosing import choose_chunking
from ...planning.plan import BudgetError, in_mib
from ..config import Config
from ..errors import Error
from ..ranks import most_of_ranks, on_any_rank, rank_count
from .placements import Placement

PREFIX_PART = 4
"""Prefixes are remembered in no more than this part of what the budget has to spare."""

_MOST_NOISE = 2**26
"""What the next run may measure more than this one."""


class Fit(NamedTuple):
    """How a job runs within one placement.

    Attributes:
        chunking: What the sizes of the blocks' slices and of the head's chunks are divided by.
        rows: The rows of one pass on one rank.
        in_backward: Whether each block is updated as soon as it has its gradient.
        prefix_room: The bytes for what the frozen blocks make of frequent prefixes.
    """

    chunking: Chunking
    rows: int
    in_backward: bool = False
    prefix_room: int = 0


class Footprint(ABC):
    """The memory that a job takes in one placement, as measured or as estimated.

    Attributes:
        fixed: The bytes that stay between two passes: weights, and the optimizer's state.
        length: The tokens of the longest row.
    """

    placement: Placement
    fixed: int
    length: int

    @abstractmethod
    def fits(self) -> Iterator[Fit]:
        """List the ways to run, from the fastest on."""

    @abstractmethod
    def need(self, fit: Fit, length: int) -> int:
        """Give the least bytes above ``fixed`` in which rows of ``length`` tokens run so."""

    def cure(self, total: int) -> str:
        """Say what else would help, if ``total`` bytes are too many."""
        return ""


class TooSmall(Error):
    """Nothing fits into the budget."""


_Footprint = TypeVar("_Footprint", bound=Footprint)


def choose(
    placements: list[Placement],
    footprint_in: Callable[[Placement], _Footprint],
    budget: int,
    kept: Fit | None = None,
) -> tuple[_Footprint, Fit]:
    """Give the first placement's footprint that fits on every rank, and its fit or the ``kept``."""
    *others, last = placements
    for placement in others:
        with suppress(TooSmall):
            return _within(footprint_in(placement), budget, kept)
        gc.collect()  # What does not fit must be freed.
    return _within(footprint_in(last), budget, kept)


def _within(footprint: _Footprint, budget: int, kept: Fit | None) -> tuple[_Footprint, Fit]:
    fixed, length = footprint.fixed, footprint.length
    if on_any_rank(fixed >= budget):
        raise TooSmall(
            f"The weights and the optimizer's state take {in_mib(fixed)}, and --memory-budget is "
            f"{in_mib(budget)}. Raise it to what --dry-run names, quantize, or train fewer "
            f"weights.{footprint.cure(fixed)}"
        )
    if not on_any_rank(kept is None) and kept:
        return footprint, kept

    def excess(fit: Fit, length: int) -> int:
        return most_of_ranks(fixed + footprint.need(fit, length) - budget)

    try:
        return footprint, choose_chunking(footprint.fits(), excess, length, 0)
    except BudgetError as error:
        total = budget + error.least
    rows = min(fit.rows for fit in footprint.fits())
    shorter = ", or lower --batch-size and raise --grad-accumulation-steps" * (rows > 1)
    raise TooSmall(
        f"Batches of {rows} rows of {length} tokens need --memory-budget "
        f"{advised(fixed, total - fixed)}. Raise it, or lower --max-seq-length{shorter}."
        + footprint.cure(total)
    )


def budget_of(config: Config) -> int:
    """Give the user's budget, or what the device recommends, or three quarters of its memory."""
    info: Any = mx.device_info()
    total = info.get("total_memory") or os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return config.memory_budget or int(info.get("max_recommended_working_set_size") or 0.75 * total)


def rows_on_a_rank(config: Config) -> int:
    """Count one rank's rows of a batch."""
    return -(-config.batch_size // rank_count())


def training_fits(chunkings: Iterable[Chunking], config: Config) -> Iterator[Fit]:
    """List each chunking as it is, and then with the update in the backward pass."""
    orders = [True] if config.update_in_backward else [False, True]
    return (Fit(each, rows_on_a_rank(config), order) for each in chunkings for order in orders)


def advised(fixed: int, need: int) -> str:
    """Give a value for --memory-budget that leaves room for another measurement of ``need``."""
    return f"{(fixed + need + min(need // 2, _MOST_NOISE)) // 10**6 + 1}MB"
