"""Running a model on rows that start alike. See Note [Shared prefixes]."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ... import trees
from ..._mlx.handles import alias, node_id
from ...engine.region import innermost
from ...modules.hooks import Level, hooked, plain_class
from ...precision import is_float
from ..losses import NextTokenLoss
from ..probing import blocks_of, differ, probing, some_tokens
from ..slices import PACKED, StreamHook
from ..streaming import verified_hooks
from .frozen import Prefix
from .packing import Known, PackedHook, Span, unpacking, with_first

LEAST_SPAN = 2
"""Many blocks take a single position for generation."""

_AGAIN = "A prompt or a prefix runs again for each row: {}."
_PROBE = Span(3, 5), Span(1, 4)


@dataclass(frozen=True)
class Sharing:
    """How a model's blocks share a prefix. Without ``hooks``, they run on whole rows."""

    hooks: tuple[StreamHook, ...] = ()
    kinds: tuple[Any, ...] = ()

    @staticmethod
    def of(model: nn.Module, warn: Callable[[str], None]) -> "Sharing":
        """Verify the sharing, or say why there is none."""
        try:
            hooks = tuple(verified_hooks(model))
            _verify(model, hooks)
        except Exception as error:
            warn(_AGAIN.format(error))
            return Sharing()
        return Sharing(hooks, _kinds(model))

    def log_probs(
        self,
        loss: NextTokenLoss,
        model: Any,
        rows: mx.array,
        count: int,
        mask: Any,
        prefix: Prefix | None = None,
    ) -> mx.array:
        """Score the last ``count`` tokens of ``rows``, of the shape ``(batch, group, length)``.

        In a group, the tokens before those must be the same, but for the last of them. All groups
        have the ``prefix``, which ends no later.
        """
        (batch, group, length), own, prefix = rows.shape, max(count, LEAST_SPAN), prefix or Prefix()
        spans = Span(batch * group, prefix.length), Span(group, length - 1 - own - prefix.length)
        with self._sharing(model, spans, length - 1, prefix.known):
            return loss.of_last(model, rows, count, mask)

    def loss(
        self,
        loss: NextTokenLoss,
        model: Any,
        rows: mx.array,
        mask: mx.array,
        prefix: Prefix | None,
        max_targets: tuple[int, int] | None = None,
    ) -> tuple[mx.array, mx.array]:
        """Give the next-token loss of ``rows``, of which each group has a ``prefix``.

        A target within it is computed once, and counts for each row that has it. ``max_targets``
        bounds those of a group within its prefix, and those of a row after it.
        """
        prefix = prefix or Prefix()
        (batch, group, length), shared = rows.shape, prefix.length
        with self._sharing(model, (Span(group, shared),), length - 1, prefix.known) as is_shared:
            weights = mask
            if is_shared:
                is_first = mx.arange(group)[:, None] == 0
                counts = mask[..., :shared].sum(1, keepdims=True) * is_first
                weights = mx.concatenate([counts, mask[..., shared:]], -1)
            copies = 1 if is_shared else group
            most = max_targets and batch * (copies * max_targets[0] + group * max_targets[1])
            return loss.weighted(model, rows.flatten(0, 1), weights.flatten(0, 1), most or None)

    @contextmanager
    def _sharing(
        self, model: Any, spans: tuple[Span, ...], length: int, known: tuple[Known, ...]
    ) -> Iterator[bool]:
        """Pack the blocks' calls, if some of the ``spans`` at the start of a row are worth it."""
        spans, packer = _worth_sharing(spans, length, bool(known)), _Packer()
        is_shared = bool(self.hooks) and len(spans) > 1 and self._holds_for(model, length)
        with ExitStack() as undo:
            undo.callback(packer.last.clear)
            for block, hook, own in (
                zip_longest(blocks_of(model), self.hooks, known) if is_shared else ()
            ):
                packing = partial(packer, PackedHook.of(hook, spans, own))
                undo.enter_context(hooked([block], Level.UNPACK, unpacking))
                undo.enter_context(hooked([block], Level.WATCH, packing))
            yield is_shared

    def _holds_for(self, model: Any, length: int) -> bool:
        longest = min(hook.longest or length for hook in self.hooks)
        if longest < length:
            reason = f"beyond {longest} tokens, this model's positions depend on the length"
        elif _kinds(model) != self.kinds:
            reason = "this was made for a model with other blocks. Make another for this one"
        else:
            return True
        warnings.warn(_AGAIN.format(reason), stacklevel=1)
        return False


def _worth_sharing(spans: tuple[Span, ...], length: int, is_known: bool) -> tuple[Span, ...]:
    """Join each span to the next if it is too short, or if no more rows share it; and end a row."""
    spans = *spans, Span(1, length - sum(span.length for span in spans))
    found, carried = list[Span](), 0
    for i, (group, own) in enumerate(spans):
        carried += own
        is_last, is_kept = i == len(spans) - 1, is_known and not i
        if is_last or is_kept or (carried >= LEAST_SPAN and group > spans[i + 1].group):
            found.append(Span(group, carried))
            carried = 0
    return tuple(found)


def _kinds(model: Any) -> tuple[Any, ...]:
    return tuple((plain_class(block), *sorted(block)) for block in blocks_of(model))


class _Packer:
    """Packs the calls of the blocks in one pass. ``last`` is the last result, whole and packed."""

    def __init__(self) -> None:
        self.last: list[mx.array] = []
        self._region = innermost.get()

    def __call__(self, hook: PackedHook, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        if innermost.get() != self._region:  # Its replay would come after the hooks are gone.
            reason = "the blocks are recomputed together. Checkpoint each of model.layers instead"
            warnings.warn(_AGAIN.format(reason), stacklevel=1)
            return call(*args, **kwargs)
        others = dict(zip(hook.names, args, strict=False)) | kwargs
        rows = others.pop(hook.names[0])
        is_handed_on = self.last and node_id(rows) == node_id(self.last[0])
        result = call(self.last[1] if is_handed_on else hook.pack(rows), **others, **{PACKED: hook})
        packed = trees.leaves(result)[0]
        self.last[:] = hook.unpack(packed), packed
        return with_first(result, alias(self.last[0]))


def _verify(model: Any, hooks: tuple[StreamHook, ...]) -> None:
    """Run the plain model on two groups, and compare each block with its packed call in float32."""

    def compare(i: int, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        hook = PackedHook.of(hooks[i], _PROBE)
        others = dict(zip(hook.names, args, strict=False)) | kwargs
        rows = others.pop(hook.names[0])
        packed = hook.pack(rows).astype(mx.float32)
        whole = hook.unpack(packed)
        result = hook.unstreamed(call, packed, **others)
        ours, theirs = (
            list(filter(is_float, trees.leaves(each)))
            for each in (
                with_first(result, hook.unpack(trees.leaves(result)[0])),
                call(whole, **others),
            )
        )
        if differ(whole, rows) or any(map(differ, ours, theirs, [whole, *[0] * len(ours)])):
            raise ValueError(f"block {i} gives another result with a shared prompt")
        return call(*args, **kwargs)

    (group, shared), (_, own) = _PROBE
    tokens = some_tokens(2 * group, shared + own)
    tokens[:, :shared] = mx.repeat(tokens[:2, :shared], group, 0)
    with probing(model), ExitStack() as undo:
        for i, block in enumerate(blocks_of(model)):
            undo.enter_context(hooked([block], Level.WATCH, partial(compare, i)))
        model(tokens)
