"""``metrics.jsonl``: one JSON object for each report, validation and test.

``completions.jsonl`` has one for each sample, and is read and cut back in the same way.
"""

import json
import math
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..events import Measured, Sampled


def append(file: Path, event: Measured) -> None:
    """Add a line. JSON has no NaN, so that is null."""
    finite = {name: x if math.isfinite(x) else None for name, x in event.metrics.items()}
    line = {"iteration": event.iteration, **finite, "time": round(time.time(), 3)}
    with file.open("a", encoding="utf-8") as lines:
        lines.write(json.dumps(line) + "\n")


def append_samples(file: Path, event: Sampled) -> None:
    """Add a line for each sample."""
    with file.open("a", encoding="utf-8") as lines:
        for sample in event.samples:
            lines.write(json.dumps(sample | {"iteration": event.iteration}) + "\n")


def read(file: Path) -> list[dict[str, Any]]:
    """Give the lines, if there is such a file."""
    return [values for _, values in _lines(file)]


def truncate(file: Path, iteration: int) -> None:
    """Keep the lines up to ``iteration``."""
    size = sum(len(line) for line, values in _lines(file) if values["iteration"] <= iteration)
    with file.open("ab") as lines:
        lines.truncate(size)


def _lines(file: Path) -> list[tuple[bytes, dict[str, Any]]]:
    found = []
    # A kill may have cut the last line short.
    with suppress(FileNotFoundError, ValueError, LookupError, TypeError), file.open("rb") as lines:
        for line in lines:
            values = json.loads(line)
            if line.endswith(b"\n") and values["iteration"] >= 0:
                found.append((line, values))
    return found
