"""Running whole commands side by side, each in a fresh process.

mlx-lm-lora and unsloth-zoo are none of our dependencies. Install them into an environment with
the same MLX and mlx-lm, and name its Python in the variable PEERS_PYTHON.
"""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from .measure import Figure

_UNITS = {"time": "s", "CPU time": "s", "step time": "s", "total peak": "MiB"}
_ESCAPES = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")
"""mlx-lm sends a terminal's codes into a pipe too."""

_ENVIRONMENT = {
    "PYTHONPATH": str(Path(__file__).parents[1]),
    "PYTHONUNBUFFERED": "1",
    # No contender reaches a hub or a tracker.
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "WANDB_MODE": "disabled",
    "UNSLOTH_DISABLE_STATISTICS": "1",
    # Without this, unsloth-zoo asks for PyTorch anywhere but on a Mac.
    "UNSLOTH_ZOO_DISABLE_GPU_INIT": "1",
}


@dataclass(frozen=True)
class Command:
    """A module and its words. It runs in an empty folder, so paths must be absolute.

    Attributes:
        report: The pattern of a line that reports on training. Its group is the loss.
        is_optional: Whether it runs under PEERS_PYTHON, and is left out if it cannot.
    """

    name: str
    words: Sequence[str]
    report: str
    is_optional: bool = False


def ours(flags: Sequence[str]) -> Command:
    return Command("ours", ["mlx_nn_utils", "lora", *flags], r"^Iter \d+: train loss ([^\s,]+)")


def mlx_lm(flags: Sequence[str]) -> Command:
    return Command("mlx_lm.lora", ["mlx_lm", "lora", *flags], r"^ +\d+ +(\S+) [▼▲]")


def mlx_lm_lora(flags: Sequence[str]) -> Command:
    report = r"^(?:Iter \d+: loss|Loss:) ([^\s,]+)"
    config = ["--config", str(Path(__file__).with_name("mlx_lm_lora.yaml"))]
    arguments = ["mlx_lm_lora", "train", *flags, *config]
    return Command("mlx-lm-lora", arguments, report, is_optional=True)


def unsloth(flags: Sequence[str]) -> Command:
    report = r"Step \d+/\d+ \| Loss: (\S+)"
    return Command("unsloth-zoo", ["benchmarks.unsloth_lora", *flags], report, is_optional=True)


def every_trainer(flags: Sequence[str]) -> list[Command]:
    """Give all four, for flags that they share."""
    return [ours(flags), mlx_lm(flags), mlx_lm_lora(flags), unsloth(flags)]


class CommandError(RuntimeError):
    """A command did not run to its end. The message's first line says why."""


@dataclass(frozen=True)
class Outcome:
    """One run of a command.

    Attributes:
        costs: Its "time"; its "CPU time", compilers included; MLX's "total peak"; and, given two
            reports or more, the median time from one to the next as its "step time".
        losses: That of each report.
    """

    costs: dict[str, float]
    losses: list[float]
    output: str


def run_command(command: Command, kernels: Path | None = None) -> Outcome:
    """Run a command to its end. It keeps its compiled CPU kernels in ``kernels``, if given."""
    python = os.environ.get("PEERS_PYTHON") if command.is_optional else sys.executable
    if not python:
        raise CommandError("PEERS_PYTHON is not set")
    with tempfile.TemporaryDirectory() as folder:
        peak, environment = Path(folder, "peak"), os.environ | _ENVIRONMENT
        if kernels:
            kernels.mkdir(parents=True, exist_ok=True)
            environment["MLX_CPU_CACHE_DIR"] = str(kernels)
        cpu_before, began = _cpu_time_of_children(), time.perf_counter()
        with subprocess.Popen(
            [os.path.abspath(python), "-m", "benchmarks.launch", peak, *command.words],
            cwd=folder,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
        ) as process:
            lines = [(time.perf_counter(), _ESCAPES.sub("", line)) for line in process.stdout or ()]
        seconds, output = time.perf_counter() - began, "".join(line for _, line in lines)
        if process.returncode:
            last_line = output.strip().rpartition("\n")[-1]
            raise CommandError(f"status {process.returncode}, {last_line}\n\n{output}")
        costs = {"time": seconds, "CPU time": _cpu_time_of_children() - cpu_before}
        costs["total peak"] = int(peak.read_text()) / 2**20
    reports = [(at, match) for at, line in lines if (match := re.search(command.report, line))]
    if gaps := [later - at for (at, _), (later, _) in pairwise(reports)]:
        costs["step time"] = statistics.median(gaps)
    return Outcome(costs, [float(match[1]) for _, match in reports], output)


def _cpu_time_of_children() -> float:
    times = os.times()
    return times.children_user + times.children_system


@dataclass(frozen=True)
class CommandRace:
    """The outcomes of each contender, of which the first is ours; and why others are left out."""

    title: str
    outcomes: dict[str, list[Outcome]] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)

    @property
    def peers(self) -> list[str]:
        return list(self.outcomes)[1:]

    def samples(self, name: str, quantity: str) -> list[float]:
        return [outcome.costs[quantity] for outcome in self.outcomes[name]]

    def fastest_peer(self, quantity: str = "time") -> str:
        return min(self.peers, key=lambda name: statistics.median(self.samples(name, quantity)))

    def figure(self, quantity: str, at_most: float | None = None, peer: str = "") -> Figure:
        """Set ours beside ``peer``, or else beside the one whose whole command is fastest."""
        peer = peer or self.fastest_peer()
        own, theirs = (self.samples(name, quantity) for name in (next(iter(self.outcomes)), peer))
        return Figure(f"{self.title}: {quantity}", _UNITS[quantity], own, peer, theirs, at_most)

    def notes(self) -> Iterator[str]:
        """Name those that are left out, for the lines below a table."""
        return (f"{name} is left out: {why}" for name, why in self.left_out.items())

    def require_same_first_loss(self, tolerance: float = 2e-3) -> None:
        """Raise unless all have reported the same first loss, but for its rounding."""
        first = {name: outcomes[0].losses[0] for name, outcomes in self.outcomes.items()}
        own, *others = first.values()
        if not all(abs(loss - own) <= tolerance for loss in others):
            raise AssertionError(f"{self.title}: the first losses differ: {first}.")


def race_commands(
    title: str, commands: Sequence[Command], rounds: int, kernels: Path | None = None
) -> CommandRace:
    """Run the commands in turns, ours first. To warm them up, race shorter ones before.

    Given ``kernels``, each has a folder of its own in there, and so finds none of another's.
    """
    result = CommandRace(title)
    for turn in range(rounds):
        for command in commands[:: -1 if turn % 2 else 1]:
            if command.name in result.left_out:
                continue
            try:
                outcome = run_command(command, kernels and kernels / command.name)
            except CommandError as error:
                if turn or not command.is_optional:
                    raise CommandError(f"{title}: {command.name} failed: {error}") from None
                result.left_out[command.name] = str(error).partition("\n")[0]
            else:
                result.outcomes.setdefault(command.name, []).append(outcome)
    return result
