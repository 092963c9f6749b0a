"""Guessing, in a forward pass, whether a gradient will follow.

Note [Foresight]
MLX has no way to ask. It flags every array that depends on any argument of a transform, but does so
for ``mx.compile`` and ``mx.vmap`` too. Their arguments cannot be evaluated, and there a gradient
shows as the ``Copy`` that ``mx.grad`` makes of its own. Nothing but the guess may rely on the flag:
a wrong one, as in a build that hides the flag, costs time and changes no result.
"""

import ctypes
import io
import re
import traceback
from functools import cache
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .handles import address_of, is_tracing_error, random_key

_IS_TRACER = "_ZNK3mlx4core5array9is_tracerEv"
"""``mlx::core::array::is_tracer() const``"""

_TINY_GRAPH, _SMALL_GRAPH = 30, 200


@cache
def _tracer_test() -> Any:
    signature = ctypes.PYFUNCTYPE(ctypes.c_bool, ctypes.c_void_p)
    try:
        return signature((_IS_TRACER, ctypes.CDLL(mx.__file__)))
    except (AttributeError, OSError):
        return lambda _: False


def can_guess() -> bool:
    """Tell whether this build of MLX shows the flag."""
    seen = []
    mx.grad(lambda x: seen.append(is_traced(x)) or x)(mx.array(0.0))  # type: ignore[func-returns-value]
    return seen == [True]


def is_traced(array: mx.array) -> bool:
    """Tell whether ``array`` depends on an argument of a transform that is running."""
    return bool(_tracer_test()(address_of(array)))


def gradient_may_follow(array: mx.array, simple: list[mx.array]) -> bool:
    """Guess whether a loss of ``array`` will be differentiated.

    ``simple`` holds other inputs of the loss, such as weights and targets, which may be evaluated.
    """
    if not is_traced(array):
        return False
    return not any(map(is_abstract, [random_key(), *simple])) or '"Copy"' in _graph_of(array)


def is_evaluated(array: mx.array) -> bool:
    """Tell whether an array outside any transform has its value, and so no graph."""
    return "label" not in _graph_of(array)


def awaits_a_read(array: mx.array) -> bool:
    """Tell whether evaluating ``array`` would read from a file."""
    return '"Load"' in _graph_of(array)


def has_small_graph(array: mx.array, operations: int = _SMALL_GRAPH) -> bool:
    """Tell whether at most so many operations compute ``array``."""
    return _graph_of(array).count("label") <= operations


def is_abstract(array: mx.array) -> bool:
    """Guess whether ``array`` is being compiled or mapped over, if that is cheap to find out."""
    if not is_traced(array) or not has_small_graph(array, _TINY_GRAPH):
        return False
    try:
        mx.eval(array)
    except ValueError as error:
        return is_tracing_error(error)
    return False


def _graph_of(array: mx.array) -> str:
    graph = io.StringIO()
    mx.export_to_dot(graph, array)
    return graph.getvalue()


def is_copy_of(array: mx.array, original: mx.array) -> bool:
    """Tell whether ``array`` is what one transform has made of its argument ``original``."""
    graph = io.StringIO()
    mx.export_to_dot(graph, copy=array, original=original)
    pattern = r'"Copy".*\n"original" -> (\d+)\n.*\n\1 -> "copy"'
    return re.search(pattern, graph.getvalue()) is not None


def is_passed_through() -> bool:
    """Tell whether a running ``value_and_grad`` of a model was also given a module for its loss.

    That one differentiates nothing but the trainable weights.
    """
    return any(
        isinstance(given, nn.Module)
        for frame, _ in traceback.walk_stack(None)
        if frame.f_globals.get("__name__") in ("mlx.nn.utils", "mlx_nn_utils.mirror")
        for given in (*frame.f_locals.get("args", ()), *frame.f_locals.get("kwargs", {}).values())
    )
