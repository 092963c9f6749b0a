"""Loading the model, and setting it and its optimizer up as mlx-lm does."""

import difflib
import json
import zlib
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.optimizers as optim
from mlx.utils import tree_flatten
from mlx_lm.cli_ui import rprint
from mlx_lm.tuner.utils import build_schedule, linear_to_lora_layers, load_adapters

from .. import optimizers, trees
from .._mlx.bits import checksum
from . import pretrained
from .errors import Error, refusing
from .options import OPTIMIZERS, Options

_OPTIMIZERS = {name.lower(): cls for name, cls in vars(optim).items() if name.lower() in OPTIMIZERS}
_OPTIMIZERS |= {"adam8bit": optimizers.Adam8bit, "adamw8bit": optimizers.AdamW8bit}
_NO_MASTERS = ("sgd", "adam8bit", "adamw8bit")
"""The optimizers that have no epsilon in float16."""
_STEPS_ARGUMENT = {"cosine_decay": 1, "linear_schedule": 2}


def load_its_tokenizer(options: Options) -> Any:
    """Give the model's tokenizer, and download no weights."""
    return pretrained.load_tokenizer(options.model, options.trust_remote_code)


def load_lazily(options: Options) -> Any:
    """Give the model as the run needs it, with its weights not yet read."""
    model = pretrained.load_lazily(options.model, options.trust_remote_code)
    (_make_trainable if options.train else _add_saved_adapters)(model, options)
    return model


def load_shapes(options: Options) -> Any:
    """Give the model as :func:`load_lazily` would, from its configuration if it has no weights."""
    model = pretrained.load_shapes(options.model, options.trust_remote_code)
    _make_trainable(model, options)
    return model


def trained_checksum(model: Any) -> int:
    """Give a number that changes with any trainable weight."""
    weights: Any = tree_flatten(model.trainable_parameters())
    return zlib.crc32(repr([checksum(weight) for _, weight in sorted(weights)]).encode())


def _make_trainable(model: Any, options: Options) -> None:
    """Freeze the model, and then add adapters to its last blocks, or unfreeze them."""
    if options.num_layers > len(model.layers):
        raise Error(
            f"--num-layers is {options.num_layers}, but the model has {len(model.layers)}. "
            "The default is 16. Pass -1 for all."
        )
    mx.random.seed(options.seed)
    model.freeze()
    if options.fine_tune_type == "full":
        if options.train_embeddings:
            model.unfreeze()
            for block in model.layers:
                block.freeze()
        for block in model.layers[-max(options.num_layers, 0) :]:
            block.unfreeze()
        if any(x.dtype == mx.uint32 for x in trees.leaves(model.trainable_parameters())):
            raise Error(
                f"--model {options.model} is quantized, and quantized weights have no gradient. "
                "Use --fine-tune-type lora, or convert it with mlx_lm.convert --dequantize."
            )
    else:
        _add_adapters(model, options)
    if options.resume_adapter_file is not None:
        _load_trained(model, options.resume_adapter_file)
    if rank := mx.distributed.init().rank():  # The same adapters, but other dropout.
        mx.random.seed(options.seed + rank)
    model.train()


def _add_adapters(model: Any, options: Options) -> None:
    paths = {path for owner in (model, *model.layers) for path, _ in owner.named_modules()}
    keys = options.lora_parameters.get("keys")
    for key in keys or ():
        if key not in paths:
            near = sorted((p for p in paths if p.endswith(f".{key}")), key=len)[:1]
            near = near or difflib.get_close_matches(str(key), paths, 1)
            hint = f" Did you mean {near[0]}?" if near else ""
            rprint(f"Warning: the key {key} in lora_parameters names no layer.{hint}")
    is_dora = options.fine_tune_type == "dora"
    with refusing(f"Cannot add adapters with {options.lora_parameters}", TypeError, ValueError):
        linear_to_lora_layers(model, options.num_layers, options.lora_parameters, is_dora)
    if not tree_flatten(model.trainable_parameters()):
        raise Error("No key in lora_parameters names a layer, so nothing would be trained.")


