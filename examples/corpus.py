"""What the text examples share: reading a file, and giving each rank its windows of it."""

import argparse
import codecs
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import mlx.core as mx
import numpy as np


def count(text: str) -> int:
    """Parse a command-line count."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, not {text!r}")
    return int(text)


def read_text(path: Path) -> str:
    """Read UTF-8, or UTF-16 with its byte order mark, with any line ends."""
    try:
        with path.open("rb") as file:
            utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        text = path.read_text("utf-16" if utf16 else "utf-8-sig")
    except OSError as error:
        raise SystemExit(f"Cannot read {path}: {error.strerror}. Name a text file.") from None
    except UnicodeError as error:
        raise SystemExit(f"Cannot decode {path} ({error}). Save it as UTF-8.") from None
    if "\0" in text:
        raise SystemExit(f"{path} holds NUL bytes, so it is not plain text. Save it as UTF-8.")
    return text


def windows(tokens: Sequence[int], rows: int, length: int) -> Iterator[mx.array]:
    """Give endless random batches of ``rows`` by ``length + 1`` tokens, others on each rank."""
    if len(tokens) <= length:
        raise SystemExit(
            f"The text has {len(tokens)} tokens, but --length {length} needs {length + 1}. "
            "Use a longer text or a smaller --length."
        )
    every = np.lib.stride_tricks.sliding_window_view(np.fromiter(tokens, np.int32), length + 1)
    draws = np.random.default_rng(mx.distributed.init().rank())
    return (mx.array(every[draws.integers(len(every), size=rows)]) for _ in itertools.count())
