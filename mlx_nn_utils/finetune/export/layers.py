"""A model as export sees it: blocks of layers, each with a matrix and perhaps an adapter."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.tuner import dora, lora

from ... import trees
from ...lm.probing import blocks_of
from ...modules.adapters import adapters_of, wrapped_key
from ..errors import Error
from .storage import Arrays, Matrix, tiles

_ADAPTERS = (
    *(lora.LoRALinear, lora.LoRASwitchLinear, lora.LoRAEmbedding),
    *(dora.DoRALinear, dora.DoRAEmbedding),
)
EMBEDDINGS = (nn.Embedding, nn.QuantizedEmbedding)


@dataclass(frozen=True)
class Update:
    """An adapter's change to a matrix: ``scale * up @ down``, and for DoRA each row's new norm."""

    up: mx.array
    down: mx.array
    scale: float
    norms: mx.array | None = None

    @classmethod
    def of(cls, adapter: Any) -> "Update":
        """Read one of mlx-lm's layers, each of which lays its factors out in its own way."""
        a, b = adapter.lora_a, adapter.lora_b
        if wrapped_key(adapter) == "embedding":
            return cls(a, b, adapter.scale, adapter.get("m"))
        up, down = (b, a) if a.ndim == 3 else (b.T, a.T)
        return cls(up, down, adapter.scale, adapter.get("m"))


@dataclass(frozen=True)
class Weights:
    """A stored matrix with its update, whose sum is made a tile at a time."""

    matrix: Matrix
    update: Update | None

    def expert(self, index: int) -> "Weights":
        """Give one matrix of a stack."""
        whole = self.update
        update = whole and Update(whole.up[index], whole.down[index], whole.scale)
        return Weights(self.matrix[index], update)

    def values(self, rows: slice, columns: slice) -> mx.array:
        """Give a tile of the trained weights, in float32."""
        values = self._summed(rows, columns)
        return values if self._gains is None else values * self._gains[rows, None]

    def _summed(self, rows: slice, columns: slice) -> mx.array:
        values = self.matrix[rows].columns(columns).values()
        if not (update := self.update):
            return values
        up, down = update.up[rows].astype(mx.float32), update.down[:, columns].astype(mx.float32)
        return values + (update.scale * up) @ down

    @cached_property
    def _gains(self) -> mx.array | None:
        if not self.update or self.update.norms is None:
            return None
        norms, width = [], self.matrix.shape[1]
        for rows in tiles(*self.matrix.shape):
            norms.append(mx.linalg.norm(self._summed(rows, slice(0, width)), axis=1))
            mx.eval(norms[-1])
        return self.update.norms / mx.concatenate(norms)


@dataclass
class Block:
    """One of a model's blocks, or all that lies outside them. Its arrays are those in the files.

    Attributes:
        module: The block itself; None for what lies outside.
        layers: The matrices that can be quantized, by the path that they have without adapters.
        others: The other arrays, such as norms and biases, by such names.
        arrays: All that must be read before any of these is used.
    """

    module: nn.Module | None
    layers: dict[str, Weights] = field(default_factory=dict)
    others: Arrays = field(default_factory=dict)
    arrays: list[mx.array] = field(default_factory=list)


def layers_of(model: nn.Module) -> dict[str, tuple[nn.Module, nn.Module]]:
    """Give each layer that can be quantized by its path, after its adapter or else itself."""
    found, wrapped = {}, set()
    for path, adapter in adapters_of(model):
        if not isinstance(adapter, _ADAPTERS):
            raise _unknown(path, f"has an adapter of the class {type(adapter).__name__}")
        found[path] = adapter, adapter[wrapped_key(adapter)]
        wrapped.add(id(found[path][1]))
    for path, module in model.named_modules():
        is_quantized = "scales" in module and hasattr(module, "mode")
        if id(module) not in wrapped and (is_quantized or hasattr(module, "to_quantized")):
            found[path] = module, module
    for path, (_, layer) in found.items():
        if "global_scale" in layer:
            raise _unknown(path, "is quantized with a global scale")
    return dict(sorted(found.items()))


def split_into_blocks(model: nn.Module) -> list[Block]:
    """Give the blocks in their order, and last what lies outside them. Nothing is read."""
    paths = {id(module): path for path, module in model.named_modules()}
    blocks = {f"{paths[id(module)]}.": Block(module) for module in blocks_of(model)}
    blocks[""] = Block(None)

    def block_at(name: str) -> Block:
        return next(block for start, block in blocks.items() if f"{name}.".startswith(start))

    taken = set()
    for path, (outer, layer) in layers_of(model).items():
        block, matrix = block_at(path), Matrix.of(layer)
        block.layers[path] = Weights(matrix, None if outer is layer else Update.of(outer))
        own = trees.named_leaves(layer.parameters())
        block.others |= {f"{path}.{key}": x for key, x in own if key not in matrix.arrays}
        taken |= {f"{path}.{key}" for key, _ in trees.named_leaves(outer.parameters())}
    for name, array in trees.named_leaves(model.parameters()):
        block_at(name).arrays.append(array)
        if name not in taken:
            block_at(name).others[name] = array
    return list(blocks.values())


def _unknown(path: str, fault: str) -> Error:
    return Error(
        f"Cannot export this model: {path} {fault}. Ship the adapter folder beside the base model; "
        "mlx_lm.load(model, adapter_path=...) reads the two."
    )
