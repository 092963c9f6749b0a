"""Reading what the values of unevaluated arrays are computed from.

MLX shows a graph only as text for Graphviz: each operation after its inputs, and then its edges.
"""

import io
import re
from collections.abc import Iterable
from typing import NamedTuple

import mlx.core as mx

from .handles import node_id

_LINE = re.compile(r'\[label ="(?P<kind>.*?)"|^"(?P<input>.*)" -> |-> "(?P<output>.*)"$', re.M)
_SAME_VALUE = frozenset({"AsType", "Broadcast", "Copy", "Reshape", "Squeeze", "StopGradient"})


class Operation(NamedTuple):
    """The name of a primitive, and the values that it reads."""

    kind: str
    inputs: tuple[int, ...]


class Graph:
    """The values that some arrays are computed from, each known by a number.

    Barriers, casts and copies are left out. Operations of one kind on the same values count as one.
    """

    def __init__(self, arrays: Iterable[mx.array]) -> None:
        text, self._values = io.StringIO(), dict[str, int]()
        self._numbers: dict[Operation, int] = {}
        self.operations: list[Operation] = []
        mx.export_to_dot(text, **{_name(array): array for array in arrays})
        steps: list[tuple[str, list[str], list[str]]] = []
        for line in _LINE.finditer(text.getvalue()):
            if line["kind"] is not None:
                steps.append((line["kind"], [], []))
            elif line["input"]:
                steps[-1][1].append(line["input"])
            else:
                steps[-1][2].append(line["output"])
        for kind, inputs, outputs in steps:
            self._add(kind, list(map(self._named, inputs)), outputs)

    def value_of(self, array: mx.array) -> int:
        """Give the number of one of the graph's arrays."""
        return self._named(_name(array))

    def sources(self, values: Iterable[int]) -> set[int]:
        """Give ``values``, and all that they are computed from."""
        found, queue = set(), list(values)
        for value in queue:
            if value not in found:
                found.add(value)
                queue += self.operations[value].inputs
        return found

    def _add(self, kind: str, inputs: list[int], outputs: list[str]) -> None:
        if kind == "CustomTransforms":  # Its last inputs are what its function gave.
            values = inputs[-len(outputs) :]
        elif kind == "Depends" or kind in _SAME_VALUE:
            values = inputs
        elif kind.startswith("Compiled") and len(outputs) > 1:  # Which reads which is hidden.
            return
        else:
            values = [self._number(Operation(kind, tuple(inputs)))] * len(outputs)
        self._values.update(zip(outputs, values, strict=False))

    def _named(self, name: str) -> int:
        if name not in self._values:
            self._values[name] = self._number(Operation(f"input {name}", ()))
        return self._values[name]

    def _number(self, operation: Operation) -> int:
        if operation not in self._numbers:
            self._numbers[operation] = len(self.operations)
            self.operations.append(operation)
        return self._numbers[operation]


def kinds_in(array: mx.array) -> set[str]:
    """Name the primitives that evaluating ``array`` would run."""
    return {operation.kind for operation in Graph([array]).operations}


def _name(array: mx.array) -> str:
    return f"node{node_id(array)}"
