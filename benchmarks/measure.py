"""Running contenders side by side."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import mlx.core as mx

from mlx_nn_utils.commands.measuring import measure, relative_error

Contenders = dict[str, Callable[[], Any]]
"""Functions that each build the same tree of arrays, by name. The first is the reference."""

UNITS = {"time": "ms", "memory": "MiB"}


@dataclass(frozen=True)
class Figure:
    """One quantity of ours beside a peer's, with a sample of each from every round."""

    what: str
    unit: str
    ours: list[float]
    peer_name: str
    peer: list[float]
    at_most: float | None = None

    @property
    def ratios(self) -> list[float]:
        return [a / b for a, b in zip(self.ours, self.peer, strict=True)]

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)


@dataclass(frozen=True)
class Race:
    """The samples of each contender, by quantity."""

    title: str
    samples: dict[str, dict[str, list[float]]]

    def figure(self, quantity: str, ours: str, peer: str, at_most: float | None = None) -> Figure:
        mine, theirs = self.samples[ours][quantity], self.samples[peer][quantity]
        what = f"{self.title}: {quantity} of {ours}"
        return Figure(what, UNITS[quantity], mine, peer, theirs, at_most)


def race(
    title: str,
    contenders: Contenders,
    rounds: int,
    tolerance: float | None = 1e-4,
    start: Callable[[], None] = lambda: None,
) -> Race:
    """Check that the contenders agree, which also warms them up; then measure them in turns.

    Args:
        title: What is measured.
        contenders: The functions to run.
        rounds: How often to measure each. With 0, the run that is checked is the one measured.
        tolerance: The largest relative error allowed; None if the results are not comparable.
        start: Called just before each measurement, as to line up ranks.
    """
    samples: dict[str, dict[str, list[float]]] = {n: {"time": [], "memory": []} for n in contenders}
    results: list[Any] = []
    mx.clear_cache()  # Or the buffers of earlier races add up to many gigabytes.
    for name, build in contenders.items():
        mx.random.seed(0)
        cost = measure(partial(_noted, results, build), start)
        if (
            tolerance is not None
            and not (error := relative_error(results[-1], results[0])) <= tolerance
        ):
            raise AssertionError(f"{title}: {name} is off by {error:.1e}.")
        del results[1:]
        if not rounds:
            samples[name] = {quantity: [value] for quantity, value in cost._asdict().items()}
    results.clear()
    for turn in range(rounds):
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            for quantity, value in measure(contenders[name], start)._asdict().items():
                samples[name][quantity].append(value)
    return Race(title, samples)


def _noted(results: list[Any], build: Callable[[], Any]) -> Any:
    results.append(build())
    return results[-1]
