"""A model as the folder that ``mlx_lm.load`` reads."""

import json
import shutil
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm import utils

from ..._mlx.reads import on_read_stream
from ...training.checkpoints.storage import write_arrays
from ..errors import refusing
from .planning import Container, MergePlan
from .storage import Arrays

CONTAINER = Container(bits=(2, 3, 4, 5, 6, 8, 16, 32), half=mx.bfloat16, group_size=64)

TOKENIZER_FILES = (
    *("tokenizer*.json", "tokenizer.model*", "*tiktoken", "tiktoken.model", "tekken.json"),
    *("vocab.json", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.*", "generation_config.json"),
)
_SHARD_BYTES = 2**25
"""A file is written once its blocks have this size, or a part of the budget that is smaller."""


def write_weights(folder: Path, blocks: Iterable[Arrays], budget: int) -> None:
    """Write the files of weights and their index, in the place of any that are there."""
    for old in folder.glob("model*"):
        old.unlink()
    shards: list[list[str]] = []
    waiting: Arrays = {}
    total = 0

    def write() -> None:
        write_arrays(folder / f"model-{len(shards)}.safetensors", waiting, {"format": "mlx"})
        shards.append(list(waiting))
        waiting.clear()

    for arrays in blocks:
        waiting |= arrays
        total += sum(array.nbytes for array in arrays.values())
        if sum(array.nbytes for array in waiting.values()) >= min(_SHARD_BYTES, budget / 16):
            write()
    if waiting:
        write()
    places: dict[str, str] = {}
    for index, names in enumerate(shards):
        part = f"-{index + 1:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        file = (folder / f"model-{index}.safetensors").rename(folder / f"model{part}.safetensors")
        places |= dict.fromkeys(names, file.name)
    index_file = {"metadata": {"total_size": total}, "weight_map": dict(sorted(places.items()))}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index_file, indent=4))


def config_for(base: Path, plan: MergePlan) -> dict[str, Any]:
    """Give the base's config.json, with the quantization and the dtype of the plan."""
    config: dict[str, Any] = utils.load_config(base)
    if not any("vision_tower" in name for name in plan.dtypes):  # mlx-lm has left it out.
        config.pop("vision_config", None)
    for settings in (config, config.get("text_config", {})):
        for key in ("quantization", "quantization_config", "quantize_activations"):
            settings.pop(key, None)
        for key in settings.keys() & {"dtype", "torch_dtype"} if plan.usual.is_dense else ():
            settings[key] = str(plan.usual.dtype).rpartition(".")[2]
    if packed := {p: s.settings for p, s in plan.storages.items() if not s.is_dense}:
        usual = dict(Counter(tuple(s.items()) for s in packed.values()).most_common(1)[0][0])
        config["quantization"] = usual | {path: s for path, s in packed.items() if s != usual}
    return config


def load_draft(folder: Path, config: dict[str, Any], trust_remote_code: bool) -> nn.Module:
    """Load the weights lazily, as mlx-lm will. The folder gets its config.json only at the end."""
    (blank := folder / "config.json").write_text("{}")
    try:
        with on_read_stream(), refusing("mlx-lm cannot read the merged model", ValueError):
            loaded = utils.load_model(
                folder, lazy=True, model_config=dict(config), trust_remote_code=trust_remote_code
            )
    finally:
        blank.unlink()
    return loaded[0]


def copy_tokenizer(base: Path, folder: Path) -> None:
    """Copy the tokenizer with its templates and stop tokens, the model's code and its license."""
    for pattern in (*TOKENIZER_FILES, "additional_chat_templates/*.jinja", "*.py", "LICENSE*"):
        for file in filter(Path.is_file, base.glob(pattern)):
            (copy := folder / file.relative_to(base)).parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)


def write_config(folder: Path, config: dict[str, Any]) -> None:
    """Make the folder a model."""
    utils.save_config(dict(config), folder / "config.json", keep_vision_config=True)
