"""What the blocks below the first trained one make of a prefix, which no update changes."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from types import MethodType
from typing import Any

import mlx.core as mx

from ... import trees
from ..._mlx.handles import node_id, random_key
from ...modules.hooks import Level, hooked, plain_class
from ...offloading.hooks import with_weights
from ...rows import Common
from ...state.snapshot import snapshot_of_data
from ...state.walk import Walk
from ..probing import blocks_of
from ..slices import StreamHook
from .packing import Known


@dataclass(frozen=True)
class Prefix(Common):
    """The first ``length`` positions of rows of ``width`` tokens, which those have alike.

    So they have the token after those too. ``known`` has an entry for each of the first blocks.
    """

    length: int = 0
    width: int = 0
    known: tuple[Known, ...] = ()

    @property
    def shape(self) -> tuple[int]:
        """The tokens that each row has for itself. The memory of a step grows with them."""
        return (self.width - self.length,)

    @property
    def nbytes(self) -> int:
        """The memory that it holds."""
        return trees.nbytes(Walk([self.known]).arrays)


class _Stop(BaseException):
    """Ends the model's call."""


def frozen_blocks(model: Any) -> int:
    """Count the first blocks that are not trained, if nothing outside the blocks is."""
    sizes = [trees.nbytes(block.trainable_parameters()) for block in blocks_of(model)]
    is_inside = trees.nbytes(model.trainable_parameters()) == sum(sizes)
    return len(list(takewhile(lambda size: not size, sizes))) if is_inside else 0


def remembered(model: Any, hooks: Sequence[StreamHook], tokens: mx.array, room: int) -> Prefix:
    """Run one row through the frozen blocks, as far as they draw nothing and ``room`` bytes last.

    The result holds only while those blocks and the embedding keep their weights.
    """
    blocks, known = blocks_of(model), list[Known]()
    count, before, key = frozen_blocks(model), snapshot_of_data(model), node_id(random_key())

    def note(i: int, _: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not len(known) == i < count:
            raise _Stop
        call = MethodType(plain_class(blocks[i]).__call__, blocks[i])
        parts, results = hooks[i].slices(dict(zip(hooks[i].names, args, strict=False)) | kwargs), []
        for part in parts:
            results.append(with_weights(call, **part))
            mx.eval(Walk([results[-1], part.get("cache")]).arrays)
        new = Known(parts[0].get("cache"), hooks[i].joined(results))
        if key != node_id(random_key()) or Prefix(known=(*known, new)).nbytes > room:
            raise _Stop
        mx.eval(Walk([new]).arrays)
        known.append(new)
        return new.result

    with suppress(_Stop), ExitStack() as undo:
        undo.callback(before.restore)
        for i, block in enumerate(blocks):
            undo.enter_context(hooked([block], Level.WATCH, partial(note, i)))
        model(tokens[None])
    return Prefix(len(tokens), known=tuple(known))
