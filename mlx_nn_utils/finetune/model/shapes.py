"""A model as it would be loaded, from its configuration and its index of weights alone."""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

_EXCLUDING = ("modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules")
"""The keys under which the formats of ``quantization_config`` list the layers that are whole."""

_WRAPPERS = re.compile(r"\b(language_)?model\.")
"""What mlx-lm and transformers put into a path in different orders."""


def own_weights(
    model: nn.Module, config: dict[str, Any], stored: Collection[str]
) -> dict[str, Any]:
    """Give what the files would hold, for ``sanitize``, which may drop a head that they lack."""
    has_head = any("lm_head." in name for name in stored)
    is_tied = not has_head if stored else _settings(config).get("tie_word_embeddings", True)
    named: Any = tree_flatten(model.parameters())
    return {name: x for name, x in named if not (is_tied and "lm_head." in name)}


def shape_as_stored(
    model: nn.Module, config: dict[str, Any], published: dict[str, Any], stored: Collection[str]
) -> None:
    """Quantize and cast a model that mlx-lm has built without weights.

    Args:
        model: The model.
        config: Its configuration, where mlx-lm has put any ``quantization`` into its own terms.
        published: The configuration before that.
        stored: The names of the weights in the files, if they are known.
    """
    if packing := config.get("quantization"):
        foreign = {} if published.get("quantization") else published.get("quantization_config", {})
        foreign = foreign.get("quantization", {}) | foreign
        groups = [group.get("weights") or {} for group in foreign.get("config_groups", {}).values()]
        size = (groups and groups[0].get("group_size")) or packing["group_size"]
        bits = (groups and groups[0].get("num_bits")) or packing["bits"]
        # The index of a converted model may still be that of its original.
        is_listed = not foreign and any(name.endswith(".scales") for name in stored)

        def is_packed(path: str, module: Any) -> Any:
            if not hasattr(module, "to_quantized") or module.weight.shape[-1] % size:
                return False
            if is_listed and f"{path}.weight" in stored and f"{path}.scales" not in stored:
                return False
            return packing.get(path, not (foreign and _is_excluded(path, module, foreign)))

        nn.quantize(
            model, size, bits, mode=packing.get("mode", "affine"), class_predicate=is_packed
        )
    settings = _settings(config)
    model.set_dtype(getattr(mx, settings.get("dtype") or settings.get("torch_dtype") or "float32"))


def _is_excluded(path: str, module: nn.Module, foreign: dict[str, Any]) -> bool:
    """Tell whether another library's quantizer has left a layer whole."""
    spares_head = foreign.get("quant_method") in ("awq", "gptq") and not foreign.get("lm_head")
    if isinstance(module, nn.Embedding) or (spares_head and path.endswith("lm_head")):
        return True
    short = _WRAPPERS.sub("", path)
    spellings = path, short, f"model.{short}", f"model.language_model.{short}"
    return any(
        any(re.match(pattern[3:], each) for each in spellings)
        if pattern.startswith("re:")
        else fnmatchcase(f".{short}.", f"*.{_WRAPPERS.sub('', pattern).strip('.')}.*")
        for key in _EXCLUDING
        for pattern in foreign.get(key) or ()
    )


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    own = {key: value for key, value in config.items() if value is not None}
    return dict(config.get("text_config") or {}) | own
