"""Running rows through a model with one block in memory at a time.

Note [Walking the blocks]
The model's own code first builds the graphs of all batches, which reads nothing. Then each block in
turn is read, evaluated for every batch, and dropped. So each weight is read once, however many rows
there are, and nothing here knows how a family passes values between its blocks. All is computed in
float32, since the noise of 16 bits could be as large as what the training changed.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.tuner.dora import DoRALinear

from ... import trees
from ..._mlx.limits import memory_limit
from ...modules.hooks import Level, hooked, plain_class, set_hook
from ...modules.slots import array_slots
from ...precision import is_half
from ..errors import refusing
from ..events import Working, emit
from .layers import EMBEDDINGS, Block, Update, layers_of, split_into_blocks
from .storage import Matrix, tiles

Inputs = tuple[mx.array, mx.array | None]
"""What one call gave a layer: a row for each token, and in a mixture the expert of each row."""


def walk(
    model: nn.Module,
    task: str,
    forward: Callable[[mx.array], mx.array],
    batches: Sequence[mx.array],
    watched: Collection[str] = (),
    take: Callable[[str, Inputs], None] = lambda *_: None,
    results: list[mx.array] | None = None,
) -> Iterator[Block]:
    """Give each block once it has run. Afterwards the model holds only what lies outside them.

    Args:
        model: A model whose weights are not yet read.
        task: What the progress is called.
        forward: Calls the model on a batch.
        batches: Arrays of tokens.
        watched: The paths of the layers whose inputs ``take`` is called with.
        take: Is called before the layer's block is given.
        results: Gets what ``forward`` gave for each batch.
    """
    blocks = split_into_blocks(model)
    read(blocks[-1].arrays)
    in_float32(model)
    layers = layers_of(model)
    inputs = [defaultdict[str, list[Inputs]](list) for _ in batches]
    outputs = [defaultdict[int, list[Any]](list) for _ in batches]
    for batch, taken, given in zip(batches, inputs, outputs, strict=True):
        with ExitStack() as hooks:
            for path in watched:
                note = partial(_note_inputs, taken[path])
                hooks.enter_context(hooked([layers[path][0]], Level.KEEP, note))
            for module in [block.module for block in blocks if block.module]:
                note = partial(_note_output, given[id(module)])
                hooks.enter_context(hooked([module], Level.KEEP, note))
            result = forward(batch)
        if results is not None:
            results.append(result)
        del result
    for done in range(total := len(blocks)):
        emit(Working(task, done, total))
        read((block := blocks.pop(0)).arrays)
        for taken, given in zip(inputs, outputs, strict=True):
            mine = {path: taken.pop(path, []) for path in block.layers}
            evaluate(_emptied(given[id(block.module)]), mine)
            for path, calls in mine.items():
                for call in _emptied(calls):
                    take(path, call)
        for slot in array_slots(block.module).values() if block.module else ():
            slot.set(mx.zeros(slot.get().shape, slot.get().dtype))
        yield block
        block.layers, block.others, block.arrays = {}, {}, []
        mx.clear_cache()
    emit(Working(task, total, total))


def read(arrays: Any) -> None:
    """Read arrays from their files by themselves: a GPU gives up if it has to wait for one."""
    cure = "A file is damaged or cut short: get it again."
    with refusing("Cannot read the weights", RuntimeError, cure=cure):
        mx.eval(arrays)


def evaluate(*arrays: Any) -> None:
    """Evaluate with few of the values on the way alive at once. See Note [Late frees]."""
    with memory_limit(mx.get_active_memory()):
        mx.eval([x for x in trees.leaves(arrays) if isinstance(x, mx.array)])


def in_float32(model: nn.Module) -> None:
    """Make ``model`` compute in float32. No large matrix is ever held in float32 as a whole."""
    matrices = set()
    for outer, layer in layers_of(model).values():
        matrices.add(id(layer.weight))
        if isinstance(layer, EMBEDDINGS):
            set_hook(layer, Level.READ, _looked_up)
            vars(layer)["as_linear"] = partial(_product, Matrix.of(layer))
        elif isinstance(outer, DoRALinear):
            set_hook(outer, Level.READ, _dora)
        elif plain_class(layer) in (nn.Linear, nn.QuantizedLinear):
            set_hook(layer, Level.READ, _linear)
    for slot in array_slots(model).values():
        if is_half(array := slot.get()) and id(array) not in matrices:
            slot.set(array.astype(mx.float32))


def _looked_up(call: Any, tokens: mx.array) -> Any:
    return call(tokens).astype(mx.float32)


def _linear(call: Any, x: mx.array) -> mx.array:
    layer = call.__self__
    y = _product(Matrix.of(layer), x)
    return y + layer.bias if "bias" in layer else y


def _dora(call: Any, x: mx.array) -> mx.array:
    """mlx-lm's own layer would hold several copies of the whole matrix."""
    adapter, update = call.__self__, Update.of(call.__self__)

    def adapted(rows: slice, weights: mx.array) -> mx.array:
        weights = weights + (update.scale * update.up[rows]) @ update.down
        gains: mx.array = adapter.m[rows] / mx.linalg.norm(weights, axis=1)
        return gains[:, None] * weights

    y = _product(Matrix.of(adapter.linear), x, adapted)
    return y + adapter.linear.bias if "bias" in adapter.linear else y


def _product(
    matrix: Matrix, x: mx.array, adapted: Callable[[slice, mx.array], mx.array] = lambda _, w: w
) -> mx.array:
    """Multiply by the matrix in tiles, each of which is widened only once the last is used."""
    parts = [x]
    for rows in tiles(*matrix.shape):
        waiting = mx.depends(list(matrix[rows].arrays.values()), [parts[-1]])
        tile = Matrix(dict(zip(matrix.arrays, waiting, strict=True)), matrix.storage)
        parts.append(x @ adapted(rows, tile.values()).T)
    return mx.concatenate(parts[1:], axis=-1)


def _note_inputs(notes: list[Inputs], call: Any, x: mx.array, /, *args: Any, **kwargs: Any) -> Any:
    if args:  # Each row of a mixture goes to the experts that args[0] names.
        rows = mx.broadcast_to(x[..., 0, :], (*args[0].shape, x.shape[-1]))
        notes.append((rows.reshape(-1, x.shape[-1]), args[0].flatten()))
    else:
        notes.append((x.reshape(-1, x.shape[-1]), None))
    return call(x, *args, **kwargs)


def _note_output(notes: list[Any], call: Any, /, *args: Any, **kwargs: Any) -> Any:
    notes.append(call(*args, **kwargs))
    return notes[-1]


def _emptied(notes: list[Any]) -> list[Any]:
    taken, notes[:] = notes[:], []
    return taken
