"""Adding the updates to the weights, block by block."""

import tempfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import numpy.typing as npt

from .layers import Weights, layers_of
from .planning import MergePlan
from .rounding import Calibration, Guide, narrowed, rounded
from .storage import Arrays, Floats, Storage, floats, spans, tiles
from .walking import Inputs, evaluate, walk

_PANEL = 1024
"""The columns that are calibrated together. Time and memory grow with it."""
_TILE, _CALIBRATED_TILE = 2**16, 2**20
"""The weights that are rounded at once. Going column by column is quick only with many rows."""
_FEWEST_INPUTS = 128
"""With fewer tokens, a layer's inputs say too little about it."""


def merge(
    model: nn.Module, plan: MergePlan, batches: Sequence[mx.array], scratch: Path
) -> Iterator[Arrays]:
    """Give the arrays of the merged model, a block at a time, calibrated on ``batches``."""
    watched = [
        path
        for path, (_, layer) in layers_of(model).items()
        if batches and _is_calibrated(path, layer, plan)
    ]
    seen = defaultdict[str, _Seen](lambda: _Seen(scratch))

    def take(path: str, inputs: Inputs) -> None:
        seen[path].add(*inputs)

    for block in walk(model, "Merging", model, batches if watched else (), watched, take):
        arrays = {}
        for name, array in block.others.items():
            chance = _chance(name) if name in plan.trained else None
            arrays[name] = narrowed(array, plan.dtypes[name], chance)
        for path in block.layers:
            layer = _Layer(plan.storages[path], path in plan.trained, _chance(path))
            merged = layer.merged(block.layers[path], seen.pop(path, None))
            arrays |= {f"{path}.{key}": array for key, array in merged.items()}
        mx.eval(arrays)
        yield arrays
        arrays.clear()


def _is_calibrated(path: str, layer: nn.Module, plan: MergePlan) -> bool:
    """An untrained layer is calibrated too, if it moves to a grid that is coarse."""
    storage = plan.storages[path]
    is_coarsened = storage.bits < min(Storage.of(layer).bits, 8)
    has_inputs = isinstance(layer, nn.Linear | nn.QuantizedLinear) or hasattr(layer, "num_experts")
    return has_inputs and storage.mode == "affine" and (path in plan.trained or is_coarsened)


def _chance(name: str) -> np.random.Generator:
    """Give draws that are the same in each export, and leave the user's random state alone."""
    return np.random.default_rng(zlib.crc32(name.encode()))


class _Seen:
    """The inputs of one layer. They wait on disk, since they can outweigh the block."""

    def __init__(self, scratch: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
        self._experts: list[int] = []

    def add(self, rows: mx.array, experts: mx.array | None) -> None:
        self._file.write(floats(rows).tobytes())
        self._experts += [0] * len(rows) if experts is None else np.array(experts).tolist()

    def by_expert(self, count: int) -> Iterator["_Rows | None"]:
        """Give the inputs of each expert, if it has enough. A plain layer is expert 0."""
        with self._file:
            self._file.flush()
            experts = np.array(self._experts)
            every = np.memmap(self._file, np.float32, "r").reshape(len(experts), -1)
        for expert in range(count):
            chosen = np.flatnonzero(experts == expert)
            yield _Rows(every, chosen) if len(chosen) >= _FEWEST_INPUTS else None


@dataclass(frozen=True)
class _Rows:
    every: Floats
    chosen: npt.NDArray[np.intp]

    def calibration(self, columns: slice) -> Calibration:
        return Calibration.of(self.every[self.chosen, columns])


@dataclass(frozen=True)
class _Layer:
    """How one layer is merged."""

    storage: Storage
    is_trained: bool
    chance: np.random.Generator

    def merged(self, weights: Weights, seen: _Seen | None) -> Arrays:
        matrix = weights.matrix
        if not self.is_trained and matrix.storage.grid == self.storage.grid:
            return {
                key: x.astype(self.storage.dtype) if mx.issubdtype(x.dtype, mx.floating) else x
                for key, x in matrix.arrays.items()
            }
        count = matrix.shape[0] if len(matrix.shape) == 3 else 1
        inputs = seen.by_expert(count) if seen else iter([None] * count)
        if len(matrix.shape) == 2:
            return self._rounded(weights, next(inputs))
        each = [self._rounded(weights.expert(i), rows) for i, rows in enumerate(inputs)]
        return _joined([{key: x[None] for key, x in arrays.items()} for arrays in each], 0)

    def _rounded(self, weights: Weights, inputs: _Rows | None) -> Arrays:
        matrix, panels = weights.matrix, []
        height, width = matrix.shape
        # Rounding to a coarser grid is right on average already, and chance would only add noise.
        is_by_chance = self.is_trained and (
            self.storage.is_dense or self.storage.bits >= matrix.storage.bits
        )
        keeps_grid = matrix.storage.grid == self.storage.grid
        size = _CALIBRATED_TILE if inputs else _TILE
        for columns in spans(width, _PANEL if inputs else width):
            guide: Guide = self.chance if is_by_chance else None
            guide, parts = inputs.calibration(columns) if inputs else guide, []
            for rows in tiles(height, columns.stop - columns.start, size):
                base = matrix[rows].columns(columns) if keeps_grid else None
                parts.append(
                    rounded(weights.values(rows, columns), self.storage, guide, base).arrays
                )
                evaluate(parts[-1])
            panels.append(_joined(parts, 0))
        return _joined(panels, 1)


def _joined(parts: list[Arrays], axis: int) -> Arrays:
    joined = {key: mx.concatenate([part[key] for part in parts], axis) for key in parts[0]}
    mx.eval(joined)
    return joined
