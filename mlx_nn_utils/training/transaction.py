"""Making a step happen whole or not at all."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from .._mlx.handles import alias, random_key, set_random_key
from ..engine.region import innermost


class Transaction:
    """Undoes a ``with`` block that raises before it commits.

    Note [All or nothing]
    The way back is noted before each change, and committing is one assignment. So an exception at
    any instruction, even one from a signal handler, leaves the old state or the new one. Until
    then the old arrays stay alive, which keeps MLX from reusing their memory.
    """

    def __init__(self) -> None:
        self._undo: list[Callable[[], Any]] = [partial(set_random_key, alias(random_key()))]
        # An interrupt may cut off a recomputed call's own way out.
        self._undo.append(partial(innermost.set, innermost.get()))

    def protect(self, undo: Callable[[], None]) -> None:
        """Note how to undo what comes next. It must do no harm to call that twice."""
        self._undo.append(undo)

    def skip(self) -> None:
        """Undo everything but the random numbers, so that the next step does not repeat them."""
        key = alias(random_key())
        self._roll_back()
        set_random_key(key)
        self.commit()

    def commit(self) -> None:
        """Keep the changes."""
        self._undo = []

    @property
    def is_committed(self) -> bool:
        """Whether there is no way back."""
        return not self._undo

    def _roll_back(self) -> None:
        for undo in reversed(self._undo):
            undo()

    def __enter__(self) -> "Transaction":
        return self

    def __exit__(self, *_: object) -> None:
        self._roll_back()
        self.commit()


@contextmanager
def interrupt_deferred() -> Iterator[None]:
    """Hold a Ctrl-C back until the block ends, so that no rank leaves alone. A second one acts."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    held: list[Any] = []

    def hold(number: int, frame: Any) -> None:
        if held:
            handler(held.pop(), frame)
        else:
            held.append(number)

    try:
        signal.signal(signal.SIGINT, hold)
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(held.pop(), None)
