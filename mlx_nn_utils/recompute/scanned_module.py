"""Like layers as one module, with their weights stacked."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .. import trees
from .._mlx.handles import alias, node_id
from .._mlx.splitting import unstack
from ..modules.blocks import submodule_paths
from ..policies import Policy, nothing_saveable, require_matches, require_policy
from ..precision import stack
from ..rows import require_count
from ..state.scope import Scope
from ..state.snapshot import snapshot_of_call
from .remat import remat
from .stacking import Combiner


class ScannedModule(nn.Module):
    """Runs like layers in order under recomputation, with their weights stacked.

    A layer's parameter ``name`` becomes ``stacked.name``, with a new first axis. The given layers
    are not changed or kept.

    Args:
        layers: Modules that differ only in the values of their arrays.
        policy: Which submodule outputs each layer keeps.
        segment_size: With more than 1, only the input of every segment of that many layers is
            kept, for one more forward pass. The square root of the depth saves the most.

    Example:
        >>> blocks = ScannedModule([nn.Linear(4, 4) for _ in range(3)])
        >>> blocks.parameters()["stacked"]["weight"].shape, blocks(mx.ones((2, 4))).shape
        ((3, 4, 4), (2, 4))
    """

    def __init__(
        self,
        layers: Iterable[nn.Module],
        *,
        policy: Policy = nothing_saveable,
        segment_size: int = 1,
    ) -> None:
        nn.Module.__init__(self)
        layers = _require_layers(layers)
        require_count(segment_size, "[ScannedModule] segment_size")
        require_policy(policy)
        require_matches(policy, submodule_paths(layers[0]))
        self.stacked = Combiner(stack)(layers)
        _require_independent(self.stacked, layers)
        self.num_layers = len(layers)
        self.policy = policy
        self.segment_size = segment_size
        self._training = layers[0].training

    def __call__(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        """Compute ``x = layer(x, *args, **kwargs)`` for each layer."""
        view = _Unstacked(self.stacked, self.num_layers)
        before = snapshot_of_call(view.layers)
        for start in range(0, self.num_layers, self.segment_size):
            segment = partial(_run, view.layers[start : start + self.segment_size], self.policy)
            x = remat(segment, enabled=self.segment_size > 1)(x, args, kwargs)
        if before.moved() or any(not entry.handler.generator for entry, _ in before.changes()):
            view.write_back()
        return x

    def unstack(self) -> list[nn.Module]:
        """Make ordinary layers with the present weights, frozen keys and mode."""
        return _Unstacked(self.stacked, self.num_layers).layers

    def _extra_repr(self) -> str:
        return f"num_layers={self.num_layers}, segment_size={self.segment_size}"


def _run(layers: list[nn.Module], policy: Policy, x: Any, args: Any, kwargs: Any) -> Any:
    for layer in layers:
        x = remat(layer, policy=policy)(x, *args, **kwargs)
    return x


class _Unstacked:
    """The layers of a stacked module, and the way back for what they write."""

    def __init__(self, stacked: nn.Module, count: int) -> None:
        self._rows: dict[int, tuple[mx.array, list[mx.array]]] = {}
        copiers = [Combiner(partial(_row, self._rows, count, i)) for i in range(count)]
        self.layers = [copy([stacked]) for copy in copiers]
        self._sources = {id(copy): values[0] for values, copy in copiers[0].made.values()}

    def write_back(self) -> None:
        unchanged = {tuple(map(node_id, rows)): whole for whole, rows in self._rows.values()}

        def restack(rows: list[mx.array]) -> mx.array:
            whole = unchanged.get(tuple(map(node_id, rows)))
            return stack(rows) if whole is None else whole

        Combiner(restack, into=self._sources)(self.layers)


def _row(cache: dict[int, Any], count: int, index: int, arrays: list[mx.array]) -> mx.array:
    (whole,) = arrays
    if id(whole) not in cache:
        if whole.shape[:1] != (count,):
            raise ValueError(
                f"[ScannedModule] A stacked array has the shape {whole.shape}, but its first axis "
                f"must count the {count} layers. Change the layers from unstack() and stack again."
            )
        cache[id(whole)] = whole, unstack(whole)
    return alias(cache[id(whole)][1][index])


def _require_layers(layers: Iterable[nn.Module]) -> list[nn.Module]:
    found = [] if isinstance(layers, nn.Module) else list(layers)
    if not found:
        raise ValueError("[ScannedModule] The list of layers is empty. Pass a list of modules.")
    for i, layer in enumerate(found):
        if not isinstance(layer, nn.Module) or not callable(layer):
            raise TypeError(
                f"[ScannedModule] Layer {i} is {type(layer).__name__}, not a module with __call__."
            )
    return found


def _require_independent(stacked: nn.Module, layers: list[nn.Module]) -> None:
    """Refuse what stacking would silently change: ties between layers, and closures over one."""
    owners: dict[int, int] = {}
    for i, layer in enumerate(layers):
        for path, array in trees.named_leaves(layer.trainable_parameters()):
            if owners.setdefault(id(array), i) != i:
                raise ValueError(
                    f"[ScannedModule] Layers {owners[id(array)]} and {i} share {path}, which "
                    "stacking would untie. Use checkpoint_inplace on each layer instead."
                )
    for path, module in stacked.named_modules():
        for name, value in vars(module).items():
            if not owners.keys().isdisjoint(map(id, Scope([value]).arrays)):
                raise ValueError(
                    f"[ScannedModule] {trees.join(path, name)} refers to the weights of one given "
                    "layer, and would not see the stacked ones. Make it a method of the layer."
                )
