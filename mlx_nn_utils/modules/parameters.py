"""Giving a module other parameters for the length of a trace."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .. import trees
from .._mlx.handles import alias, node_id
from .slots import slots_for


@contextmanager
def swapped_parameters(model: nn.Module, params: Any) -> Iterator[None]:
    """Put ``params`` into ``model``, and afterwards give it its own arrays back.

    A parameter that the block itself replaces or writes to keeps its new value.
    """
    pairs = zip(slots_for(model, params), trees.leaves(params), strict=True)
    swaps = [(owner, key, owner[key], alias(new)) for (owner, key), new in pairs]
    try:
        model.update(params)
        yield
    finally:
        for owner, key, own, swapped_in in swaps:
            with suppress(LookupError):
                if isinstance(owner[key], mx.array) and node_id(owner[key]) == node_id(swapped_in):
                    owner[key] = own
