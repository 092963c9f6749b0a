"""The sides of a comparison that execute cases: the gem, the library, and the ledger's truth."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ruby_parity import outcomes
from ruby_parity.cases import Case
from ruby_parity.documents import Json
from ruby_parity.errors import HarnessError
from ruby_parity.outcomes import Outcome
from ruby_parity.team import Command, Team

PYTHON: Command = (sys.executable, "-m", "ruby_parity.runners.runner", "mlx_nn_utils")
TRUTH: Command = (*PYTHON[:-1], "ruby_parity.runners.truth")

# The Ruby runner never collects garbage, so only a restart frees its memory.
_CASES_PER_TEAM = 200


@dataclass
class Side:
    """Runs cases in one language, and keeps its processes for as long as they can be reused.

    Attributes:
        partner: The runner of the even ranks in a mixed ring.
    """

    name: str
    command: Command
    device: str = "cpu"
    timeout: float = 60
    partner: Command | None = None
    _team: Team | None = field(default=None, init=False)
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
        if case.mixed and self.partner:
            commands[::2] = [self.partner] * len(commands[::2])
        team = self._team
        if team is None or self._layout != (commands, case.backend):
            team, _ = self._start(commands, case.backend)
        replies = team.ask(case.requests())
        # An error may leave a transform half open, or a message unread in the ring.
        if team.asked >= _CASES_PER_TEAM or any("error" in reply for reply in replies):
            self._stop()
        return [outcomes.from_reply(reply) for reply in replies]

    def _start(self, commands: list[Command], backend: str) -> tuple[Team, dict[str, Json]]:
        self._stop()
        self._team, self._layout = Team(commands, backend, self.timeout), (commands, backend)
        try:
            return self._team, self._team.start(self.device)
        except HarnessError as error:
            raise HarnessError(f"cannot run {self.name}: {error}") from None

    def _stop(self) -> None:
        if self._team is not None:
            self._team.close()
            self._team = None
