"""Small runs to export, and the plain ways to judge the result."""

import json
import shutil
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from language_models import _COMMON, KINDS
from mlx.utils import tree_flatten
from scripts import ROOT

gguf = pytest.importorskip("gguf")
utils = pytest.importorskip("mlx_lm.utils")
finetune = pytest.importorskip("mlx_nn_utils.finetune", exc_type=ImportError)

WORDS = (ROOT / "LICENSE").read_text().split()
SETTINGS = _COMMON | {
    "vocab_size": 384,
    "hidden_size": 64,
    "intermediate_size": 128,
    "head_dim": 16,
}


def save_base(kind="tied", bits=4, dtype=mx.bfloat16, mode="affine", spared=None, **changes):
    """Write a random model to base/. ``spared`` gives some layers other settings, by their name."""
    family, settings = KINDS.get(kind, (kind, {}))
    config = {"model_type": family, **SETTINGS, **settings, "eos_token_id": 2, **changes}
    model_class, args_class = utils._get_classes(config)
    mx.random.seed(0)
    model = model_class(args_class.from_dict(config))
    vectors = [(name, x) for name, x in tree_flatten(model.parameters()) if x.ndim == 1]
    model.load_weights([(n, x + 0.1 * mx.random.normal(x.shape)) for n, x in vectors], strict=False)
    model.set_dtype(dtype)
    if bits:

        def settings_of(path, _):
            return (spared or {}).get(path.rpartition(".")[2], True)

        config = utils.quantize_model(model, config, None, bits, mode, False, settings_of)[1]
    utils.save_model("base", model)
    utils.save_config(config, "base/config.json")
    for file in (ROOT / "tests/stored/tiny-model").glob("tokenizer*"):
        shutil.copy(file, "base")


def save_run(size=0.003, kind="lora", keys=None, blocks=1, base="base"):
    """Write adapters/ as mlx_lm.lora does, and data/. A weight's update is about ``size``."""
    from mlx_lm.tuner.utils import linear_to_lora_layers

    model = utils.load_model(Path(base))[0].freeze()
    lora = {"rank": 4, "scale": 10.0, "dropout": 0.0} | ({"keys": keys} if keys else {})
    mx.random.seed(1)
    if kind == "full":
        model.layers[-1].unfreeze().set_dtype(mx.float32)
    else:
        linear_to_lora_layers(model, blocks, lora, kind == "dora")
    trained = {
        name: x + size * mx.random.normal(x.shape) * (not name.endswith("lora_a"))
        for name, x in tree_flatten(model.trainable_parameters())
    }
    for folder in ("adapters", "data"):
        Path(folder).mkdir(exist_ok=True)
    mx.save_safetensors("adapters/adapters.safetensors", trained)
    options = {"model": base, "data": "data", "fine_tune_type": kind, "num_layers": blocks}
    Path("adapters/adapter_config.json").write_text(json.dumps(options | {"lora_parameters": lora}))
    for split, starts in {"train": range(0, 48, 4), "valid": range(2, 48, 16)}.items():
        lines = [json.dumps({"text": text(start)}) + "\n" for start in starts]
        Path(f"data/{split}.jsonl").write_text("".join(lines))


def text(start):
    return " ".join(WORDS[start : start + 8 + start % 5])


def export(to="out", *args, notes=None, **options):
    def take(event):
        if notes is not None and isinstance(event, finetune.events.Noted):
            notes.append(event.text)

    return finetune.Run.open("adapters").export(to, *args, callbacks=[take], **options)


def loaded(folder, adapters=None):
    """Load with mlx-lm alone, to compute in float32."""
    model = utils.load(str(folder), adapter_path=adapters)[0]
    model.set_dtype(mx.float32)
    return utils.dequantize_model(model)


def valid_rows():
    tokenizer = utils.load_tokenizer("base")
    return [mx.array([[*tokenizer.encode(text(start)), 2]]) for start in range(2, 48, 16)]


def log_probs(model):
    return mx.concatenate([nn.log_softmax(model(row[:, :-1])[0]) for row in valid_rows()])


def kept_by(model):
    tuned = log_probs(loaded("base", "adapters"))
    lost, moved = ((tuned.exp() * (tuned - log_probs(m))).sum() for m in (model, loaded("base")))
    return 1 - float(lost / moved)


def model_in(path):
    """Put a file's weights into mlx-lm's Qwen2, whose rows llama.cpp does not reorder."""
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    names, model = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, 2), loaded("base")
    kinds = {name: tensor.tensor_type.name for name, tensor in tensors.items()}
    for name, _ in tree_flatten(model.parameters()):
        tensor = tensors.pop(names.get_name(name, try_suffixes=(".weight", ".bias")))
        values = np.array(gguf.dequantize(tensor.data, tensor.tensor_type))
        model.load_weights([(name, mx.array(values))], strict=False)
    assert not tensors
    return model, kinds


def weights_in(folder):
    return {n: x for file in Path(folder).glob("*.safetensors") for n, x in mx.load(file).items()}


def layouts(folder):
    return {name: (x.shape, x.dtype) for name, x in weights_in(folder).items()}


def files_in(folder="."):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}
