"""What a run tells its callbacks. Nothing in this package prints."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Event:
    """The base of all events."""


@dataclass(frozen=True)
class Noted(Event):
    """A remark for the user. A warning is about what is slow, large or unusual."""

    text: str
    is_warning: bool = False


@dataclass(frozen=True)
class Working(Event):
    """Something other than training takes time. ``done`` of ``total`` parts are finished."""

    task: str
    done: int = 0
    total: int | None = None


@dataclass(frozen=True)
class Downloading(Event):
    """A model is looked up on the hub, whose client shows its own progress."""

    name: str


@dataclass(frozen=True)
class Planned(Event):
    """The run fits into its ``budget`` of bytes as ``text`` says, and starts at ``iteration``."""

    text: str
    budget: int
    iteration: int
    iterations: int


@dataclass(frozen=True)
class Updated(Event):
    """One update is done. ``epoch`` counts the passes over the data so far, with their fraction."""

    iteration: int
    epoch: float
    loss: float
    tokens: int
    seconds: float


@dataclass(frozen=True)
class Measured(Event):
    """The base of the events that are lines of ``metrics.jsonl``.

    Attributes:
        iteration: The batches that came before it.
        metrics: The figures, by the names that they have in the file.
    """

    iteration: int
    metrics: dict[str, float]


@dataclass(frozen=True)
class Trained(Measured):
    """The means of the updates since the last report, of which ``skipped`` changed nothing."""

    skipped: int = 0


@dataclass(frozen=True)
class Validated(Measured):
    """The means over the validation rows."""


@dataclass(frozen=True)
class Tested(Measured):
    """The means over the test rows."""


@dataclass(frozen=True)
class Sampled(Event):
    """Some completions of the update before a report, which are lines of ``completions.jsonl``.

    Each has a ``prompt``, ``completion``, ``reward``, ``advantage`` and, by function, ``rewards``.
    """

    iteration: int
    samples: list[dict[str, Any]]


@dataclass(frozen=True)
class Saved(Event):
    """The weights after ``iteration`` are whole in ``folder``."""

    iteration: int
    folder: Path
    is_best: bool = False


Callback = Callable[[Event], object]

_callbacks: ContextVar[tuple[Callback, ...]] = ContextVar("callbacks", default=())


@contextmanager
def listening(callbacks: Iterable[Callback]) -> Iterator[None]:
    """Call ``callbacks`` with each event that this thread emits in the block."""
    own = (callbacks,) if callable(callbacks) else tuple(callbacks)
    token = _callbacks.set((*own, *_callbacks.get()))
    try:
        yield
    finally:
        _callbacks.reset(token)


@contextmanager
def muted() -> Iterator[None]:
    """Emit nothing in the block."""
    token = _callbacks.set(())
    try:
        yield
    finally:
        _callbacks.reset(token)


def emit(event: Event) -> None:
    """Tell all who listen."""
    for callback in _callbacks.get():
        callback(event)


def note(text: str) -> None:
    """Make a remark."""
    emit(Noted(text))


def warn(text: str) -> None:
    """Point out something slow, large or unusual. What would be wrong is an error instead."""
    emit(Noted(text, is_warning=True))
