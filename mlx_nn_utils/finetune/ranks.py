"""Having all ranks act alike. Every rank must make the same calls."""

import datetime
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import mlx.core as mx
import mlx.nn as nn

from ..distributed.agreement import gather, gather_json
from ..distributed.replicas import Replicas
from .errors import Error, ResumableError

_Args = ParamSpec("_Args")
_Result = TypeVar("_Result")


def rank_count() -> int:
    """Count the ranks."""
    return mx.distributed.init().size()


def is_first_rank() -> bool:
    """Tell whether this is the rank that writes."""
    return mx.distributed.init().rank() == 0


def most_of_ranks(number: int) -> int:
    """Give the greatest that any rank has passed."""
    world = mx.distributed.init()
    return number if world.size() == 1 else int(gather(mx.array([number], mx.int64), world).max())


def on_any_rank(holds: bool) -> bool:
    """Tell whether any rank has passed true."""
    return bool(most_of_ranks(int(holds)))


def of_all_ranks(value: Any) -> list[Any]:
    """Give each rank's value, as JSON holds it."""
    return gather_json(value, mx.distributed.init()) if rank_count() > 1 else [value]


@contextmanager
def raising_together() -> Iterator[None]:
    """Raise the first rank's :class:`Error` that the block raises, on all ranks."""
    own: Error | None = None
    try:
        yield
    except Error as error:
        if rank_count() == 1:
            raise
        own = error
    for text, is_resumable in filter(
        None, of_all_ranks(own and [str(own), type(own) is ResumableError])
    ):
        raise (ResumableError if is_resumable else Error)(text) from own


def on_first_rank(fn: Callable[_Args, _Result]) -> Callable[_Args, _Result]:
    """Make ``fn`` run on the first rank. All get its result, as JSON holds it, or its error."""

    @wraps(fn)
    def shared(*args: _Args.args, **kwargs: _Args.kwargs) -> _Result:
        replicas, own, refusal = Replicas(nn.Module(), None, "[finetune]"), None, None
        with replicas.sync("save"):
            try:
                own = fn(*args, **kwargs) if is_first_rank() else None
            except Error as error:
                refusal = str(error)
        result: _Result
        result, refusal = replicas.gathered([own, refusal])[0]
        if refusal:
            raise Error(refusal)
        return result

    return shared


def today() -> datetime.date:
    """Give the first rank's date."""
    return datetime.date.fromordinal(on_first_rank(lambda: datetime.date.today().toordinal())())
