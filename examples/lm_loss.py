"""mlx-lm's default loss, with the vocabulary head computed in chunks."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_nn_utils import chunked_loss


def head_of(model: Any) -> Any:
    """Give the map from hidden states to logits, for models of Llama's kind."""
    return model.lm_head if "lm_head" in model else model.model.embed_tokens.as_linear


def has_plain_head(model: Any) -> bool:
    """Tell whether :func:`head_of` is the model's whole head. Some scale or cap their logits."""
    tokens = mx.array([[1, 2, 3]])
    try:
        logits = head_of(model)(model.model(tokens))
    except AttributeError:
        return False
    return bool(mx.allclose(logits, model(tokens)))


def lm_loss(
    model: Any, batch: mx.array, lengths: mx.array, chunk_size: int = 64
) -> tuple[mx.array, mx.array]:
    """Give the mean loss and the number of tokens. ``lengths`` holds each row's first and last."""
    hidden, targets = model.model(batch[:, :-1]), batch[:, 1:]
    positions = mx.arange(1, targets.shape[1] + 1)
    mask = (positions >= lengths[:, :1]) & (positions <= lengths[:, 1:])
    head = head_of(model)

    def summed(hidden: mx.array, targets: mx.array, mask: mx.array) -> mx.array:
        return (nn.losses.cross_entropy(head(hidden), targets) * mask).astype(mx.float32).sum()

    rows = hidden.flatten(0, 1), targets.flatten(), mask.flatten()
    return chunked_loss(summed, *rows, chunk_size=chunk_size) / mask.sum(), mask.sum()
