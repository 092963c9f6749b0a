"""Choosing how each layer of the merged model is stored."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .layers import layers_of, split_into_blocks
from .storage import Matrix, Storage


@dataclass(frozen=True)
class Container:
    """What a format can hold.

    Attributes:
        bits: What ``--bits`` may be.
        half: The dtype of 16 bits for a base that has none.
        group_size: That of a layer that is quantized for the first time.
        nearest: Gives what it holds in the place of a storage, for rows of some width.
        vectors: The dtype of norms and biases, if it prescribes one.
    """

    bits: tuple[int, ...]
    half: mx.Dtype
    group_size: int
    nearest: Callable[[Storage, int], Storage] = lambda storage, _: storage
    vectors: mx.Dtype | None = None


@dataclass(frozen=True)
class MergePlan:
    """The storage of each layer by its path, and the dtype of each other array by its name.

    ``trained`` holds the paths and names of those that the run has changed.
    """

    storages: dict[str, Storage]
    dtypes: dict[str, mx.Dtype]
    trained: frozenset[str]

    @property
    def trained_bits(self) -> int:
        """The fewest bits that a trained layer has."""
        return min((s.bits for p, s in self.storages.items() if p in self.trained), default=32)

    @property
    def usual(self) -> Storage:
        """The storage that most layers have."""
        return Counter(self.storages.values()).most_common(1)[0][0]


def make_plan(
    base: nn.Module, saved: Collection[str], container: Container, bits: int | None, least: int = 0
) -> MergePlan:
    """Plan for ``bits``, or else for those of the base, with at least ``least`` in trained layers.

    ``saved`` holds the names in the run's file of weights.
    """
    layers = {path: layer for path, (_, layer) in layers_of(base).items()}
    owners = {name.rpartition(".")[0] for name in saved if not name.endswith(".bias")}
    trained = frozenset(saved) | (owners & layers.keys())
    others = {n: x.dtype for block in split_into_blocks(base) for n, x in block.others.items()}
    floating = [dtype for dtype in others.values() if mx.issubdtype(dtype, mx.floating)]
    usual = Counter(floating).most_common(1)[0][0] if floating else mx.float32
    half = usual if usual.size == 2 else container.half
    dtype = {16: half, 32: mx.float32}.get(bits or 0, usual)
    is_quantized = any("scales" in layer for layer in layers.values())

    def with_bits(storage: Storage, wanted: int | None, width: int) -> Storage:
        if wanted is None or wanted == storage.bits:
            return storage
        if wanted >= 16:
            return Storage.dense(half if wanted == 16 else mx.float32)
        if storage.mode == "affine":
            return replace(storage, bits=wanted)
        size = next((size for size in (container.group_size, 32) if width % size == 0), None)
        return Storage(wanted, "affine", size, dtype) if size else storage

    storages = {}
    for path, layer in layers.items():
        storage, width = Storage.of(layer), Matrix.of(layer).shape[-1]
        if bits and (bits >= 16 or not (is_quantized and storage.is_dense)):
            storage = with_bits(storage, _bits_for(base, path, layer, bits), width)
        if path in trained and storage.bits < least:
            storage = with_bits(storage, least, width)
        storages[path] = container.nearest(storage, width)
    dtypes = {
        name: container.vectors or (dtype if own == usual else own) for name, own in others.items()
    }
    return MergePlan(storages, dtypes, trained)


def _bits_for(model: Any, path: str, layer: nn.Module, bits: int) -> int | None:
    """Heed a family that spares some layers, such as its routers. None leaves one as it is."""
    predicate = getattr(model, "quant_predicate", None)
    wish = predicate(path, layer) if predicate and bits < 16 else True
    if isinstance(wish, dict):
        return max(int(wish.get("bits", bits)), bits)
    return bits if wish else None
