"""What each word of `ruby_parity.reading.vocabulary` means in Python. words.rb is its twin."""

from collections.abc import Callable
from functools import reduce
from queue import SimpleQueue
from types import ModuleType, SimpleNamespace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers
from mlx.nn.layers.base import Module
from mlx.nn.layers.transformer import MultiHeadAttention

# Queues, because `checkpoint` undoes what a recomputation adds to a list or a dict.
CALLS: SimpleQueue[str] = SimpleQueue()
AVERAGES: SimpleQueue[dict[str, Any]] = SimpleQueue()
_REDUCTIONS: SimpleQueue[str] = SimpleQueue()
_SUBGROUPS: SimpleQueue[mx.distributed.Group] = SimpleQueue()


class CaseError(Exception):
    """What the word `raise` raises."""


class CaseModule(Module):
    """A module whose members and forward function a case supplies."""

    def __init__(self, members: dict[str, Any], forward: Any = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self._forward = forward
        for name, member in members.items():
            setattr(self, name, member)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._forward(self, *args, **kwargs)


def look_up(kind: str, name: str) -> Any:
    """Returns the value of a word."""
    if kind == "helper":
        return _HELPERS[name]
    if kind == "method":
        return lambda target, *args, **kwargs: getattr(target, name)(*args, **kwargs)
    home = {"dtype": mx, "core": mx, "layer": nn, "optimizer": mlx.optimizers}[kind]
    return getattr(home, "bool_" if name == "bool" else name)


def use(library: ModuleType) -> None:
    """Binds the words under test to a library's exports, and starts to log reductions."""
    average = _traced(library.average_gradients)
    _HELPERS.update(
        value_and_grad=library.value_and_grad,
        checkpoint=library.checkpoint,
        checkpoint_block=lambda module, block: library.checkpoint_block(module)(block),
        contains_array_leaf=library.contains_array_leaf,
        average_gradients=average,
        # To MLX::NN, nil means the default. Python says so by leaving the argument out.
        nn_average_gradients=lambda *args, **kwargs: average(
            *args, **{key: value for key, value in kwargs.items() if value is not None}
        ),
    )
    all_sum = mx.distributed.all_sum

    def logged_all_sum(x: Any, **kwargs: Any) -> mx.array:
        total = all_sum(x, **kwargs)
        _REDUCTIONS.put(f"{total.size} {dtype_name(total)}")
        return total

    mx.distributed.all_sum = logged_all_sum


def drain(queue: SimpleQueue[Any]) -> list[Any]:
    """Empties a queue into a list."""
    return [queue.get() for _ in range(queue.qsize())]


def dtype_name(array: mx.array) -> str:
    """Names an array's dtype as case files do."""
    return str(array.dtype).removeprefix("mlx.core.")


def evaluate(tree: Any) -> Any:
    """Computes a tree's arrays and returns the tree."""
    mx.eval(tree)
    return tree


def _traced(average_gradients: Callable[..., Any]) -> Callable[..., Any]:
    def average(gradients: Any, *args: Any, **kwargs: Any) -> Any:
        result = average_gradients(gradients, *args, **kwargs)
        built, same = drain(_REDUCTIONS), result is gradients
        # MLX is lazy: reductions built before a fallback are dropped and never run.
        AVERAGES.put({"returned_input": same, "reductions": [] if same else built})
        return result

    return average


def _member(value: Any, key: str | int) -> Any:
    return getattr(value, str(key)) if isinstance(value, SimpleNamespace) else value[key]


def _subgroup(color: int) -> mx.distributed.Group:
    group = mx.distributed.init().split(color)
    _SUBGROUPS.put(group)  # MPI crashes if a subgroup is freed while its reduction runs.
    return group


def _raise() -> None:
    raise CaseError("raised by the case")


_HELPERS: dict[str, Any] = {
    "Module": CaseModule,
    "list": lambda *items: list(items),
    "get": lambda value, *keys: reduce(_member, keys, value),
    "do": lambda *values: values[-1],
    "repeat": lambda count, fn: [fn(index) for index in range(count)],
    "evaluate": evaluate,
    "object": lambda members: SimpleNamespace(**members),
    "raise": _raise,
    "uniform": lambda *shape: mx.random.uniform(shape=shape),
    "cross_entropy": nn.losses.cross_entropy,
    "causal_mask": MultiHeadAttention.create_additive_causal_mask,
    "world": mx.distributed.init,
    "subgroup": _subgroup,
    "group_of_size": lambda size: SimpleNamespace(size=lambda: size),
    "stream": lambda: mx.new_stream(mx.Device(mx.cpu)),
}
