"""The sides of a comparison that execute cases: the gem, the library, and the ledger's truth."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ruby_parity.reading.cases import Case
from ruby_parity.reading.documents import Json
from ruby_parity.reading.errors import HarnessError
from ruby_parity.running import outcomes
from ruby_parity.running.outcomes import Outcome
from ruby_parity.running.pool import Command, RunnerPool

PYTHON: Command = (sys.executable, "-m", "ruby_parity.running.runners.runner", "mlx_nn_utils")
TRUTH: Command = (*PYTHON[:-1], "ruby_parity.running.runners.truth")

# The Ruby runner never collects garbage, so only a restart frees its memory.
_CASES_PER_POOL = 200


@dataclass
class Side:
    """Runs cases in one language, and keeps its processes for as long as they can be reused.

    Attributes:
        even_ranks: The runner of the even ranks in a mixed ring.
    """

    name: str
    command: Command
    device: str = "cpu"
    timeout: float = 60
    even_ranks: Command | None = None
    _pool: RunnerPool | None = field(default=None, init=False)
    _layout: tuple[list[Command], str] | None = field(default=None, init=False)

    @contextmanager
    def running(self) -> Iterator[dict[str, Json]]:
        """Yields the runner's versions and device. No process outlives the block."""
        try:
            yield self._start([self.command], "ring")[1]
        finally:
            self._stop()

    def run(self, case: Case) -> list[Outcome]:
        """Returns one outcome a rank."""
        commands = [self.command] * case.ranks
        if case.mixed and self.even_ranks:
            commands[::2] = [self.even_ranks] * len(commands[::2])
        pool = self._pool
        if pool is None or self._layout != (commands, case.backend):
            pool, _ = self._start(commands, case.backend)
        replies = pool.ask(case.requests())
        # An error may leave a transform half open, or a message unread in the ring.
        if pool.requests_sent >= _CASES_PER_POOL or any("error" in reply for reply in replies):
            self._stop()
        return [outcomes.from_reply(reply) for reply in replies]

    def _start(self, commands: list[Command], backend: str) -> tuple[RunnerPool, dict[str, Json]]:
        self._stop()
        self._pool, self._layout = RunnerPool(commands, backend, self.timeout), (commands, backend)
        try:
            return self._pool, self._pool.start(self.device)
        except HarnessError as error:
            raise HarnessError(f"cannot run {self.name}: {error}") from None

    def _stop(self) -> None:
        if self._pool is not None:
            self._pool.close()
            self._pool = None
