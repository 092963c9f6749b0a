"""Keeping what the starting model gives each side of a pair, in a form that is saved with a run."""

from base64 import b64decode, b64encode
from typing import Any

import mlx.core as mx
import numpy as np

from ...distributed.agreement import gather
from ..data.examples import Examples


def table_of(examples: Examples, progress: dict[str, Any], split: str) -> Any:
    """Give the log-probabilities that a run has for these rows, and NaN for those that it lacks."""
    checksum, text = progress.get("references", {}).get(split, (None, ""))
    if checksum != examples.checksum:
        return np.full((len(examples), 2), np.nan, np.float32)
    return np.frombuffer(b64decode(text), "<f4").reshape(-1, 2).copy()


def keep(table: Any, examples: Examples, progress: dict[str, Any], split: str) -> None:
    """Put a table into what is saved."""
    text = b64encode(table.astype("<f4").tobytes()).decode()
    progress["references"] = progress.get("references", {}) | {split: [examples.checksum, text]}


def in_order(own: mx.array) -> Any:
    """Join the rows that were dealt to the ranks in turn."""
    world = mx.distributed.init()
    each = gather(own.flatten(), world) if world.size() > 1 else own
    return np.array(each).reshape(-1, *own.shape).swapaxes(0, 1).reshape(-1, 2)
