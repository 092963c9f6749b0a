"""The one error of fine-tuning, and turning other libraries' errors into it."""

from collections.abc import Iterator
from contextlib import contextmanager


class Error(ValueError):
    """Something that the user can mend. Its message names the cause and the cure.

    The commands print it without a traceback, and exit with status 2.
    """


class ResumableError(Error):
    """One that leaves the weights good, so that a run is saved before it ends."""


@contextmanager
def refusing(problem: str, *errors: type[Exception], cure: str = "") -> Iterator[None]:
    """Turn any of ``errors`` into an :class:`Error` that quotes it after ``problem``."""
    try:
        yield
    except Error:
        raise
    except errors as error:
        raise Error(f"{problem}: {error} {cure}" if cure else f"{problem}: {error}") from None
