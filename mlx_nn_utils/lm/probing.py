"""Trying a model out, and leaving it as it was."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .. import trees
from ..modules.slots import array_slots
from ..offloading.weights import source_of
from ..precision import is_float
from ..state.snapshot import snapshot_of_data

_DROPOUTS = (nn.Dropout, nn.Dropout2d, nn.Dropout3d)


def require_model(model: Any, who: str) -> None:
    """Raise unless ``model`` is a module that can be called."""
    if not isinstance(model, nn.Module) or not callable(model):
        raise TypeError(
            f"{who} Expected a model that maps tokens to logits, but got {type(model).__name__}. "
            "mlx_lm.load gives the model first, and then the tokenizer."
        )


def blocks_of(model: Any) -> list[nn.Module]:
    """List the model's blocks, which mlx-lm calls its layers."""
    layers = getattr(model, "layers", None)
    found = layers if isinstance(layers, (list, tuple)) else []
    return [block for block in found if isinstance(block, nn.Module)]


@contextmanager
def probing(model: nn.Module, unread: Sequence[nn.Module] = ()) -> Iterator[None]:
    """Put ``model`` into training mode without dropout, and afterwards put all back, the key too.

    Weights that are all zero would hide faults until they are trained, so they get other values.
    Those of the ``unread`` modules are not looked at.
    """
    before = snapshot_of_data(model)
    try:
        mx.random.seed(0)
        for module in model.train().modules():
            if isinstance(module, _DROPOUTS):
                module.eval()
        spared = {id(x) for module in unread for x in trees.leaves(module.parameters())}
        for slot in array_slots(model).values():
            if (
                id(weight := slot.get()) not in spared
                and not source_of(weight)
                and _is_blank(weight)
            ):
                slot.set((0.02 * mx.random.normal(weight.shape)).astype(weight.dtype))
        yield
    finally:
        before.restore()


def has_dropout(module: nn.Module) -> bool:
    """Tell whether a call of ``module`` would drop anything."""
    dropouts = (each for each in module.modules() if isinstance(each, _DROPOUTS))
    return any(each.training and getattr(each, "_p_1", 0) != 1 for each in dropouts)


def made_up(leaf: Any) -> Any:
    """Replace what earlier blocks would have computed."""
    return mx.random.normal(leaf.shape) if is_float(leaf) and leaf.ndim > 2 else leaf


def _is_blank(weight: mx.array) -> bool:
    is_matrix = is_float(weight) and weight.ndim > 1 and weight.dtype != mx.float64
    if not (is_matrix and weight.size):
        return False
    mx.eval(weight)  # By itself, in case it is a read. See Note [Finished reads].
    return not weight[(slice(1),) * (weight.ndim - 1)].any() and not weight.any()


def some_tokens(rows: int, length: int) -> mx.array:
    """Make tokens that every vocabulary has."""
    return mx.arange(rows * length).reshape(rows, length) % 7 + 1


def differ(result: mx.array, reference: mx.array, origin: Any = 0) -> bool:
    """Tell whether two arrays differ by more than rounding does, measured from ``origin``."""
    if result.shape != reference.shape:
        return True
    # A GPU may round the factors of float32 matmuls to 10 bits.
    tolerance = 1e-4 if mx.default_device() == mx.cpu else 3e-3
    if reference.dtype.size < 4:
        tolerance = 2e-2
    ours, theirs = result.astype(mx.float32), reference.astype(mx.float32)
    noise = 1e-6 * mx.linalg.norm(theirs)
    return not mx.linalg.norm(ours - theirs) <= tolerance * mx.linalg.norm(theirs - origin) + noise
