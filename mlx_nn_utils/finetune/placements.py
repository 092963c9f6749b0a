"""Where a run's weights are and what it computes in: the choices, from the fastest on."""

from typing import Any, NamedTuple

import mlx.core as mx

from ..lm.probing import blocks_of
from ..precision import is_half
from ..trees import leaves, nbytes
from .options import Options
from .outputs import Progress
from .ranks import on_any_rank

_MOST_FOR_FLOAT32 = 0.75
"""The part of the budget that float32 weights may take, unless the user asks for them."""

_LEAST_BLOCKS = 4
"""A step holds a few blocks of weights on disk, so fewer frozen ones than this gain little."""


class Placement(NamedTuple):
    """The dtype, "float32" or "stored"; and whether frozen weights are read when they are used."""

    dtype: str
    is_on_disk: bool


def placements(model: Any, options: Options, progress: Progress) -> list[Placement]:
    """List those that are worth a try for an unevaluated model. A resumed run keeps its own."""
    weights, budget = leaves(model.parameters()), options.memory_budget
    sizes = {"stored": nbytes(weights), "float32": nbytes([weights, *filter(is_half, weights)])}
    dtypes = [progress.get("dtype", options.dtype)]
    limits = dict.fromkeys(sizes, budget)
    if dtypes == ["auto"]:  # A CPU is many times faster in float32.
        is_worth = mx.default_device() == mx.cpu and sizes["float32"] > sizes["stored"]
        dtypes = ["stored"] if on_any_rank(not is_worth) else ["float32", "stored"]
        limits["float32"] *= _MOST_FOR_FLOAT32
    was_on_disk = progress.get("is_on_disk") and progress.get("budget") == budget
    fitting = [d for d in dtypes if not on_any_rank(sizes[d] > limits[d] or bool(was_on_disk))]
    frozen = sizes["stored"] - nbytes(model.trainable_parameters())
    block = max((nbytes(block.parameters()) for block in blocks_of(model)), default=frozen)
    found = [Placement(dtype, False) for dtype in fitting]
    found += [Placement(dtype, True) for dtype in dtypes if frozen > _LEAST_BLOCKS * block]
    return found or [Placement(dtypes[-1], False)]
