"""The text form of an array, such as `float32[2] 1.5 3`, which keeps every bit."""

import hashlib
import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ruby_parity.reading.documents import suggest

# How one written number is stored. A complex element is two numbers.
DTYPES = {
    "bool": "u1",
    **{f"uint{8 * size}": f"u{size}" for size in (1, 2, 4, 8)},
    **{f"int{8 * size}": f"i{size}" for size in (1, 2, 4, 8)},
    "float16": "f2",
    "bfloat16": "u2",
    "float32": "f4",
    "float64": "f8",
    "complex64": "f4",
}
_LITERAL = re.compile(r"(\w+)\[([^\]]*)\](.*)", re.DOTALL)


@dataclass(frozen=True)
class Literal:
    """An array as written: a dtype, a shape and its values, if it has any."""

    dtype: str
    shape: tuple[int, ...]
    values: str

    @property
    def header(self) -> str:
        """The dtype and shape, as in `float32[2,3]`."""
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"

    @property
    def count(self) -> int:
        """How many numbers the whole array takes."""
        return math.prod(self.shape) * self._per_element

    @property
    def is_filled(self) -> bool:
        """Whether one written element stands for all of them."""
        return len(self.values.split()) == self._per_element

    @property
    def is_inexact(self) -> bool:
        """Whether the dtype holds fractions."""
        return "float" in self.dtype or self.dtype == "complex64"

    @property
    def _per_element(self) -> int:
        return 2 if self.dtype == "complex64" else 1

    def to_bytes(self) -> bytes:
        """Returns the written values as little-endian bytes.

        Raises:
            ValueError: The values do not fit the shape or the dtype.
        """
        words = self.values.split()
        if len(words) != self.count and not self.is_filled:
            raise ValueError(f"{self.header} takes {self.count} values, not {len(words)}")
        return b"".join(map(self._pack, words))

    def numbers(self) -> NDArray[Any]:
        """Returns the written values as a flat NumPy array."""
        return self._unpack(self.to_bytes())

    def draw(self, seed: str) -> bytes:
        """Returns bytes that depend on `seed` alone, on every platform and in every release."""
        noise = np.frombuffer(hashlib.shake_128(seed.encode()).digest(4 * self.count), "<u4")
        if self.is_inexact:
            return self._store(noise / 2**31 - 1)
        return self._store(noise % (2 if self.dtype == "bool" else 10))

    def to_text(self, data: bytes) -> str:
        """Writes out `data`, in hexadecimal only where a decimal would lose a bit."""
        words = [self.header]
        size = np.dtype(DTYPES[self.dtype]).itemsize
        for index, number in enumerate(self._unpack(data)):
            bits = data[index * size : (index + 1) * size]
            decimal = str(number).removesuffix(".0")
            words.append(decimal if self._pack(decimal) == bits else f"0x{bits[::-1].hex()}")
        return " ".join(words)

    def _pack(self, word: str) -> bytes:
        try:
            if word.startswith("0x"):
                return int(word, 16).to_bytes(np.dtype(DTYPES[self.dtype]).itemsize, "little")
            if self.is_inexact:
                return self._pack_fraction(word)
            if self.dtype == "bool":
                return bytes([("0", "1").index(word)])
            storage = np.dtype(DTYPES[self.dtype])
            return int(word).to_bytes(storage.itemsize, "little", signed=storage.kind == "i")
        except (ValueError, ArithmeticError):
            raise ValueError(
                f"{word!r} does not fit {self.dtype}; write values in range, apart by spaces"
            ) from None

    def _pack_fraction(self, word: str) -> bytes:
        with np.errstate(over="ignore"):
            data = self._store(np.array([float(word)]))
        if np.isinf(self._unpack(data)[0]) and "inf" not in word.lower():
            raise OverflowError
        return data

    def _store(self, numbers: NDArray[Any]) -> bytes:
        if self.dtype == "bfloat16":  # NumPy has none: round a float32's upper half to even.
            bits = numbers.astype("<f4").view("<u4").astype("u8")
            numbers = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return numbers.astype("<" + DTYPES[self.dtype]).tobytes()

    def _unpack(self, data: bytes) -> NDArray[Any]:
        numbers = np.frombuffer(data, "<" + DTYPES[self.dtype])
        return (numbers.astype("u4") << 16).view("f4") if self.dtype == "bfloat16" else numbers


def parse(value: object) -> Literal | None:
    """Reads an array literal, or returns None for a value that does not look like one.

    Raises:
        ValueError: It looks like one, but its dtype or shape is wrong.
    """
    match = _LITERAL.fullmatch(value) if isinstance(value, str) else None
    if not match:
        return None
    dtype, shape, values = match.groups()
    if dtype not in DTYPES:
        raise ValueError(f"unknown dtype {dtype!r}; {suggest(dtype, DTYPES)}")
    sizes = shape.split(",") if shape.strip() else []
    if not all(size.strip().isdecimal() for size in sizes):
        raise ValueError(f"bad shape [{shape}]; write sizes apart by commas, as in {dtype}[2,3]")
    return Literal(dtype, tuple(map(int, sizes)), values.strip())
