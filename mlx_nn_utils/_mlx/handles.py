"""Reading and moving array handles.

Note [Handles and nodes]
An ``mx.array`` is a mutable handle on an immutable node of the lazy graph: ``x += 1`` and
``x[0] = 1`` point the same Python object at a new node. These functions read and move that
pointer. Each has a test that fails if MLX changes.
"""

import ctypes
from functools import cache
from typing import Any

import mlx.core as mx

_WORD_BYTES = ctypes.sizeof(ctypes.c_size_t)
_word_at = ctypes.c_size_t.from_address
_TRACING_PHRASES = ("during function transformations", "inside a graph transformation")


def alias(array: mx.array) -> mx.array:
    """Make a second handle on the same node, which writes to ``array`` will not move."""
    return array.astype(array.dtype)


def aliases(arrays: list[mx.array]) -> list[mx.array]:
    """Make a second handle for each of many arrays."""
    return [array.astype(array.dtype) for array in arrays]


def overwrite(array: mx.array, value: mx.array) -> None:
    """Point ``array`` at the node of ``value``, which has the same shape and dtype."""
    # MLX frees an operation with several outputs only when a handle dies, not when one moves.
    displaced = alias(array)
    array[()] = value
    del displaced


@cache
def _node_offset() -> int:
    """Find the word in an array object that two handles on one node share."""
    one, other = mx.array(0), mx.array(0)
    handles = one, alias(one), other
    for offset in range(object.__basicsize__, mx.array.__basicsize__, _WORD_BYTES):
        first, same, different = (_word_at(id(x) + offset).value for x in handles)
        if first == same != different:
            return offset
    raise unknown_mlx("lays its arrays out in an unknown way")


def unknown_mlx(symptom: str) -> RuntimeError:
    """Explain that something this folder relies on has changed."""
    return RuntimeError(
        f"[mlx_nn_utils] This MLX version {symptom}. Upgrade mlx_nn_utils, or install an "
        "earlier MLX."
    )


def node_id(array: mx.array) -> int:
    """Identify the node that ``array`` points at, for as long as that node lives.

    MLX has this as ``array::id()`` in C++ but not in Python, so it is read from the object. It is
    the only way to notice a write in place without evaluating anything.
    """
    return _word_at(id(array) + _node_offset()).value


def address_of(array: mx.array) -> int:
    """Give the address of the C++ ``array`` in the Python object."""
    return id(array) + _node_offset()


def random_key() -> mx.array:
    """Give the handle of the global random key."""
    state: Any = mx.random.state
    key: mx.array = state[0]
    return key


def set_random_key(value: mx.array) -> None:
    """Set the global random key, and leave earlier handles of it as they are."""
    mx.random.seed(0)
    overwrite(random_key(), value)


def is_tracing_error(error: BaseException) -> bool:
    """Tell whether ``error`` is MLX refusing to evaluate inside a transform."""
    return isinstance(error, ValueError) and any(
        phrase in str(error) for phrase in _TRACING_PHRASES
    )
