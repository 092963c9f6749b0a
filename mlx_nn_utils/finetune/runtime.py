"""What a run borrows from its process, and gives back: limits, the random key and signals."""

import gc
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import mlx.core as mx

from .._mlx.handles import alias, random_key, set_random_key
from .._mlx.limits import exact_buffers, memory_limit, within_working_set
from ..offloading.files import ChangedFileError
from ..planning.plan import BudgetError
from ..training.update.skips import StalledError
from .config import Config
from .errors import Error
from .events import Callback, listening
from .fit import budget_of

_SMALL_BUDGET = 2**27
"""Below this, the pages by which a reused buffer is larger than its array would show."""


@contextmanager
def running(config: Config, callbacks: Iterable[Callback]) -> Iterator[None]:
    """Keep to the budget and emit to ``callbacks`` in the block, and leave nothing behind."""
    key, budget = alias(random_key()), budget_of(config)
    buffers = exact_buffers() if budget < _SMALL_BUDGET else nullcontext()
    try:
        with listening(callbacks), within_working_set(), memory_limit(budget), buffers:
            yield
    except BudgetError as error:
        raise Error(f"{error} Raise --memory-budget.") from None
    except ChangedFileError as error:
        raise Error(f"{error.reason}. Put it back; a run then goes on with --resume.") from None
    except StalledError as error:
        raise Error(f"{error.reason} Any earlier save stays.") from None
    finally:
        set_random_key(key)
        gc.collect()
        mx.clear_cache()


@contextmanager
def stop_requests() -> Iterator[list[int]]:
    """List a first Ctrl-C, request to terminate or closed terminal. A second Ctrl-C acts.

    Only the main thread gets signals. One that is ignored, as under ``nohup``, stays so.
    """
    requests: list[int] = []

    def note(number: int, _: Any) -> None:
        if requests and number != signal.SIGHUP:  # A terminal that closes may send two.
            raise KeyboardInterrupt
        requests.append(number)

    is_main = threading.current_thread() is threading.main_thread()
    with ExitStack() as undo:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if is_main else ():
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                undo.callback(signal.signal, number, signal.signal(number, note))
        yield requests
