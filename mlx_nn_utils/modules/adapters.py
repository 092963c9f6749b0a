"""Recognizing mlx-lm's LoRA and DoRA layers, without importing it."""

import mlx.nn as nn


def adapters_of(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """List the adapters in ``model``, or ``model`` itself, with their paths."""
    return [(path, module) for path, module in model.named_modules() if "lora_a" in module]


def wrapped_key(adapter: nn.Module) -> str | None:
    """Give the key under which ``adapter`` holds the layer that it wraps, if it holds one."""
    keys = ("linear", "embedding")
    return next((key for key in keys if isinstance(adapter.get(key), nn.Module)), None)
