"""What a module holds in the place of a weight that is on disk, and how a call gets the weight.

Note [Resting weights]
A module holds each such weight as a lazy read, so whoever asks gets the true value. But an array
keeps its memory once it is evaluated, so the library never evaluates that one. A call gets a read
of its own, which lives only in the graph. Made inside a region, it is made again for the replay.
A resting weight that somebody else has evaluated is made lazy again before the next call.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from .. import trees
from .._mlx.bits import checksum
from .._mlx.handles import alias, node_id, overwrite
from .._mlx.order import sources_after
from .._mlx.reads import finished
from .._mlx.tracing import awaits_a_read, is_evaluated, is_traced
from ..modules.adapters import wrapped_key
from ..modules.slots import Slot, slots_for
from ..precision import eval_arrays, never_evaluated
from ..state.boundary import opaque
from .files import WeightFiles

is_compiling: ContextVar[bool] = ContextVar("is_compiling", default=False)
"""Whether the library is tracing a call that it can also run eagerly."""

is_reading: ContextVar[bool] = ContextVar("is_reading", default=False)
"""Whether some resting weights have made way for reads."""


class NeedsEager(BaseException):
    """Ends such a trace: a compiled graph would keep each read as a constant."""


class WeightOnDisk(NamedTuple):
    """Where a weight comes from."""

    held: Callable[[], WeightFiles | None]
    """Gives its files for as long as the model's hooks keep them alive."""
    name: str
    dtype: mx.Dtype
    checksum: str
    """That of the weight in ``dtype``, or else empty."""

    @property
    def files(self) -> WeightFiles:
        """Its files."""
        files = self.held()
        assert files is not None
        return files

    def read(self) -> mx.array:
        """Give a new lazy read. Before any use, evaluate it or pass it through ``finished``."""
        return self.files.read(self.name, self.dtype)

    def resting(self, read: mx.array | None = None) -> mx.array:
        """Give a new lazy read, or else ``read``, for a module to hold."""
        array = opaque(self.read() if read is None else read)
        never_evaluated[id(array)] = self, node_id(array)
        weakref.finalize(array, never_evaluated.pop, id(array))
        return array


def source_of(array: mx.array) -> WeightOnDisk | None:
    """Give the source of a resting weight, unless it has been written to."""
    source, node = never_evaluated.get(id(array), (None, 0))
    return source if source and node == node_id(array) and source.held() else None


def readable(array: mx.array) -> mx.array:
    """Give an array of the same value, which may be evaluated."""
    return finished([source.read()])[0] if (source := source_of(array)) else array


def as_float32(array: mx.array) -> mx.array:
    """Convert a weight. One that is on disk stays there, and is converted at each read."""
    source = source_of(array)
    wide = source and source._replace(dtype=mx.float32, checksum="")
    return wide.resting() if wide else array.astype(mx.float32)


def checksum_of(array: mx.array) -> str:
    """Give the checksum of any weight, and leave one that is on disk there."""
    source = source_of(array)
    return (source and source.checksum) or checksum(readable(array))


def on_disk(module: nn.Module) -> list[tuple[Slot, WeightOnDisk]]:
    """List the frozen weights of ``module`` and its submodules that are on disk."""
    parts = module.modules() if never_evaluated else []
    return [each for part in parts for each in own_on_disk(part)]


def own_on_disk(module: nn.Module) -> list[tuple[Slot, WeightOnDisk]]:
    """List those that ``module`` holds itself."""
    slots = own_slots(module)
    found = [(slot, source) for slot in slots if (source := source_of(slot.get()))]
    trainable = {id(slot.get()) for slot in own_slots(module, True)} if found else ()
    return [(slot, source) for slot, source in found if id(slot.get()) not in trainable]


def own_slots(module: nn.Module, trainable: bool = False) -> list[Slot]:
    """List the places of the parameters that lie in no submodule."""
    wanted: Any = module.trainable_parameter_filter if trainable else module.valid_parameter_filter
    own = module.filter_and_map(lambda *it: not isinstance(it[2], nn.Module) and wanted(*it))
    return slots_for(module, own)


def bytes_on_disk(module: nn.Module) -> int:
    """Count what a read of all of a module's weights takes from the files."""
    sizes = {source: slot.get().size for slot, source in on_disk(module)}
    return sum(size * source.files.layouts[source.name][1].size for source, size in sizes.items())


def read_each(sources: list[WeightOnDisk]) -> list[mx.array]:
    """Give new lazy reads."""
    return [source.read() for source in sources]


@contextmanager
def reading(
    weights: list[tuple[Slot, WeightOnDisk]],
    read: Callable[[list[WeightOnDisk]], list[mx.array]] = read_each,
    inputs: Any = (),
    as_resting: bool = False,
) -> Iterator[None]:
    """Give these slots new reads until the block ends. They come after the first of ``inputs``.

    With ``as_resting``, a layer that is called meanwhile still makes a read of its own.
    """
    if weights and is_compiling.get():
        raise NeedsEager
    for files in {source.files for _, source in weights}:
        files.require_unchanged()
    sources = list(dict.fromkeys(source for _, source in weights))
    arrays = read(sources) if sources else []
    if given := [x for x in trees.leaves(inputs) if isinstance(x, mx.array)]:
        arrays = sources_after(finished(arrays), given[0])
    else:  # Apart, so that one that is not used is never read.
        arrays = [finished([x], is_late=True)[0] for x in arrays]
    if as_resting:
        arrays = [source.resting(x) for source, x in zip(sources, arrays, strict=True)]
    reads = dict(zip(sources, arrays, strict=True))
    swaps = [(slot, slot.get(), reads[source], node_id(reads[source])) for slot, source in weights]
    token = is_reading.set(bool(weights) or is_reading.get())
    try:
        for slot, _, lent, _ in swaps:
            slot.set(lent)
        yield
    finally:
        is_reading.reset(token)
        for slot, resting, lent, node in swaps:
            if slot.get() is lent and node_id(lent) == node:  # Or else the call has written to it.
                slot.set(resting)


def settle(model: nn.Module) -> None:
    """Free the resting weights that were evaluated, and let go of the changed and the unfrozen.

    All else is evaluated a module at a time, since it may be made of those, as DoRA's norms are.
    """
    released: dict[int, tuple[mx.array, mx.array]] = {}  # So that ties stay.
    for module in model.modules():
        frozen = {id(slot.get()) for slot, _ in own_on_disk(module)}
        for slot in own_slots(module):
            array, source = slot.get(), source_of(slot.get())
            if source and id(array) in frozen:
                if is_evaluated(array):  # In place, since a compiled step's cache holds the handle.
                    overwrite(array, source.read())
                    never_evaluated[id(array)] = source, node_id(array)
            elif id(array) in never_evaluated:
                if source:
                    source.files.require_unchanged()
                slot.set(released.setdefault(id(array), (array, alias(array)))[1])
        trainable = [slot.get() for slot in own_slots(module, True)]
        if wrapped_key(module) and any(map(awaits_a_read, trainable)):
            mx.eval([slot.get() for slot, _ in on_disk(module)])  # See Note [Finished reads].
        eval_arrays(trainable, [x for slot in own_slots(module) if not is_traced(x := slot.get())])