def take_trained_scale(options: Options, saved: dict[str, Any] | None) -> None:
    """Give adapters that are trained further their own scale, or that of a ``saved`` run."""
    if not (options.train and options.resume_adapter_file and options.lora_parameters):
        return
    config = Path(options.resume_adapter_file).with_name("adapter_config.json")
    try:
        scale = float((saved or json.loads(config.read_bytes()))["lora_parameters"]["scale"])
    except (OSError, ValueError, LookupError, TypeError):
        rprint(f"Warning: {config} gives no scale. The adapters must have had the present one.")
        return
    if scale != (given := options.lora_parameters["scale"]):
        rprint(
            f"Warning: using the scale {scale} that the adapters were trained with, not {given}."
        )
        options.lora_parameters = options.lora_parameters | {"scale": scale}


def _load_trained(model: Any, file: str) -> None:
    cure = "Name a file such as adapters/adapters.safetensors."
    with refusing(f"Cannot load --resume-adapter-file {file}", RuntimeError, ValueError, cure=cure):
        weights: Any = mx.load(file)
    own: dict[str, Any] = dict(tree_flatten(model.parameters()))
    for name, weight in weights.items():
        if name not in own or own[name].shape != weight.shape:
            here = f"the shape {own[name].shape}" if name in own else "no such weight"
            raise Error(
                f"--resume-adapter-file {file} has {name} of the shape {weight.shape}, and this "
                f"model has {here}. Use the model, --fine-tune-type, --num-layers and "
                "lora_parameters that made it."
            )
    model.load_weights(list(weights.items()), strict=False)


def _add_saved_adapters(model: Any, options: Options) -> None:
    """Load the adapters to test. An empty path stands for none."""
    try:
        if options.adapter_path:
            load_adapters(model, options.adapter_path)
    except (OSError, RuntimeError, ValueError) as error:
        raise Error(f"{error}. To test the bare model, pass --adapter-path ''.") from None


def needs_masters(model: Any, options: Options) -> bool:
    """Tell whether the optimizer's epsilon would vanish in a trained weight's dtype."""
    is_float16 = any(x.dtype == mx.float16 for x in trees.leaves(model.trainable_parameters()))
    return is_float16 and options.optimizer not in _NO_MASTERS


def make_optimizer(options: Options) -> optim.Optimizer:
    """Make the optimizer with its schedule."""
    try:
        rate = build_schedule(options.lr_schedule) if options.lr_schedule else options.learning_rate
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise Error(
            f"lr_schedule needs a name of MLX's, such as cosine_decay, and its arguments: {error}."
        ) from None
    try:
        settings = options.optimizer_config.get(options.optimizer) or {}
        made: optim.Optimizer = _OPTIMIZERS[options.optimizer](learning_rate=rate, **settings)
    except (AttributeError, TypeError, ValueError) as error:
        raise Error(f"optimizer_config does not suit {options.optimizer}: {error}.") from None
    return made


def check_schedule(options: Options) -> None:
    """Warn if the schedule, which advances once for each update, does not span the run."""
    schedule, updates = options.lr_schedule or {}, options.iters // options.grad_accumulation_steps
    warmup, place = schedule.get("warmup", 0), _STEPS_ARGUMENT.get(schedule.get("name", ""))
    decay = schedule["arguments"][place] if place else None
    is_off = decay is not None and not 0.85 * updates - warmup <= decay <= 1.1 * updates
    if is_off or warmup >= updates:
        rprint(
            f"Warning: lr_schedule spans {warmup + (decay or 0):g} updates, but the run has "
            f"{updates}: {options.iters} batches, {options.grad_accumulation_steps} for each. Let "
            "its warmup and its steps add up to the updates."
        )
