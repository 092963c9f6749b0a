"""Running the last block's MLP only where there is a target.

Nothing after it mixes positions, so its other results would be thrown away. The mask goes into the
block's call as an argument. So it is replayed, sliced and packed like any other.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .. import trees
from .._mlx.handles import node_id, random_key
from ..engine.region import innermost
from ..modules.hooks import Level, hooked, plain_class
from ..planning.measuring import is_measuring
from ..precision import is_float
from ..state.snapshot import snapshot_of_data
from .head import Cut
from .probing import blocks_of, differ, has_dropout, made_up, probing, some_tokens
from .targets import positions_of

_TARGETS = "_targets"
_MOST_TARGETS = 0.75
"""With a greater share of targets, gathering them gains nothing."""

_PROBE = (False, True, False, False, True), (False, False, True, True, False)


@dataclass(frozen=True)
class LastMlp:
    """The child ``name`` of a model's last block. ``kinds`` are the classes of the two."""

    name: str
    kinds: tuple[type, type]

    @contextmanager
    def only_for(self, model: Any, mask: mx.array, max_targets: int) -> Iterator[None]:
        """Leave the hidden state wrong where ``mask`` is false, for the length of one pass."""
        with ExitStack() as undo:
            if max_targets <= _MOST_TARGETS * mask.size:
                for block in filter(self._holds_for, blocks_of(model)[-1:]):
                    outer = partial(_with_targets, innermost.get(), (mask, max_targets))
                    undo.enter_context(hooked([block], Level.TARGETS, outer))
                    undo.enter_context(hooked([block], Level.SELECT, _Selecting(block[self.name])))
            yield

    def _holds_for(self, block: nn.Module) -> bool:
        """Dropout would draw other masks, and a plan must hold for any number of targets."""
        is_verified = (plain_class(block), plain_class(block.get(self.name, block))) == self.kinds
        return is_verified and not has_dropout(block[self.name]) and not is_measuring.get()


@dataclass(frozen=True, eq=False)
class _Selecting:
    """The block's innermost hook. It hands the targets of one call, or one slice, to its MLP."""

    mlp: nn.Module

    def __call__(self, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _TARGETS not in kwargs:
            return call(*args, **kwargs)
        with hooked([self.mlp], Level.SELECT, partial(_selected, *kwargs.pop(_TARGETS))):
            return call(*args, **kwargs)


def _with_targets(region: int | None, targets: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
    if innermost.get() == region:  # Or else its replay would come after the hooks are gone.
        kwargs[_TARGETS] = targets
    return call(*args, **kwargs)


def _selected(mask: mx.array, max_targets: int, call: Any, x: mx.array, fill: float = 0) -> Any:
    positions = positions_of(mask, max(max_targets, 2))
    if positions is None or x.shape[:-1] != mask.shape:
        return call(x)
    found = call(x.flatten(0, 1)[positions][None])[0]
    result = mx.full((mask.size, found.shape[-1]), fill, found.dtype)
    result[positions] = found
    return result.reshape(*mask.shape, -1)


def find_last_mlp(model: nn.Module, cut: Cut) -> LastMlp | None:
    """Give the last block's MLP, if a probe shows that it can be left out at other positions."""
    if not (blocks := blocks_of(model)):
        return None
    try:
        with probing(model, unread=blocks[:-1]):
            trunk = partial(cut.trunk, model, some_tokens(*mx.array(_PROBE).shape))
            name = _largest_of_one_input(trunk, blocks[-1])
            if _is_rowwise(trunk, blocks[-1], name):
                return LastMlp(name, (plain_class(blocks[-1]), plain_class(blocks[-1][name])))
    except Exception:  # Then it runs on all positions.
        return None
    return None


def _largest_of_one_input(trunk: Callable[[], mx.array], block: nn.Module) -> str:
    """Name the largest child that is called once, on the hidden state alone."""
    calls, sizes = Counter[str](), {}

    def note(name: str, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        calls[name] += 1
        if len(args) == 1 and not kwargs and is_float(args[0]) and args[0].ndim == 3:
            sizes[name] = sum(x.size for x in trees.leaves(block[name].parameters()))
        return call(*args, **kwargs)

    with ExitStack() as undo:
        undo.enter_context(hooked([block], Level.RECOMPUTE, None))
        for name, child in block.items():
            if isinstance(child, nn.Module) and callable(child):
                undo.enter_context(hooked([child], Level.SELECT, partial(note, name)))
        trunk()
    return max((name for name in sizes if calls[name] == 1), key=sizes.__getitem__)


def _is_rowwise(trunk: Callable[[], mx.array], block: nn.Module, name: str) -> bool:
    """Put NaN where the MLP is left out. Only this block is evaluated, on made-up input."""
    mask, pairs, are_pure = mx.array(_PROBE), list[mx.array](), list[bool]()
    count = sum(map(sum, _PROBE))

    def both(call: Any, x: mx.array) -> Any:
        before, key = snapshot_of_data(block[name]), node_id(random_key())
        results = _selected(mask, count, call, x, mx.nan), call(x)
        are_pure.append(not (before.changes() or before.moved()) and key == node_id(random_key()))
        pairs.extend(results)
        return results[0]

    def on_made_up(call: Any, /, *args: Any, **kwargs: Any) -> Any:
        others = {key: x for key, x in kwargs.items() if "mask" not in key}
        args, others = trees.map_leaves(_like, (args, others))
        return call(*args, **kwargs | others)

    with hooked([block], Level.RECOMPUTE, on_made_up), hooked([block[name]], Level.SELECT, both):
        hidden = trunk()
    ours, theirs, hidden = (mx.where(mask[..., None], x, 0) for x in (*pairs, hidden))
    return are_pure == [True] and not differ(ours, theirs) and not mx.isnan(hidden).any()


def _like(leaf: Any) -> Any:
    return made_up(leaf).astype(leaf.dtype) if is_float(leaf) else leaf
