"""What ranks agree on during an update. One process by itself never comes here."""

import math
import zlib
from collections.abc import Callable

import mlx.core as mx
from mlx.optimizers import Optimizer

from ...distributed.replicas import Replicas
from ...norms import SquaredNorm
from ...state.snapshot import Snapshot
from .chain import Chain
from .skips import Skip, bad_update, not_finite
from .state import settings_of


class Agreement:
    """Runs parts of an update such that all ranks make it, skip it or raise together."""

    def __init__(self, chain: Chain, replicas: Replicas, options: list[tuple[str, str]]) -> None:
        self._chain, self._replicas, self._options = chain, replicas, options

    def begin(self, check: Callable[[], None]) -> bool:
        """Run ``check``. Tell whether anything but a step has changed a rank's weights."""
        replicas, chain = self._replicas, self._chain
        with replicas.sync("begin") as report:
            check()
            report.number = replicas.has_new_weights(chain.optimizer.state)
            report.facts, report.cure = self._options, "Pass the same options on every rank."
        if report.total:
            replicas.require_same_weights({} if chain.is_sharded else chain.optimizer.state)
            chain.forget()
        return bool(report.total)

    def end(self) -> None:
        """Take the present weights to be those of every rank."""
        self._replicas.note_agreed(self._chain.optimizer.state)

    def total(self, squares: SquaredNorm) -> mx.array:
        """Add up all squares, with those of the parts that other ranks hold."""
        sharded, names = self._replicas.sharded, set(squares.sizes)
        split = sharded.names() & names
        total = squares.of(names - split)
        if split:
            total += mx.distributed.all_sum(squares.of(split), group=sharded.group)
        return total

    def build(self, build: Callable[[], Snapshot]) -> None:
        """Run ``build``, which gives the state before it, and compare the ranks' optimizers."""
        with self._replicas.same_random_numbers(), self._replicas.sync("update") as report:
            before = build()
            if self._replicas.are_several:
                report.facts = _facts(self._chain.optimizer, before)
                report.cure = "Set the optimizer up, seed it and change it alike on every rank."

    def verdict(self, judge: Callable[[], Skip | None], loss: mx.array) -> Skip | None:
        """Run ``judge``, and give the gravest reason of any rank to leave a group out."""
        with self._replicas.sync("update") as report:
            skip = judge()
            report.number = math.inf if skip and skip.is_fault else bool(skip)
        worst = max(self._replicas.sharded.gathered(report.total))
        if worst < math.inf:
            return not_finite("a gradient", loss) if worst else None
        return skip if skip and skip.is_fault else bad_update("a value on another rank")


def _facts(optimizer: Optimizer, before: Snapshot) -> list[tuple[str, str]]:
    """Word an optimizer's settings, and the generators of Python or NumPy that it draws from."""
    changes = before.changes() if any(place.handler.generator for place in before.places) else []
    drawn = [f"{zlib.crc32(now[0]):08x}" for entry, now in changes if entry.handler.generator]
    return [("the optimizer's random generator", digest) for digest in drawn] + [
        (f"{type(each).__name__}'s {name}", ", ".join(f"{number:.9g}" for number in numbers))
        for each, name, numbers in settings_of(optimizer)
    ]
