"""Choosing the strategies that take the least time within a budget.

Note [Predicting the peak]
A pass peaks at its head, where all blocks hold what they keep; or in one block's backward pass,
where only the earlier blocks still do, beside the later ones' gradients. So what a choice for the
first blocks means for the others is one number, the bytes kept so far. The search goes through the
blocks in order, and drops each choice that keeps more than a faster one.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, chain, product
from typing import NamedTuple, TypeVar

from .costs import Costs, Overhead
from .plan import BudgetError, in_mib
from .strategies import ENDS_SEGMENT, IN_SEGMENT, RECOMPUTE, Strategies

_MARGIN = 1.03

_SLACKS = (0.4, 0.3, 0.22)
"""What may be added to a block's measured peak, from the safest down.

MLX allocates for some operations before it looks at its limit, and how many varies from run to run.
"""

_MOST_CHOICES = 96
_SHORTEST_PROBE = 128
_Chunking = TypeVar("_Chunking")


class _Choice(NamedTuple):
    """Strategies for some blocks in a row."""

    kept: int
    time: int
    peak: int
    strategies: tuple[str, ...]


def choose(costs: Costs, overhead: Overhead, budget: int) -> tuple[Strategies, int] | None:
    """Give the fastest strategies that fit, and their predicted peak. Segments come last."""
    for slack, with_segments in product(_SLACKS, (False, True)):
        padded = overhead.applied(costs.with_slack(slack))
        if best := _search(padded, overhead, budget, with_segments, _MOST_CHOICES):
            names = [block.name for block in costs.blocks]
            return dict(zip(names, best.strategies, strict=True)), _with_margin(best.peak)
    return None


def least_budget(costs: Costs, overhead: Overhead, is_comfortable: bool = False) -> int:
    """Give the least budget for which :func:`choose` finds strategies, or comfortable ones.

    Those have the safest slack, and no segment.
    """
    costs = overhead.applied(costs.with_slack(_SLACKS[0 if is_comfortable else -1]))
    search = partial(_search, costs, overhead, with_segments=not is_comfortable, width=1)
    return bisect_left(range(2**50), True, key=lambda budget: bool(search(budget)))


def _with_margin(peak: int) -> int:
    return math.ceil(peak * _MARGIN)


def _search(
    costs: Costs, overhead: Overhead, budget: int, with_segments: bool, width: int
) -> _Choice | None:
    base = overhead.throughout + costs.outside_blocks
    floors = [base + held for held in _held_gradients(costs, overhead)]
    fronts: list[list[_Choice]] = [[] for _ in range(len(floors) + 1)]
    fronts[0].append(_Choice(0, 0, overhead.at_the_end, ()))
    for i in range(len(floors)):
        front = _thinned(fronts[i], width)
        for move in _moves(costs, floors, i, with_segments):
            fronts[i + len(move.strategies)] += [
                _Choice(
                    c.kept + move.kept, c.time + move.time, peak, c.strategies + move.strategies
                )
                for c in front
                if _with_margin(peak := max(c.peak, c.kept + move.peak)) <= budget
            ]
    head = overhead.throughout + costs.head
    whole = [c._replace(peak=max(c.peak, c.kept + head)) for c in fronts[-1]]
    fitting = [choice for choice in whole if _with_margin(choice.peak) <= budget]
    return min(fitting, key=lambda choice: (choice.time, choice.peak), default=None)


def _held_gradients(costs: Costs, overhead: Overhead) -> list[int]:
    """Give the bytes of the later calls' gradients that are alive during each call's own."""
    paths = [block.name.partition(" (call")[0] for block in costs.blocks]
    changes = [0] * len(paths)
    for i, block in enumerate(costs.blocks):
        # At the earliest, a block is updated once its first call has gone backward.
        changes[0 if overhead.holds_gradients else paths.index(paths[i])] += block.gradients
        changes[i] -= block.gradients
    return [held * overhead.micro_batches * overhead.passes for held in accumulate(changes)]


def _moves(costs: Costs, floors: list[int], start: int, with_segments: bool) -> Iterator[_Choice]:
    """Give each strategy for one block, and each segment that starts with it."""
    first = costs.blocks[start]
    for strategy, option in first.options.items():
        yield _Choice(option.kept, option.time, floors[start] + first.work, (strategy,))
    inputs = time = peak = gradients = 0
    longest = 2 * math.isqrt(len(floors)) + 1 if with_segments else 0
    for count, block in enumerate(costs.blocks[start : start + longest]):
        if RECOMPUTE not in block.options or (count and not block.follows):
            return
        own = block.options[RECOMPUTE]
        peak = max(peak, floors[start + count] + inputs + block.work)
        if count:
            gradients += block.gradients  # Those of a segment come all at once.
            peak = max(peak, floors[start + count] + gradients + first.work)
            strategies = (*[IN_SEGMENT] * count, ENDS_SEGMENT)
            yield _Choice(first.options[RECOMPUTE].kept, time + own.time, peak, strategies)
        inputs, time = inputs + own.kept, time + 2 * own.time


def _thinned(choices: list[_Choice], width: int) -> list[_Choice]:
    """Keep those that are faster than all that keep less; of many, some from end to end."""
    front: list[_Choice] = []
    for choice in sorted(choices):
        if not front or choice.time < front[-1].time:
            front.append(choice)
    if len(front) <= width:
        return front
    return [front[i * (len(front) - 1) // max(width - 1, 1)] for i in range(width)]


def choose_chunking(
    chunkings: Iterator[_Chunking], need: Callable[[_Chunking, int], int], length: int, budget: int
) -> _Chunking:
    """Give the first of some chunkings for a whole model whose ``need`` at a length fits.

    Measuring takes the memory that it finds, so the first is tried on shorter rows before.

    Raises:
        BudgetError: If none fits.
    """
    first, needs = next(chunkings), list[int]()
    for shorter in (n for n in (length // 8, length // 4, length // 2) if n >= _SHORTEST_PROBE):
        needs.append(need(first, shorter))
        # Where the length doubles, what it adds grows at most fourfold.
        if len(needs) > 1 and needs[-1] + 4 * (needs[-1] - needs[-2]) > budget:
            break
    else:
        chunkings = chain([first], chunkings)
    needs.clear()
    for chunking in chunkings:
        needs.append(need(chunking, length))
        if needs[-1] <= budget:
            return chunking
    raise BudgetError(f"Rows of {length} tokens need {in_mib(min(needs))}.", min(needs))
