"""The loss and the log-probabilities of rows that start with the same prompt."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..losses import NextTokenLoss, chunked_head, require_mask
from .frozen import Prefix
from .sharing import LEAST_SPAN, Sharing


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
    return partial(_log_probs, *_verified(model, chunk_size, "[make_group_log_probs]"))


def make_group_loss(
    model: nn.Module, *, chunk_size: int | None = None
) -> Callable[..., tuple[mx.array, mx.array]]:
    """Make ``loss(model, prefixes, rests, mask=None)``, which runs each prefix only once.

    It gives what :func:`make_loss` gives for the whole rows. ``prefixes`` has the shape
    ``(batch, p)``, and ``rests`` the shape ``(batch, group, c)``. A mask of that shape marks the
    targets among the rests. One of the shape ``(batch, group, p + c - 1)`` marks them in the whole
    rows, and without one all count. A target in a prefix counts once for each row.

    The arguments and the verification are those of :func:`make_group_log_probs`.
    """
    return partial(_loss, *_verified(model, chunk_size, "[make_group_loss]"))


def _verified(model: nn.Module, chunk_size: int | None, who: str) -> tuple[Sharing, NextTokenLoss]:
    loss = chunked_head(model, chunk_size, who)
    return Sharing.of(model, lambda text: warnings.warn(f"{who} {text}", stacklevel=5)), loss


def _log_probs(
    sharing: Sharing,
    loss: NextTokenLoss,
    /,
    model: Any,
    prompts: Any,
    completions: Any,
    mask: Any = None,
) -> mx.array:
    rows, count = _whole_rows(prompts, completions, loss.cut.who)
    shape = *rows.shape[:2], count
    if mask is not None and (given := mx.array(mask).shape) != shape:
        raise ValueError(
            f"{loss.cut.who} mask must have the completions' shape {shape}, but has {given}."
        )
    return sharing.log_probs(loss, model, rows, count, mask)


def _loss(
    sharing: Sharing,
    loss: NextTokenLoss,
    /,
    model: Any,
    prefixes: Any,
    rests: Any,
    mask: Any = None,
) -> tuple[mx.array, mx.array]:
    rows, count = _whole_rows(prefixes, rests, loss.cut.who)
    before = rows.shape[2] - 1 - count
    if mask is not None and (mask := mx.array(mask)).shape == (*rows.shape[:2], count):
        mask = mx.pad(mask, [(0, 0), (0, 0), (before, 0)])
    mask = require_mask(mask, rows[..., 1:].shape, loss.cut.who)
    shared = max(rows.shape[2] - 1 - max(count, LEAST_SPAN), 0)
    return sharing.loss(loss, model, rows, mask, Prefix(shared))


def _whole_rows(prompts: Any, completions: Any, who: str) -> tuple[mx.array, int]:
    """Give rows of the shape ``(batch, group, p + c)``, and ``c``."""
    prompts, completions = (
        x if isinstance(x, mx.array) else mx.array(x) for x in (prompts, completions)
    )
    is_shaped = (prompts.ndim, completions.ndim) == (2, 3) and len(prompts) == len(completions)
    are_tokens = all(x.size and mx.issubdtype(x.dtype, mx.integer) for x in (prompts, completions))
    if not (is_shaped and are_tokens):
        raise ValueError(
            f"{who} The shared tokens and each row's own must be integers of the shapes "
            f"(batch, p) and (batch, group, c), none of them 0, but are {prompts.dtype} "
            f"{prompts.shape} and {completions.dtype} {completions.shape}. For one group, index "
            "both with [None]."
        )
    repeated = mx.repeat(prompts[:, None], completions.shape[1], 1)
    return mx.concatenate([repeated, completions], 2), completions.shape[2]
