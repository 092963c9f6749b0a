"""Where a run's weights are and what it computes in: the choices, from the fastest on."""

from typing import Any, NamedTuple

import mlx.core as mx

from ...lm.probing import blocks_of
from ...planning.plan import in_mib
from ...precision import is_half
from ...trees import leaves, nbytes
from ..ranks import on_any_rank

_MOST_FOR_FLOAT32 = 0.75
"""The part of the budget that float32 weights may take, unless the user asks for them."""

_LEAST_BLOCKS = 4
"""A step holds a few blocks of weights on disk, so fewer frozen ones than this gain little."""


class Placement(NamedTuple):
    """The dtype, "float32" or "stored"; and whether frozen weights are read when they are used."""

    dtype: str
    is_on_disk: bool


def placements(model: Any, dtype: str, budget: int) -> list[Placement]:
    """List those that are worth a try for an unevaluated model. ``dtype`` may be "auto"."""
    weights = leaves(model.parameters())
    sizes = {"stored": nbytes(weights), "float32": nbytes([weights, *filter(is_half, weights)])}
    dtypes, limits = [dtype], dict.fromkeys(sizes, budget)
    if dtype == "auto":  # A CPU is many times faster in float32.
        is_worth = mx.default_device() == mx.cpu and sizes["float32"] > sizes["stored"]
        dtypes = ["stored"] if on_any_rank(not is_worth) else ["float32", "stored"]
        limits["float32"] = int(_MOST_FOR_FLOAT32 * budget)
    found = [
        Placement(each, False) for each in dtypes if not on_any_rank(sizes[each] > limits[each])
    ]
    block = max((nbytes(block.parameters()) for block in blocks_of(model)), default=sizes["stored"])
    if frozen_bytes(model) > _LEAST_BLOCKS * block:
        found += [Placement(each, True) for each in dtypes]
    return found or [Placement(dtypes[-1], False)]


def frozen_bytes(module: Any) -> int:
    """Count the weights that are not trained."""
    return nbytes(module.parameters()) - nbytes(module.trainable_parameters())


def format_disk(on_disk: int, resident: int) -> str:
    """Say where the weights are."""
    return f"Weights: {in_mib(resident)} stay in memory, and {in_mib(on_disk)} on disk."
