"""The language models that the fine-tuning benchmarks share."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map_with_path
from mlx_lm import load
from mlx_lm.models import llama, qwen3_5
from mlx_lm.tuner.trainer import grad_checkpoint
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_lm.utils import save_config, save_model

from examples.smol_lm import download
from mlx_nn_utils import checkpoint_inplace


def smol_lm(blocks: int | None = None) -> Any:
    """Load SmolLM2-135M in float32, or only its first blocks."""
    model: Any = load(download())[0]
    model.model.layers = model.model.layers[:blocks]
    model.set_dtype(mx.float32)
    mx.eval(model.parameters())
    return model.train()


def save_smol_lm(folder: Path) -> None:
    """Save it in float32, since products in bfloat16 are very slow on a CPU."""
    source = Path(download())
    for file in source.glob("*.json"):
        shutil.copyfile(file, folder / file.name)
    config = json.loads((source / "config.json").read_text())
    save_config(config | {"torch_dtype": "float32"}, folder / "config.json")
    save_model(folder, smol_lm(), donate_model=True)


def small_qwen() -> Any:
    """Make a Qwen3.5 of three gated delta layers and one of attention."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 1024, "head_dim": 64}
    sizes |= {"num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    sizes |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
    mx.random.seed(0)
    model = qwen3_5.Model(qwen3_5.ModelArgs.from_dict({"model_type": "qwen3_5", **sizes}))
    mx.eval(model.parameters())
    return model.train()


def random_llama(blocks: int, width: int, inner: int, vocabulary: int = 384) -> Any:
    """Make an unevaluated Llama with a tied head."""
    sizes = {"num_hidden_layers": blocks, "hidden_size": width, "intermediate_size": inner}
    sizes |= {"num_attention_heads": width // 64, "vocab_size": vocabulary}
    mx.random.seed(0)
    settings = {
        "model_type": "llama",
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 8192,
        **sizes,
    }
    return llama.Model(llama.ModelArgs.from_dict(settings))


def save_random_llama(folder: Path, **sizes: int) -> None:
    """Save one with the tests' tokenizer of 384 tokens."""
    tiny = Path(__file__).parents[1] / "tests/stored/tiny-model"
    for file in tiny.glob("tokenizer*"):
        shutil.copy(file, folder)
    model = random_llama(**sizes)
    config = {name: value for name, value in asdict(model.args).items() if value is not None}
    save_config(config, folder / "config.json")
    save_model(folder, model, donate_model=True)


def with_lora(model: Any, dropout: float = 0.0) -> Any:
    """Freeze ``model``, and give all its blocks adapters of rank 8."""
    mx.random.seed(0)
    model.freeze()
    linear_to_lora_layers(model, len(model.layers), {"rank": 8, "scale": 20.0, "dropout": dropout})
    model.update(tree_map_with_path(_as_if_trained, model.trainable_parameters()))
    mx.eval(model.trainable_parameters())
    return model.train()


def _as_if_trained(path: str, weight: mx.array) -> mx.array:
    """Fresh adapters have lora_b at 0, which makes half of the gradients 0."""
    return 1e-3 * mx.random.normal(weight.shape) if path.endswith("lora_b") else weight


def checkpointed(model: Any) -> Any:
    """Checkpoint each block."""
    for block in model.layers:
        checkpoint_inplace(block)
    return model


def stock_checkpointed(model: Any) -> Any:
    """Apply mlx-lm's ``grad_checkpoint``. It patches a class, so the blocks get their own."""
    own_class = type("Block", (type(model.layers[0]),), {})
    for block in model.layers:
        object.__setattr__(block, "__class__", own_class)
    grad_checkpoint(model.layers[0])
    return model


def text_batch(length: int, masked: float = 0.0) -> tuple[mx.array, mx.array]:
    """Give one row of English with ``length`` targets, of which the first part is ``masked``."""
    tokenizer: Any = load(download(), lazy=True)[1]
    text = tokenizer.encode((Path(__file__).parents[1] / "LICENSE").read_text())
    return mx.array([(text * length)[: length + 1]]), mx.array([[int(masked * length) + 1, length]])
