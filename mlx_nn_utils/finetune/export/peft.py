"""An adapter as PEFT and vLLM read it."""

import json
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

import mlx.core as mx
from mlx_lm import utils

from ...training.checkpoints.storage import write_arrays
from ..config import Config
from ..errors import Error
from ..events import note
from .layers import EMBEDDINGS, Update, layers_of
from .storage import Arrays
from .walking import read

if TYPE_CHECKING:
    from ..run import Run

FAMILIES = (
    *("cohere", "gemma", "gemma3_text", "granite", "helium", "llama", "mistral", "olmo2", "phi3"),
    *("qwen2", "qwen3", "seed_oss", "smollm3", "starcoder2"),
)
"""The model types that were seen to give the same logits under PEFT as under mlx-lm."""

_HEAD = "lm_head"


def write_adapter(folder: Path, run: "Run", base: Path) -> None:
    """Write the run's adapters, or refuse if PEFT would compute something else with them."""
    config, settings = run.config, utils.load_config(base)
    if config.fine_tune_type == "full":
        raise _inexpressible("a full fine-tune has no adapter")
    layers, arrays = layers_of(run.load_lazily()), Arrays()
    for path, (adapter, layer) in layers.items():
        if adapter is not layer:
            read([x for x in adapter.values() if isinstance(x, mx.array)])
            is_embedding = isinstance(layer, EMBEDDINGS)
            arrays |= _arrays_of(path, Update.of(adapter), is_embedding, _HEAD not in layers)
    if settings["model_type"] not in FAMILIES:
        raise _inexpressible(
            f"the layers of {settings['model_type']} have not been verified against those of "
            f"transformers, as have those of {', '.join(FAMILIES)}"
        )
    if not all(mx.isfinite(array).all() for array in arrays.values()):
        raise Error("The adapters are not finite. Export an earlier checkpoint, or train again.")
    named = {f"base_model.model.{name}": array for name, array in arrays.items()}
    write_arrays(folder / "adapter_model.safetensors", named, {"format": "pt"})
    lora = config.lora_parameters
    alpha = lora.scale * lora.rank  # PEFT's scale is alpha / rank.
    options: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": config.model,
        "r": lora.rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "lora_dropout": lora.dropout,
        "use_dora": config.fine_tune_type == "dora",
        # Whole paths, since only the last blocks have adapters.
        "target_modules": sorted({name.rpartition(".lora_")[0] for name in arrays}),
        "bias": "none",
        "inference_mode": True,
    }
    (folder / "adapter_config.json").write_text(json.dumps(options, indent=2) + "\n")
    if "quantization" in settings:
        note(
            "The base model is quantized for MLX, and transformers cannot read it. Load the "
            "adapter on the model that it was made from, whose weights differ by that rounding."
        )
    if _HEAD not in layers and _HEAD in options["target_modules"]:
        note(
            "The embedding is also the head, so each has the adapter. Use it unmerged: PEFT's "
            "merge would add the update twice. --format mlx --bits 16 merges it rightly."
        )


def usage(path: Path, config: Config, base: Path) -> dict[str, str]:
    """Give the lines that load the adapter. vLLM takes no DoRA."""
    lines = {"PEFT": f"model = peft.PeftModel.from_pretrained(base_model, {str(path)!r})"}
    if config.fine_tune_type == "lora":
        model = "ORIGINAL_MODEL" if "quantization" in utils.load_config(base) else config.model
        serve = ["vllm", "serve", model, "--enable-lora", "--lora-modules", f"tuned={path}"]
        lines["vLLM"] = shlex.join(serve)
    return lines


def _arrays_of(path: str, update: Update, is_embedding: bool, is_tied: bool) -> Arrays:
    if update.up.ndim == 3:
        raise _inexpressible(f"{path} has an adapter for each expert")
    if not is_embedding:
        norms = {} if update.norms is None else {f"{path}.lora_magnitude_vector": update.norms}
        return {f"{path}.lora_A.weight": update.down, f"{path}.lora_B.weight": update.up, **norms}
    if update.norms is not None:
        raise _inexpressible(f"DoRA on {path} scales rows, where PEFT's scales columns")
    arrays = {f"{path}.lora_embedding_A": update.up.T, f"{path}.lora_embedding_B": update.down.T}
    return arrays | (_arrays_of(_HEAD, update, False, False) if is_tied else {})


def _inexpressible(reason: str) -> Error:
    return Error(
        f"Cannot export this run for PEFT: {reason}. Merge it with --format mlx --bits 16."
    )
