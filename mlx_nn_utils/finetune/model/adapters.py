"""Choosing what a model trains, as mlx-lm does, and putting trained weights into it."""

import difflib
import zlib
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers

from ... import trees
from ..._mlx.bits import checksum
from ...modules.adapters import adapters_of, wrapped_key
from ...offloading.weights import readable
from ..config import Config
from ..errors import Error, refusing
from . import pretrained
from .vocabulary import vocabulary_layers

Weights = dict[str, mx.array]

_ADAPTER_WEIGHTS = ("lora_a", "lora_b", "m")
_NUDGE = 1e-7


def for_training(model: Any, config: Config) -> Any:
    """Freeze the model, add adapters to its last blocks or unfreeze them, and load the start."""
    if config.num_layers > len(model.layers):
        raise Error(
            f"--num-layers is {config.num_layers}, but the model has {len(model.layers)}. "
            "The default is 16. Pass -1 for all."
        )
    mx.random.seed(config.seed)
    model.freeze()
    if config.fine_tune_type == "full":
        _unfreeze(model, config)
    else:
        if not config.resume:
            _require_keys(model, config.lora_parameters.keys or ())
        _add_adapters(model, config)
    if config.resume_adapter_file is not None:
        _load(model, config, Path(config.resume_adapter_file), "--resume-adapter-file ")
    if rank := mx.distributed.init().rank():  # The same adapters, but other dropout.
        mx.random.seed(config.seed + rank)
    return model.train()


def for_inference(model: Any, config: Config, file: Path | None) -> Any:
    """Put the trained weights of ``file``, if any, into the base model. Only they are unfrozen."""
    model.freeze()
    if file is not None:
        if config.fine_tune_type != "full":
            _add_adapters(model, config)
        owners = dict(model.named_modules())
        for path, _, key in (name.rpartition(".") for name in _load(model, config, file, "")):
            owners.get(path, model).unfreeze(recurse=False, keys=key)
    return model.eval()


def weights_to_save(model: Any, loaded: list[str]) -> Weights:
    """Give all that differs from the base: what is trained, and what was ``loaded`` and frozen."""
    weights: Weights = dict(tree_flatten(model.parameters()))
    return {name: readable(weights[name]) for name in loaded} | _trainable(model)


def options_to_save(model: Any, config: Config) -> dict[str, Any]:
    """Give the contents of ``adapter_config.json``, by which mlx-lm rebuilds the adapters."""
    options = config.as_json()
    options.update(resume=False, overwrite=False)  # The file may serve as a --config.
    options["base_fingerprint"] = pretrained.fingerprint(config.model)
    if config.train_embeddings and config.fine_tune_type != "full":
        inside = {id(adapter): key for b in model.layers for key, adapter in adapters_of(b)}
        keys = {inside.get(id(adapter), path) for path, adapter in adapters_of(model)}
        options["lora_parameters"]["keys"] = sorted(keys)
    return options


def trained_checksum(model: Any) -> int:
    """Give a number that changes with any trainable weight."""
    weights = sorted(_trainable(model).items())
    return zlib.crc32(repr([checksum(weight) for _, weight in weights]).encode())


def read_trained(file: Path, flag: str = "") -> Weights:
    """Give the weights of a file, not yet read."""
    cure = "Name a whole file such as adapters/adapters.safetensors."
    with refusing(f"Cannot load {flag}{file}", RuntimeError, ValueError, cure=cure):
        weights: Any = mx.load(str(file), "safetensors")
    return dict(weights)


def _trainable(model: Any) -> Weights:
    return dict(tree_flatten(model.trainable_parameters()))


def _unfreeze(model: Any, config: Config) -> None:
    if config.train_embeddings:
        model.unfreeze()
        for block in model.layers:
            block.freeze()
    for block in model.layers[-max(config.num_layers, 0) :]:
        block.unfreeze()
    if any(x.dtype == mx.uint32 for x in trees.leaves(model.trainable_parameters())):
        raise Error(
            f"--model {config.model} is quantized, and quantized weights have no gradient. "
            "Use --fine-tune-type lora, or convert it with mlx_lm.convert --dequantize."
        )


def _require_keys(model: Any, keys: tuple[str, ...]) -> None:
    paths = {path for owner in (model, *model.layers) for path, _ in owner.named_modules()}
    for key in (key for key in keys if key not in paths):
        near = sorted((path for path in paths if path.endswith(f".{key}")), key=len)[:1]
        near = near or difflib.get_close_matches(key, paths, 1)
        cure = f"Did you mean {near[0]}?" if near else "Leave it out."
        raise Error(f"The key {key} in lora_parameters names no layer of this model. {cure}")


def _add_adapters(model: Any, config: Config) -> None:
    settings, is_dora = config.lora_parameters.model_dump(), config.fine_tune_type == "dora"
    with refusing(f"Cannot add adapters with {settings}", TypeError, ValueError):
        linear_to_lora_layers(model, config.num_layers, settings, is_dora)
    if config.train_embeddings:  # mlx-lm loads nothing but adapters beside LoRA.
        problem = f"--train-embeddings cannot add {config.fine_tune_type} adapters to this model"
        cure = "Use another --fine-tune-type."
        with refusing(problem, AttributeError, TypeError, ValueError, cure=cure):
            keys = [path for path, layer in vocabulary_layers(model) if "lora_a" not in layer]
            linear_to_lora_layers(model, 1, settings | {"keys": keys}, is_dora)
            layers = vocabulary_layers(model)  # Some models reach into the layer, and fail.
        for _, layer in layers if is_dora else ():
            # DoRA divides by the norm of each row, and that of a reserved token may be 0.
            layer.lora_b = _NUDGE * mx.random.normal(layer.lora_b.shape)
            layer.m = _row_norms(layer)
    if not _trainable(model):
        raise Error("No key in lora_parameters names a layer, so nothing would be trained.")


def _load(model: Any, config: Config, file: Path, flag: str) -> Weights:
    weights = read_trained(file, flag)
    own: Weights = dict(tree_flatten(model.parameters()))
    for name, weight in weights.items():
        if name not in own or own[name].shape != weight.shape:
            here = f"the shape {own[name].shape}" if name in own else "no such weight"
            raise Error(
                f"{flag}{file} has {name} of the shape {weight.shape}, and this model has {here}. "
                "Use the model, --fine-tune-type, --num-layers and lora_parameters that made it."
            )
        if config.fine_tune_type != "full" and name.rpartition(".")[2] not in _ADAPTER_WEIGHTS:
            raise Error(
                f"{flag}{file} has the model's own {name}, which cannot be saved among adapters. "
                "Pass --fine-tune-type full, or export that run and train on it as --model."
            )
    model.load_weights(list(weights.items()), strict=False)
    for path, adapter in adapters_of(model):
        if "m" in adapter and f"{path}.m" not in weights and f"{path}.lora_b" in weights:
            adapter.m = _row_norms(adapter)
    return weights


def _row_norms(dora: Any) -> mx.array:
    """Give the magnitudes with which a DoRA layer computes what LoRA does with its matrices."""
    base, update = dora[wrapped_key(dora)], dora.scale * dora.lora_a @ dora.lora_b
    weight = base.weight
    if isinstance(base, nn.QuantizedLinear):
        packing = {"group_size": base.group_size, "bits": base.bits, "mode": base.mode}
        weight = mx.dequantize(weight, base.scales, base.get("biases"), **packing)
    return mx.linalg.norm(weight + (update.T if "linear" in dora else update), axis=1)
