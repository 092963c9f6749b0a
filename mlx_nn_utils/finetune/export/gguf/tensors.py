"""The types of GGUF that hold MLX's weights exactly, and their bytes."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
from gguf import GGMLQuantizationType as Type

from ..planning import Container
from ..storage import Codes, Matrix, Storage, unpack

_BLOCK = 32
_Q8_0 = Storage(8, "affine", _BLOCK, mx.float16, is_symmetric=True)
_DENSE = {mx.float32: Type.F32, mx.float16: Type.F16, mx.bfloat16: Type.BF16}


def _nearest(storage: Storage, width: int) -> Storage:
    """Codes of up to 5 bits go in as they are. Q8_0 has no bias, so the rest is rounded again."""
    if storage.is_dense or storage.mode == "mxfp4":
        return storage
    if storage.mode == "affine" and storage.bits <= 5:
        return replace(storage, dtype=mx.float16)
    return _Q8_0 if width % _BLOCK == 0 else Storage.dense(mx.float16)


CONTAINER = Container(
    bits=(4, 5, 8, 16, 32), half=mx.float16, group_size=_BLOCK, nearest=_nearest, vectors=mx.float32
)


def type_of(storage: Storage) -> Type:
    """Give the type for a storage that ``CONTAINER`` has chosen."""
    if storage.is_dense:
        return _DENSE[storage.dtype]
    if storage.mode == "mxfp4":
        return Type.MXFP4
    return {8: Type.Q8_0, 5: Type.Q5_1}.get(storage.bits, Type.Q4_1)


def to_bytes(matrix: Matrix) -> Codes:
    """Give each row's bytes. A block of 32 weights holds its scale, any bias, and its codes."""
    storage, kind = matrix.storage, type_of(matrix.storage)
    if storage.is_dense:
        return np.array(mx.contiguous(matrix.arrays["weight"]).view(mx.uint8))
    words, *grid = matrix.arrays.values()
    codes = unpack(words, storage.bits).reshape(len(words), -1, _BLOCK)
    repeats = storage.group_size // _BLOCK
    fields = [np.repeat(np.array(x), repeats, axis=1)[..., None].view(np.uint8) for x in grid]
    if kind == Type.Q8_0:
        fields = [fields[0], codes ^ np.uint8(128)]
    else:
        if kind == Type.Q5_1:
            fields.append(np.packbits(codes >= 16, axis=-1, bitorder="little"))
        fields.append(((codes[..., :16] & 15) | (codes[..., 16:] << 4)).view(np.uint8))
    return np.concatenate(fields, axis=-1).reshape(len(words), -1)
