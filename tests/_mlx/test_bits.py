"""Checksums are those of the bytes in order, at any size."""

import zlib

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

from mlx_nn_utils._mlx import bits
from mlx_nn_utils.lm.probing import probing


@pytest.mark.parametrize("shape", [(), (0, 3), (7,), (100,), (9, 5), (3, 50), (1, 2, 3, 40)])
def test_pieces_give_the_checksum_of_the_whole(shape, monkeypatch):
    monkeypatch.setattr(bits, "_PIECE_BYTES", 64)
    array = mx.random.normal(shape[::-1]).T
    crc = zlib.crc32(np.array(array).tobytes())
    assert bits.checksum(array) == f"float32 {shape} with checksum {crc:08x}"


def test_an_array_of_2_gib():
    row, crc = np.arange(2**20, dtype=np.uint32), 0
    for _ in range(2**9):
        crc = zlib.crc32(row, crc)
    assert bits.checksum(mx.broadcast_to(mx.array(row), (2**9, 2**20))).endswith(f"{crc:08x}")


def test_probing_passes_over_a_weight_of_2_to_the_31_entries():
    model = nn.Module()
    model.weight = weight = mx.broadcast_to(mx.ones(2**13, mx.bfloat16), (2**18, 2**13))
    with probing(model):
        assert model.weight is weight
