"""The ways in which a matrix is stored, and reading one that is stored in any of them."""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
import numpy.typing as npt

Arrays = dict[str, mx.array]
Floats = npt.NDArray[np.float32]
Codes = npt.NDArray[np.uint8]

KEYS = ("weight", "scales", "biases")
"""The arrays that hold a layer's matrix. Its ``bias`` is another thing."""


@dataclass(frozen=True)
class Storage:
    """How a matrix is stored.

    Attributes:
        bits: Those of one weight.
        mode: "dense", or one of MLX's modes of quantization.
        group_size: The weights that share a scale.
        dtype: That of the weights if they are dense, or else of the scales.
        is_symmetric: Whether the middle code stands for zero, as in a format without biases.
    """

    bits: int
    mode: str
    group_size: int
    dtype: mx.Dtype
    is_symmetric: bool = False

    @classmethod
    def dense(cls, dtype: mx.Dtype) -> "Storage":
        """Give the storage of plain floats."""
        return cls(8 * dtype.size, "dense", 1, dtype)

    @classmethod
    def of(cls, layer: Any) -> "Storage":
        """Give the storage of one of MLX's or mlx-lm's layers."""
        if "scales" not in layer:
            return cls.dense(layer.weight.dtype)
        return cls(layer.bits, layer.mode, layer.group_size, layer.scales.dtype)

    @property
    def is_dense(self) -> bool:
        return self.mode == "dense"

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments of ``mx.quantize``, which are also what config.json holds."""
        return {"group_size": self.group_size, "bits": self.bits, "mode": self.mode}

    @property
    def grid(self) -> tuple[int, str, int, bool]:
        """All but the dtype. Codes carry over between two storages in which this is equal."""
        return self.bits, self.mode, self.group_size, self.is_symmetric


@dataclass(frozen=True)
class Matrix:
    """A stored matrix, or a stack of them, one for each expert."""

    arrays: Arrays
    storage: Storage

    @classmethod
    def of(cls, layer: Any) -> "Matrix":
        """Give the matrix of a layer, and read nothing."""
        return cls({key: layer[key] for key in KEYS if key in layer}, Storage.of(layer))

    @property
    def shape(self) -> tuple[int, ...]:
        *rows, groups = self.arrays.get("scales", self.arrays["weight"]).shape
        return *rows, groups * self.storage.group_size

    def __getitem__(self, rows: Any) -> "Matrix":
        return Matrix({key: array[rows] for key, array in self.arrays.items()}, self.storage)

    def columns(self, part: slice) -> "Matrix":
        """Give some columns, from one border between groups to another."""
        width = self.shape[-1]
        arrays = {
            key: x[..., part.start * x.shape[-1] // width : part.stop * x.shape[-1] // width]
            for key, x in self.arrays.items()
        }
        return Matrix(arrays, self.storage)

    def values(self) -> mx.array:
        """Give the weights in float32, with no rounding on the way."""
        weight = self.arrays["weight"]
        if self.storage.is_dense:
            return weight.astype(mx.float32)
        scales, biases = self.arrays["scales"], self.arrays.get("biases")
        if biases is not None:
            scales, biases = scales.astype(mx.float32), biases.astype(mx.float32)
        return mx.dequantize(weight, scales, biases, **self.storage.settings, dtype=mx.float32)


def spans(length: int, step: int) -> list[slice]:
    """Cut a range into pieces of at most ``step``."""
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def tiles(rows: int, columns: int, size: int = 2**20) -> list[slice]:
    """Cut the rows of a matrix into pieces of about ``size`` weights."""
    return spans(rows, max(size // columns, 1))


def floats(array: mx.array) -> Floats:
    """Give an array of any dtype to NumPy, which has no bfloat16."""
    return np.array(array.astype(mx.float32))


def pack(codes: Codes, bits: int) -> mx.array:
    """Put each row's codes into words as MLX does: one after the other, lowest bit first."""
    eights = codes.reshape(len(codes), -1, 8)
    joined = np.zeros(eights.shape[:2], np.uint64)
    for place in range(8):
        joined |= eights[..., place].astype(np.uint64) << np.uint64(bits * place)
    used = joined[..., None].view(np.uint8)[..., :bits]
    return mx.array(np.ascontiguousarray(used).reshape(len(codes), -1).view(np.uint32))


def unpack(words: mx.array, bits: int) -> Codes:
    """Undo :func:`pack`."""
    used = np.array(words, order="C").view(np.uint8).reshape(len(words), -1, bits)
    joined = np.pad(used, [(0, 0), (0, 0), (0, 8 - bits)]).view(np.uint64)
    codes = joined >> np.arange(0, 8 * bits, bits, dtype=np.uint64)
    return codes.astype(np.uint8).reshape(len(words), -1) & np.uint8(2**bits - 1)
