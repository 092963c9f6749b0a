"""The log-probabilities of several completions of one prompt. See Note [Shared prompts]."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .. import trees
from .._mlx.handles import alias, node_id
from ..engine.region import innermost
from ..modules.hooks import Level, hooked, plain_class
from ..precision import is_float
from .losses import NextTokenLoss, chunked_head
from .packing import PackedHook, unpacking, with_first
from .probing import blocks_of, differ, probing, some_tokens
from .slices import PACKED, StreamHook
from .streaming import verified_hooks

_WHO = "[make_group_log_probs]"
_AGAIN = _WHO + " The prompt runs again for each completion: {}."
_LEAST = 2
"""The positions of a prompt or a completion. Many blocks take a single one for generation."""
_PROBE_GROUP, _PROBE_SHARED, _PROBE_LENGTH = 3, 5, 9


def make_group_log_probs(
    model: nn.Module, *, chunk_size: int | None = None
) -> Callable[..., mx.array]:
    """Make ``group(model, prompts, completions, mask=None)``, which runs each prompt only once.

    ``prompts`` has the shape ``(batch, p)``, and ``completions`` and ``mask`` have the shape
    ``(batch, group, c)``. So has the result: the log-probability of each token of a completion, in
    float32, and 0 where the mask is false. Values and gradients are those of the whole rows.

    Sharing is verified here, on a few tokens. If it would be wrong for the model, there is a
    warning, and the whole rows are run. The arguments are those of :func:`make_loss`.
    """
    loss = chunked_head(model, chunk_size, _WHO)
    return partial(_group, Sharing.of(model, lambda text: warnings.warn(text, stacklevel=4)), loss)


def _group(
    sharing: "Sharing",
    loss: NextTokenLoss,
    /,
    model: Any,
    prompts: Any,
    completions: Any,
    mask: Any = None,
) -> mx.array:
    prompts, completions = (
        x if isinstance(x, mx.array) else mx.array(x) for x in (prompts, completions)
    )
    is_shaped = (prompts.ndim, completions.ndim) == (2, 3) and len(prompts) == len(completions)
    are_tokens = all(x.size and mx.issubdtype(x.dtype, mx.integer) for x in (prompts, completions))
    if not (is_shaped and are_tokens):
        raise ValueError(
            f"{_WHO} The prompts and completions must be integers of the shapes (batch, p) and "
            f"(batch, group, c), none of them 0, but are {prompts.dtype} {prompts.shape} and "
            f"{completions.dtype} {completions.shape}. For one prompt, index both with [None]."
        )
    if mask is not None and (shape := mx.array(mask).shape) != completions.shape:
        raise ValueError(
            f"{_WHO} mask must have the completions' shape {completions.shape}, but has {shape}."
        )
    rows = mx.concatenate([mx.repeat(prompts[:, None], completions.shape[1], 1), completions], 2)
    return sharing.log_probs(loss, model, rows, completions.shape[2], mask)


@dataclass(frozen=True)
class Sharing:
    """How a model's blocks share a prompt. Without ``hooks``, they run on whole rows."""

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
        self, loss: NextTokenLoss, model: Any, rows: mx.array, count: int, mask: Any
    ) -> mx.array:
        """Score the last ``count`` tokens of ``rows``, of the shape ``(batch, group, length)``.

        In a group, the tokens before those must be the same, but for the last of them.
        """
        group, length = rows.shape[1], rows.shape[2] - 1
        with self._sharing(model, group, length - max(count, _LEAST), length):
            hidden = loss.cut.trunk(model, rows.flatten(0, 1)[:, :-1])
        return loss.of_hidden(model, hidden[:, -count:], rows[..., -count:], mask)

    @contextmanager
    def _sharing(self, model: Any, group: int, shared: int, length: int) -> Iterator[None]:
        packer = _Packer()
        with ExitStack() as undo:
            undo.callback(packer.last.clear)
            if self.hooks and group > 1 and shared >= _LEAST and self._holds_for(model, length):
                for block, hook in zip(blocks_of(model), self.hooks, strict=True):
                    packing = partial(packer, _packed(hook, group, shared, length))
                    undo.enter_context(hooked([block], Level.UNPACK, unpacking))
                    undo.enter_context(hooked([block], Level.WATCH, packing))
            yield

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


def _kinds(model: Any) -> tuple[Any, ...]:
    return tuple((plain_class(block), *sorted(block)) for block in blocks_of(model))


def _packed(hook: StreamHook, group: int, shared: int, length: int) -> PackedHook:
    return PackedHook(hook.names, hook.cache, hook.masks, length, None, group, shared, length)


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
        hook = _packed(hooks[i], _PROBE_GROUP, _PROBE_SHARED, _PROBE_LENGTH)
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

    tokens = some_tokens(2 * _PROBE_GROUP, _PROBE_LENGTH)
    tokens[:, :_PROBE_SHARED] = mx.repeat(tokens[:2, :_PROBE_SHARED], _PROBE_GROUP, 0)
    with probing(model), ExitStack() as undo:
        for i, block in enumerate(blocks_of(model)):
            undo.enter_context(hooked([block], Level.WATCH, partial(compare, i)))
        model(tokens)
