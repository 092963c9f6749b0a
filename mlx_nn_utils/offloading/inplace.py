"""Leaving a model's frozen weights in their files, once they are verified to be the same."""

import numbers
import weakref
from itertools import groupby
from os import PathLike
from typing import NamedTuple, TypeVar

import mlx.core as mx
import mlx.nn as nn

from .. import trees
from .._mlx.bits import checksum
from ..modules.adapters import adapters_of, wrapped_key
from ..modules.blocks import blocks_by_path
from ..modules.hooks import Level, set_hook
from ..modules.slots import Slot, slots_for
from ..precision import eval_arrays, is_float
from .files import WHO, WeightFiles
from .holding import Held
from .hooks import ModelHook, ReadHook
from .weights import WeightOnDisk, checksum_of, on_disk, own_on_disk, own_slots

_Model = TypeVar("_Model", bound=nn.Module)

_MOST_FOREIGN = 0.1
"""The part of the frozen weights that may stay in memory because the files have others."""


def offload_inplace(model: _Model, folder: str | PathLike[str], *, keep: int = 0) -> _Model:
    """Leave the frozen weights in their files, and read each block's when it is called.

    Each block is then recomputed in the backward pass, which reads its weights again. Results and
    gradients stay the same. Every weight is first compared with the files, one at a time, so load
    the model lazily. A weight that is changed or unfrozen later is no longer read from disk.

    Args:
        model: A module with frozen weights. Adapters may be added before or after.
        folder: The folder of safetensors files that it was loaded from, or one such file.
        keep: The bytes of weights that may stay in memory.

    Returns:
        ``model``.

    Raises:
        ValueError: If the files do not hold the model's weights. It then works as before.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"{WHO} Expected a module, but got {type(model).__name__}.")
    if not isinstance(keep, numbers.Real) or isinstance(keep, bool) or not keep >= 0:
        raise ValueError(f"{WHO} keep must be a number of bytes, such as 2**30, but is {keep!r}.")
    files = WeightFiles(folder, model)
    _verify(model, files)
    hook = ReadHook(held := Held(files))
    layers = [m for m in model.modules() if len(m.modules()) == 1 and callable(m)]
    for module in [*blocks_by_path(model, type(None)).values(), *layers]:
        if on_disk(module):
            set_hook(module, Level.READ, hook)
    set_hook(model, Level.READ, ModelHook(held))
    keep_in_memory(model, keep)
    held.note(model)
    return model


def keep_in_memory(model: nn.Module, limit: float) -> None:
    """Read whole blocks and layers for good. The last blocks come first: they are read twice."""
    blocks = list(blocks_by_path(model, type(None)).values())
    inside = {id(module) for block in blocks for module in block.modules()}
    units = [on_disk(block) for block in blocks]  # MLX lists the last one first.
    units += [own_on_disk(module) for module in model.modules() if id(module) not in inside]
    places: dict[WeightOnDisk, list[Slot]] = {}
    for slot, source in on_disk(model):
        places.setdefault(source, []).append(slot)
    for unit in units:
        sizes = {source: slot.get().nbytes for slot, source in unit if source in places}
        if (size := sum(sizes.values())) <= limit:
            limit -= size
            for source in sizes:
                eval_arrays(weight := source.read())
                source.files.require_unchanged()
                for slot in places.pop(source):
                    slot.set(weight)


def _verify(model: nn.Module, files: WeightFiles) -> None:
    """Put a resting weight in the place of each frozen one that equals the files'."""
    weights = _frozen_weights(model)
    if not weights:
        raise ValueError(f"{WHO} The model has no frozen weight. Call model.freeze() first.")
    room = _MOST_FOREIGN * sum(places[0].slot.get().nbytes for places in weights)
    try:
        for _, layer in groupby(weights, lambda places: id(places[0].adapter)):
            adapters: list[nn.Module] = []
            for places in layer:
                adapters += [place.adapter for place in places if place.adapter]
                fault = _leave_on_disk(places, files)
                if fault and (room := room - places[0].slot.get().nbytes) < 0:
                    raise ValueError(
                        f"{WHO} The files do not hold the weights of this {type(model).__module__}."
                        f"{type(model).__name__}: {places[0].name} {fault}. Name the folder that "
                        "it was loaded from. If it was quantized or converted since, save and load "
                        "it."
                    )
            # DoRA's norms are made of the layer's weights, and would keep them in memory.
            eval_arrays([slot.get() for adapter in adapters for slot in own_slots(adapter)])
        files.drop_unverified()
    except BaseException:
        for slot, source in on_disk(model):
            if source.files is files:
                slot.set(source.read())
        raise


class _Place(NamedTuple):
    """A slot, the name of its weight in the files, and the adapter around its module."""

    slot: Slot
    name: str
    adapter: nn.Module | None


def _frozen_weights(model: nn.Module) -> list[list[_Place]]:
    """List the places of each array that is frozen in all of them."""
    trainable = set(map(id, trees.leaves(model.trainable_parameters())))
    wrapped = {
        trees.join(path, key): (path, module)
        for path, module in adapters_of(model)
        if (key := wrapped_key(module))
    }
    weights, parameters = dict[int, list[_Place]](), model.parameters()
    for (path, array), slot in zip(
        trees.named_leaves(parameters), slots_for(model, parameters), strict=True
    ):
        if id(array) not in trainable:
            owner, _, key = path.rpartition(".")
            base, adapter = wrapped.get(owner, (owner, None))
            weights.setdefault(id(array), []).append(_Place(slot, trees.join(base, key), adapter))
    return list(weights.values())


def _leave_on_disk(places: list[_Place], files: WeightFiles) -> str | None:
    """Put a resting weight in all places of one array, or else say what is wrong with it."""
    name = next((place.name for place in places if place.name in files.layouts), None)
    if not name:
        return "is not there"
    if not (source := _source(places[0].slot.get(), name, files)):
        return "differs from the one there"
    files.verified[name] = source.dtype, source.checksum
    resting = source.resting()
    for place in places:
        place.slot.set(resting)
    return None


def _source(array: mx.array, name: str, files: WeightFiles) -> WeightOnDisk | None:
    shape, dtype = files.layouts[name]
    is_cast = is_float(array) and mx.issubdtype(dtype, mx.floating)
    if shape != array.shape or not (dtype == array.dtype or is_cast):
        return None
    source = WeightOnDisk(weakref.ref(files), name, array.dtype, "")
    # Ours first: what the loader made of its own read on a GPU then finds the bytes in the cache.
    stored = checksum(source.read())
    return source._replace(checksum=stored) if stored == checksum_of(array) else None
