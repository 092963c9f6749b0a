"""Describing the machine, and laying figures out as Markdown."""

import os
import statistics
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mlx_nn_utils.commands.measuring import describe_setting

from .measure import Figure


def describe_machine() -> str:
    """Name the versions, the device and the BLAS."""
    return f"{describe_setting()} {os.cpu_count()} cores. BLAS on the CPU: {_blas()}."


def _blas() -> str:
    if sys.platform == "darwin":
        return "Accelerate"
    mapped = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    loaded = sorted(path for path in mapped if "blas" in Path(path).name and "numpy" not in path)
    preloaded = [path for path in loaded if "site-packages" not in path]
    threads = os.environ.get("OPENBLAS_NUM_THREADS", "any")
    return f"{Path((preloaded or loaded or ['unknown'])[0]).name}, threads: {threads}"


def table(figures: Iterable[Figure | str]) -> str:
    """Give the medians, the median ratio with its least and greatest, and any target.

    A string is a note, and goes below the table, once.
    """
    notes: dict[str, None] = {}
    rows = ["| Figure | Ours | Peer | Ratio (range) | Target |", "|---|---|---|---|---|"]
    for figure in figures:
        if isinstance(figure, str):
            notes[figure] = None
            continue
        ours, peer = (_median(values, figure.unit) for values in (figure.ours, figure.peer))
        cells = figure.what, ours, f"{figure.peer_name}: {peer}", _ratio(figure), _target(figure)
        rows.append(f"| {' | '.join(cells)} |")
    return "\n\n".join(["\n".join(rows), *notes])


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _median(values: list[float], unit: str) -> str:
    return f"{_number(statistics.median(values))} {unit}".rstrip()


def _ratio(figure: Figure) -> str:
    low, high = _number(min(figure.ratios)), _number(max(figure.ratios))
    return _number(figure.ratio) + ("" if low == high else f" ({low} to {high})")


def _target(figure: Figure) -> str:
    if figure.at_most is None:
        return ""
    verdict = "met" if figure.ratio <= figure.at_most else "missed"
    if verdict == "missed" and min(figure.ratios) <= figure.at_most:
        verdict = "met in some rounds"
    return f"{_number(figure.at_most)}: {verdict}"


def save_drawing(canvas: Any, path: Path) -> None:
    """Write a drawing whose text stays text."""
    import matplotlib

    path.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fixed"}):
        canvas.savefig(path)
