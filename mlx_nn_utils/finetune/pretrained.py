"""A pretrained model's files: downloading them, and reading the tokenizer, shapes and weights."""

import zlib
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm import utils

from ..modules.slots import array_slots
from ..offloading.inplace import offload_inplace
from ..offloading.weights import as_float32, checksum_of
from ..precision import eval_arrays, is_half
from .errors import Error, refusing


def folder_of(name: str, with_weights: bool = True) -> Path:
    """Give the folder of a model, which is downloaded if ``name`` is no folder here."""
    patterns = [p for p in utils.DEFAULT_ALLOW_PATTERNS if with_weights or "safetensors" not in p]
    with refusing(f"Cannot load --model {name}", OSError, RuntimeError, ValueError):
        return utils._download(name, allow_patterns=patterns)


def load_tokenizer(name: str, trust_remote_code: bool) -> Any:
    """Give the model's tokenizer, and download no weights."""
    folder, settings = folder_of(name, with_weights=False), {"trust_remote_code": trust_remote_code}
    with refusing(f"Cannot load --model {name}", OSError, RuntimeError, ValueError):
        return utils.load_tokenizer(folder, settings, utils.load_config(folder).get("eos_token_id"))


def load_lazily(name: str, trust_remote_code: bool) -> Any:
    """Give the model, with its weights not yet read."""
    folder = folder_of(name)
    try:
        return utils.load_model(folder, lazy=True, trust_remote_code=trust_remote_code)[0]
    except (OSError, RuntimeError, ValueError) as error:
        raise _unreadable(name, error) from None


def load_shapes(name: str, trust_remote_code: bool) -> Any:
    """Give the model as :func:`load_lazily` would, from its configuration if it has no weights."""
    folder = folder_of(name, with_weights=False)
    model, config = utils.load_model(
        folder, lazy=True, strict=False, trust_remote_code=trust_remote_code
    )
    if not any(folder.glob("model*.safetensors")):
        if packing := config.get("quantization"):
            size = packing["group_size"]

            def is_packed(path: str, module: Any) -> Any:
                is_able = hasattr(module, "to_quantized") and not module.weight.shape[-1] % size
                return is_able and packing.get(path, True)

            mode = packing.get("mode", "affine")
            nn.quantize(model, size, packing["bits"], mode=mode, class_predicate=is_packed)
        settings = config.get("text_config", {}) | config
        dtype = settings.get("dtype") or settings.get("torch_dtype") or "float32"
        model.set_dtype(getattr(mx, dtype))
    return model


def read_weights(model: Any, name: str, dtype: str, is_on_disk: bool) -> int:
    """Read the weights one at a time, and give a checksum of the frozen ones as they are stored.

    ``dtype`` is "float32" or "stored". With ``is_on_disk``, the frozen ones stay in their files.
    """
    trainable, facts = dict(tree_flatten(model.trainable_parameters())).keys(), []
    try:
        if is_on_disk:
            with refusing("Cannot leave the weights on disk. Raise --memory-budget", ValueError):
                offload_inplace(model, folder_of(name))
        for path, slot in sorted(array_slots(model).items()):
            facts += [] if path in trainable else [(path, checksum_of(slot.get()))]
            if dtype == "float32" and is_half(slot.get()):
                slot.set(as_float32(slot.get()))
            eval_arrays(slot.get())
    except RuntimeError as error:
        raise _unreadable(name, error) from None
    return zlib.crc32(repr(facts).encode())


def _unreadable(name: str, error: Exception) -> Error:
    is_damaged = isinstance(error, RuntimeError)
    cure = " A file of weights is damaged or cut short: get it again." if is_damaged else ""
    return Error(f"Cannot load --model {name}: {error}{cure}")
