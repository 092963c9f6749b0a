import random

import mlx.core as mx
import numpy as np
import pytest

from ruby_parity.reading import arrays


@pytest.mark.parametrize("dtype", arrays.DTYPES)
def test_any_bits_survive_being_written_out(dtype):
    literal = arrays.parse(f"{dtype}[600]")
    data = random.Random(0).randbytes(literal.count * np.dtype(arrays.DTYPES[dtype]).itemsize)
    if dtype == "bool":
        data = bytes(byte & 1 for byte in data)
    assert arrays.parse(literal.to_text(data)).to_bytes() == data


def test_only_what_a_decimal_would_lose_is_hexadecimal():
    literal = arrays.parse("float32[5] 1.5 -0 inf nan 0x7fc12345")
    assert literal.to_text(literal.to_bytes()) == "float32[5] 1.5 -0 inf nan 0x7fc12345"


def test_bfloat16_rounds_as_mlx_does():
    numbers = [0.1, 1.00390625, 1.01171875, -3.3e38, 255.5]
    literal = arrays.parse("bfloat16[5] " + " ".join(map(str, numbers)))
    expected = mx.array(numbers).astype(mx.bfloat16).astype(mx.float32)
    assert literal.numbers().tolist() == expected.tolist()


def test_a_draw_depends_on_its_seed_and_stays_in_range():
    literal = arrays.parse("float32[500]")
    assert literal.draw("a") == literal.draw("a") != literal.draw("b")
    numbers = np.frombuffer(literal.draw("a"), "<f4")
    assert -1 <= numbers.min() < -0.9 < 0.9 < numbers.max() <= 1


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("flaot32[2]", "did you mean 'float32'"),
        ("float32[-1]", "bad shape"),
        ("float32[3] 1 2", "takes 3 values, not 2"),
        ("float32[2] 1, 2", "'1,' does not fit float32"),
        ("uint8[1] 256", "'256' does not fit uint8"),
        ("float16[1] 70000", "'70000' does not fit float16"),
        ("bfloat16[1] 3.4e38", "'3.4e38' does not fit bfloat16"),
        ("float32[1] 1e999", "'1e999' does not fit float32"),
        ("int32[1] 1.5", "'1.5' does not fit int32"),
        ("bool[1] 2", "'2' does not fit bool"),
    ],
)
def test_a_bad_literal_names_its_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        arrays.parse(text).to_bytes()
