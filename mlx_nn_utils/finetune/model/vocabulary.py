"""A model's embedding and head, and whether they can learn the tokens of the data."""

from collections.abc import Iterable
from typing import Any

import mlx.core as mx

from ... import trees
from ...lm.losses import NextTokenLoss
from ...lm.probing import blocks_of
from ...modules.adapters import adapters_of, wrapped_key
from ..data import Dataset
from ..errors import Error

_PROBES = 16
_ALIKE = 0.05
"""Rows of the head that are this close, as a share of the usual distance, were never trained."""


def vocabulary_size(model: Any) -> int:
    """Count the logits of a token. This evaluates nothing."""
    return int(model(mx.ones((1, 2), mx.int32)).shape[-1])


def vocabulary_layers(model: Any) -> list[tuple[str, Any]]:
    """List the embedding and the head, or the adapters around them, with their paths."""
    size, wrapped = vocabulary_size(model), {}
    hidden = {id(module) for block in blocks_of(model) for module in block.modules()}
    for _, adapter in adapters_of(model):
        wrapped[id(adapter)] = adapter[wrapped_key(adapter)]
        hidden.add(id(wrapped[id(adapter)]))

    def is_wanted(module: Any) -> bool:
        shape: Any = getattr(wrapped.get(id(module), module).get("weight"), "shape", ())
        return id(module) not in hidden and len(shape) == 2 and shape[0] == size

    return [(path, module) for path, module in model.named_modules() if is_wanted(module)]


def require_known_tokens(model: Any, tokenizer: Any, datasets: Iterable[Dataset]) -> None:
    """Raise if the data has a token that lies beyond the embedding."""
    token, size = max(each.greatest_token for each in datasets), vocabulary_size(model)
    if token >= size:
        raise Error(
            f"The data has the token {tokenizer.convert_ids_to_tokens(token)!r} with the id "
            f"{token}, but the model's embedding has only {size} rows. Take it out of the rows or "
            "the chat template, or use the tokenizer that belongs to the model."
        )


def require_learnable(model: Any, loss: NextTokenLoss, tokenizer: Any, tokens: set[int]) -> None:
    """Raise if the head is frozen, and cannot tell one of ``tokens`` from a reserved token."""
    layers = vocabulary_layers(model)
    heads = [layer for _, layer in layers if not hasattr(layer, "as_linear")]
    heads = heads or [layer for _, layer in layers]
    if not loss.cut.path or any(trees.leaves(head.trainable_parameters()) for head in heads):
        return
    like = loss.cut.trunk(model, mx.ones((1, 2), mx.int32))
    probes = mx.random.normal((_PROBES, like.shape[-1]), key=mx.random.key(0)).astype(like.dtype)
    # Each token's logits for random hidden states stand for its row, however that is stored.
    with loss.cut.for_chunks(model, probes):
        logits = loss.cut.head(model, probes).astype(mx.float32).T
    usual = mx.linalg.norm(logits - logits.mean(0), axis=1).mean()
    for token in sorted(tokens):
        twins = (mx.linalg.norm(logits - logits[token], axis=1) < _ALIKE * usual).sum() - 1
        if twins or not logits[token].any():
            raise Error(
                f"The replies end with {tokenizer.convert_ids_to_tokens(token)!r}, whose row in "
                "the model's head is untrained, like those of reserved tokens. So the model could "
                "not learn to stop. Add --train-embeddings, or use its instruct version."
            )
