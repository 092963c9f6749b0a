"""Finds where two lists of outcomes differ."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ruby_parity.reading import arrays
from ruby_parity.reading.documents import Json, brief
from ruby_parity.running.outcomes import Outcome, without_messages

# (relative, absolute), as in numpy.isclose. Every other dtype must be equal.
TOLERANCES = {
    "float64": (1e-12, 1e-14),
    "float32": (1e-5, 2e-6),
    "complex64": (1e-5, 2e-6),
    "float16": (2e-3, 1e-4),
    "bfloat16": (1.6e-2, 1e-3),
}


@dataclass(frozen=True)
class Difference:
    """One place where the outcomes differ, with both values as text."""

    path: str
    expected: str
    actual: str
    tolerated: bool = False


def differences(
    expected: Sequence[Outcome], actual: Sequence[Outcome], *, exact: bool = False
) -> list[Difference]:
    """Lists the differences, rank by rank.

    Args:
        expected: One outcome a rank. Tolerances are relative to these values.
        actual: The outcomes to check.
        exact: Tolerate only the bits inside a NaN, which depend on the processor.
    """
    if len(expected) != len(actual):
        return [Difference("ranks", str(len(expected)), str(len(actual)))]
    found: list[Difference] = []
    pairs = zip(without_messages(expected), without_messages(actual), strict=True)
    for rank, (left, right) in enumerate(pairs):
        prefix = f"rank {rank}: " if len(expected) > 1 else ""
        if left.get("error") != right.get("error"):
            found.append(
                Difference(f"{prefix}error", _describe_error(left), _describe_error(right))
            )
            continue
        for key in {**left, **right}:
            found.extend(_walk(left.get(key), right.get(key), prefix + key, exact))
    return found


def _describe_error(outcome: Outcome) -> str:
    return str(outcome.get("error") or f"none, result {brief(outcome.get('result'))}")


def _walk(left: Json, right: Json, path: str, exact: bool) -> Iterator[Difference]:
    if isinstance(left, dict) and isinstance(right, dict):
        if list(left) != list(right):
            yield Difference(f"{path} (keys)", brief(list(left)), brief(list(right)))
        for key in filter(right.__contains__, left):
            yield from _walk(left[key], right[key], f"{path}[{brief(key)}]", exact)
    elif isinstance(left, list) and isinstance(right, list) and len(left) == len(right):
        for index, (a, b) in enumerate(zip(left, right, strict=True)):
            yield from _walk(a, b, f"{path}[{index}]", exact)
    elif type(left) is not type(right) or left != right:
        first, second = arrays.parse(left), arrays.parse(right)
        if first and second and first.header == second.header:
            yield from _elements(first, second, path, exact)
        else:
            yield Difference(path, brief(left), brief(right))


def _elements(
    left: arrays.Literal, right: arrays.Literal, path: str, exact: bool
) -> Iterator[Difference]:
    """Yields the first value beyond the tolerance, or else the first that differs at all."""
    a, b = np.broadcast_arrays(left.numbers(), right.numbers())
    bits = f"u{a.itemsize}"
    differs = a.view(bits) != b.view(bits)
    if not differs.any():
        return
    beyond = differs
    if left.is_inexact and exact:
        beyond = differs & ~(np.isnan(a) & np.isnan(b))
    elif left.is_inexact:
        with np.errstate(all="ignore"):
            close = np.isclose(b.astype("f8"), a.astype("f8"), *TOLERANCES[left.dtype], True)
        beyond = differs & ~close
    shown = beyond if beyond.any() else differs
    index = int(shown.argmax())
    place = f"{path}, value {index} of {left.header} ({shown.sum()} of {shown.size} differ)"
    yield Difference(place, str(a[index]), str(b[index]), tolerated=not beyond.any())
