"""Compare each tool's gradients, memory and time with plain and stock MLX, on this device."""

import os
import traceback
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version
from typing import Any, NamedTuple

import mlx.core as mx

from .._mlx.tracing import can_guess
from .measuring import describe_setting, least_memory, measure, relative_error
from .workloads import WORKLOADS, Variant, Workload, budgeted_tower

TOLERANCE = 1e-4
"""The relative error that another order of float32 sums may cause."""

_COLUMNS = (
    *("Tool", "Error", "Stock's error"),
    *("MiB", "Plain MiB", "Stock MiB"),
    *("ms", "Plain ms", "Stock ms"),
)
_LEGEND = (
    "Error is relative to the plain loss and gradients. Stock is mlx.nn.utils.checkpoint, which "
    "dropout misleads. MiB is the peak above the weights when no memory is to spare. The models "
    "are tiny, so the times show mostly tracing."
)


class _Trial(NamedTuple):
    """One variant's loss and gradients, its least memory and its time."""

    result: Any
    memory: float
    time: float


def run(compiled: bool | None) -> int:
    """Print the table as Markdown. Give 1 if a tool is wrong or fails, and else 0."""
    # Matmuls in TF32 round differently for each shape, which would pass for our error.
    os.environ["MLX_ENABLE_TF32"] = "0"
    if compiled is None:
        compiled = mx.default_device() != mx.cpu
    print(f"mlx_nn_utils {_own_version()}, {describe_setting()}\n")
    print(_row(*_COLUMNS), _row(*(["---"] + ["---:"] * (len(_COLUMNS) - 1))), sep="\n")
    wrong: list[str] = []
    for mode in [False, True] if compiled else [False]:
        for workload in WORKLOADS:
            wrong += _print_rows(workload, mode)
    print(f"\n{_LEGEND}\n")
    wrong += _print_budget()
    if not can_guess():
        print("This MLX does not show whether a gradient follows, so chunked_loss is slower.")
    if wrong:
        print(f"FAILED: {'; '.join(wrong)}. Please report this with all of the output.")
    else:
        print(f"PASSED: every gradient of mlx_nn_utils is within {TOLERANCE:.0e} of the plain one.")
    return int(bool(wrong))


def _print_rows(workload: Workload, compiled: bool) -> Iterator[str]:
    """Print a row for each tool, and give the names of those that are wrong."""
    plain, stock = _try(workload.plain, compiled), _try(workload.stock, compiled)
    for tool, variant in workload.tools.items():
        name, ours = tool + (", compiled" if compiled else ""), _try(variant, compiled)
        error, stock_error = (
            relative_error(trial.result, plain.result) if trial and plain else None
            for trial in (ours, stock)
        )
        cells = [_cell(error, ".0e"), _cell(stock_error, ".0e")]
        cells += [_cell(trial and trial.memory, ".1f") for trial in (ours, plain, stock)]
        cells += [_cell(trial and trial.time, ".0f") for trial in (ours, plain, stock)]
        print(_row(name, *cells), flush=True)
        if error is None:
            yield f"{name} could not run"
        elif not error <= TOLERANCE:
            yield f"{name} is wrong"


def _print_budget() -> list[str]:
    """Say whether this MLX lets a step keep its budget, or makes it refuse one."""
    try:
        budget, step = budgeted_tower()
        peak = max(measure(step).memory for _ in range(2))
    except RuntimeError as error:
        print(f"A memory budget is refused: {error}")
        return []
    except Exception:
        traceback.print_exc()
        return ["a step under a memory budget could not run"]
    verdict = "kept" if peak <= budget / 2**20 else "exceeded"
    print(f"A memory budget is {verdict}: a step took {peak:.1f} MiB of {budget / 2**20:.1f}.")
    return [] if verdict == "kept" else ["a memory budget is exceeded"]


def _try(variant: Variant | None, compiled: bool) -> _Trial | None:
    """Run ``variant``. If it raises, show why, and let the other rows go on."""
    if variant is None:
        return None
    try:
        gradients = variant(compiled)
        result = gradients()
        mx.eval(result)
        return _Trial(result, least_memory(gradients), measure(gradients).time)
    except Exception:
        traceback.print_exc()
        return None


def _cell(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form) if value else "0"


def _row(name: str, *cells: str) -> str:
    padded = (c.rjust(max(len(title), 6)) for c, title in zip(cells, _COLUMNS[1:], strict=True))
    return f"| {name:31} | {' | '.join(padded)} |"


def _own_version() -> str:
    try:
        return version("mlx-nn-utils")
    except PackageNotFoundError:
        return "(not installed)"
