"""What this library knows about ``mx.array`` beyond MLX's documentation.

An ``mx.array`` is a mutable handle on an immutable node of the lazy graph: ``x += 1`` and
``x[0] = 1`` point the same Python object at a new node. These functions read and move that
pointer. Each has a test that fails if MLX changes.
"""

import ctypes
from typing import Any

import mlx.core as mx


def alias(array: mx.array) -> mx.array:
    """Make a second handle on the same node, which writes to ``array`` will not move."""
    return array.astype(array.dtype)


def overwrite(array: mx.array, value: mx.array) -> None:
    """Point ``array`` at the node of ``value``, which has the same shape and dtype."""
    # MLX frees an operation with several outputs only when a handle dies, not when one moves.
    displaced = alias(array)
    array[()] = value
    del displaced


def _word(array: mx.array, offset: int) -> int:
    return ctypes.c_size_t.from_address(id(array) + offset).value


def _find_node_offset() -> int:
    one, other = mx.array(0), mx.array(0)
    same = alias(one)
    for offset in range(
        object.__basicsize__, mx.array.__basicsize__, ctypes.sizeof(ctypes.c_size_t)
    ):
        if _word(one, offset) == _word(same, offset) != _word(other, offset):
            return offset
    raise ImportError(
        "[mlx_nn_utils] The arrays of this MLX version have an unknown layout. "
        "Upgrade mlx_nn_utils, or install an earlier MLX."
    )


_NODE_OFFSET = _find_node_offset()


def node_id(array: mx.array) -> int:
    """Identify the node that ``array`` points at, for as long as that node lives.

    MLX has this as ``array::id()`` in C++ but not in Python, so it is read from the object. It is
    the only way to notice a write in place without evaluating anything.
    """
    return _word(array, _NODE_OFFSET)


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
    phrases = ("during function transformations", "inside a graph transformation")
    return isinstance(error, ValueError) and any(phrase in str(error) for phrase in phrases)
