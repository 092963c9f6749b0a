"""Taking a model's adapters out for a while."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mlx.nn as nn
from mlx.utils import tree_unflatten

from ..modules.adapters import adapters_of, wrapped_key
from .probing import require_model

_WHO = "[without_adapters]"
_BARE = "_mlx_nn_utils_is_bare"


@contextmanager
def without_adapters(model: nn.Module) -> Iterator[None]:
    """Make ``model`` its base model within a ``with`` block, as a reference that costs no memory.

    Each of mlx-lm's LoRA and DoRA layers gives way to the layer that it wraps, and is put back at
    the end, also after an exception. Weights that were trained in place stay as they are.

    Raises:
        ValueError: If the model has no adapters, so that it would be its own reference.
    """
    require_model(model, _WHO)
    if _BARE in vars(model):
        yield
        return
    adapters = [(path, m) for path, m in adapters_of(model) if path]
    if not adapters:
        raise ValueError(
            f"{_WHO} This {type(model).__name__} has no LoRA or DoRA layers. If its own weights "
            "are trained, compute the reference before training, or load a second model."
        )
    bases = [(path, _base_of(path, adapter)) for path, adapter in adapters]
    try:
        vars(model)[_BARE] = True
        model.update_modules(tree_unflatten(bases))
        yield
    finally:
        model.update_modules(tree_unflatten(adapters))
        vars(model).pop(_BARE, None)


def _base_of(path: str, adapter: nn.Module) -> Any:
    if key := wrapped_key(adapter):
        return adapter[key]
    raise ValueError(
        f"{_WHO} The adapter {path} must hold the layer that it wraps as .linear or .embedding, "
        "as those of mlx_lm.tuner do."
    )
