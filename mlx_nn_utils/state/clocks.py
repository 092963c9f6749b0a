"""Noticing whether a call really reads a clock or a source of entropy."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from .code import NEW_EACH_TIME
from .special import UNREPEATABLE


class _Watcher:
    """A profile function, which Python tells of each call on this thread."""

    def __init__(self) -> None:
        self.reads = 0

    def __call__(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call":
            self.reads += id(function) in UNREPEATABLE
        elif event == "call":
            self.reads += not NEW_EACH_TIME.isdisjoint(frame.f_code.co_names)


@contextmanager
def watching(suspects: list[str]) -> Iterator[None]:
    """Empty ``suspects`` if the block reads no such source. Under a profiler, that is unknown."""
    outer = sys.getprofile()
    if not suspects or not (outer is None or isinstance(outer, _Watcher)):
        yield
        return
    watcher = outer or _Watcher()
    before = watcher.reads
    try:
        sys.setprofile(watcher)
        yield
    finally:
        sys.setprofile(outer)
    if watcher.reads == before:
        suspects.clear()
