"""Loading the model, and setting it and its optimizer up as mlx-lm does."""

from typing import Any

import mlx.core as mx
import mlx.optimizers as optim
from mlx_lm.tuner.utils import build_schedule, linear_to_lora_layers, load_adapters
from mlx_lm.utils import load

from .options import Options, Refusal

_OPTIMIZERS = {
    cls.__name__.lower(): cls
    for cls in (optim.Adam, optim.AdamW, optim.Muon, optim.SGD, optim.Adafactor)
}


def load_lazily(options: Options) -> tuple[Any, Any]:
    """Give the model, whose weights are not yet read, and its tokenizer."""
    trust = {"trust_remote_code": options.trust_remote_code}
    try:
        return load(options.model, tokenizer_config=dict(trust), lazy=True, **trust)[:2]
    except (OSError, ValueError) as error:
        raise Refusal(f"Cannot load --model {options.model}: {error}") from None


def make_trainable(model: Any, options: Options) -> None:
    """Freeze the model, and then add adapters to its last blocks, or unfreeze them."""
    if options.num_layers > len(model.layers):
        raise Refusal(
            f"--num-layers is {options.num_layers}, but the model has {len(model.layers)}. "
            "Pass -1 for all."
        )
    mx.random.seed(options.seed)
    model.freeze()
    if options.fine_tune_type == "full":
        for block in model.layers[-max(options.num_layers, 0) :]:
            block.unfreeze()
    else:
        is_dora = options.fine_tune_type == "dora"
        linear_to_lora_layers(model, options.num_layers, options.lora_parameters, is_dora)
    if (file := options.resume_adapter_file) is not None:
        try:
            model.load_weights(file, strict=False)
        except (RuntimeError, ValueError) as error:
            raise Refusal(f"Cannot load --resume-adapter-file {file}: {error}") from None
    if rank := mx.distributed.init().rank():  # The same adapters, but other dropout.
        mx.random.seed(options.seed + rank)
    model.train()


def add_saved_adapters(model: Any, options: Options) -> None:
    """Load the adapters to test. An empty path stands for none."""
    try:
        if options.adapter_path:
            load_adapters(model, options.adapter_path)
    except (OSError, RuntimeError, ValueError) as error:
        raise Refusal(f"{error}. To test the bare model, pass --adapter-path ''.") from None


def make_optimizer(options: Options) -> optim.Optimizer:
    """Make the optimizer with its schedule."""
    try:
        rate = build_schedule(options.lr_schedule) if options.lr_schedule else options.learning_rate
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise Refusal(f"lr_schedule needs a name of MLX's and its arguments: {error!r}.") from None
    try:
        settings = options.optimizer_config.get(options.optimizer) or {}
        made: optim.Optimizer = _OPTIMIZERS[options.optimizer](learning_rate=rate, **settings)
    except (AttributeError, TypeError, ValueError) as error:
        raise Refusal(f"optimizer_config does not suit {options.optimizer}: {error}.") from None
    return made
