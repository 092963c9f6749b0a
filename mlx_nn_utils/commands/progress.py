"""The progress bar: the run's own line, and one for whatever else takes time."""

import datetime
import math
from collections import deque

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from ..finetune import events

_RECENT = 20
"""The updates that the speed and the time left go by."""


class Bar:
    """Shows events on a terminal."""

    def __init__(self) -> None:
        is_unicode = (console := Console()).encoding.startswith("utf")
        self._progress = Progress(
            SpinnerColumn("dots" if is_unicode else "line"),
            TextColumn("{task.description}", markup=False),
            BarColumn(20),
            TextColumn("{task.fields[facts]}", markup=False),
            console=console,
            transient=True,
            refresh_per_second=4,
        )
        self._run = self._progress.add_task("", visible=False, facts="")
        self._other = self._progress.add_task("", visible=False, facts="")
        self._recent: deque[events.Updated] = deque(maxlen=_RECENT)
        self._iterations, self._task = 0, ""

    def show(self, event: events.Event, line: str | None) -> None:
        """Bring the bar up to date, and print a ``line`` above it as it is."""
        match event:
            case events.Working(task, done, total):
                self._work(task, done, total)
            case events.Downloading():
                self._progress.stop()
            case events.Planned(iterations=iterations):
                self._iterations = iterations
            case events.Updated():
                self._update(event)
            case events.Saved(iteration, _, False) if iteration == self._iterations:
                self._progress.update(self._run, visible=False)
        if line is not None:
            self._progress.refresh()
            self._progress.console.out(line, highlight=False)

    def close(self) -> None:
        """Take the bar away."""
        self._progress.stop()

    def _work(self, task: str, done: int, total: int | None) -> None:
        facts = f"{done:,}/{total:,}" if total else f"{done:,}" if done else ""
        if task != self._task:  # A task's total cannot be taken back.
            self._progress.remove_task(self._other)
            self._task, self._other = task, self._progress.add_task(task, total=total, facts=facts)
        self._progress.update(self._other, completed=done, total=total, facts=facts, visible=True)
        self._progress.start()

    def _update(self, event: events.Updated) -> None:
        self._recent.append(event)
        first, *later = self._recent  # The first of all includes the compiling.
        seconds = sum(each.seconds for each in later or [first])
        speed = sum(each.tokens for each in later or [first]) / seconds
        facts = (
            f"{event.iteration}/{self._iterations}, loss {event.loss:.3f}, {speed:,.0f} tokens/s"
        )
        if later:
            left = (
                seconds * (self._iterations - event.iteration) / (event.iteration - first.iteration)
            )
            facts += f", {datetime.timedelta(seconds=round(left))} left"
        self._progress.update(self._other, visible=False)
        self._progress.update(
            self._run,
            description=f"epoch {math.ceil(event.epoch)}",
            completed=event.iteration,
            total=self._iterations,
            facts=facts,
            visible=True,
        )
