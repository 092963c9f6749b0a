"""What a merge into 4 bits keeps, beside mlx_lm.fuse and stochastic rounding; and what it takes."""

import itertools
import json
import random
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm import utils

from examples.smol_lm import download
from mlx_nn_utils import finetune

from .language_models import random_llama, with_lora
from .measure import Figure

_MIB = 2**20
_FOUR_BITS = {"group_size": 64, "bits": 4}
_ITEMS = "printer laptop router phone camera monitor keyboard tablet speaker scanner"
_QUEUES = {
    "will not start": "REPAIR",
    "was billed twice": "BILLING",
    "has not arrived": "SHIPPING",
    "is making noise": "REPAIR",
    "came with the wrong invoice": "BILLING",
    "went to the wrong address": "SHIPPING",
}

Texts = list[tuple[list[int], int]]
"""Tokens, and the place of the first target."""


def run(rounds: int) -> Iterator[Figure]:
    for measure in (accuracy, size):
        with tempfile.TemporaryDirectory() as folder:
            yield from measure(Path(folder))


def accuracy(folder: Path) -> Iterator[Figure]:
    """Teach a 4-bit SmolLM2 to route tickets. The test rows are new to the export too."""
    rows = _write_tickets(folder)
    tokenizer = _save_in_four_bits(folder / "base", folder / "widened")
    options = {"iters": 24, "batch_size": 2, "num_layers": 8, "learning_rate": 3e-5}
    places = {"model": folder / "widened", "data": folder, "adapter_path": folder / "adapters"}
    finetune.train(finetune.Config(**options, **places, train_on="replies"))
    adapters, base, to = (folder / name for name in ("adapters", "base", "ours"))
    finetune.Run.open(adapters, model=str(base)).export(to, bits=4)
    render = tokenizer.apply_chat_template
    task = [(render(row), len(render(row[:-1], add_generation_prompt=True))) for row in rows]
    prose = [(tokenizer.encode(topics[name])[:128], 1) for name in ("objects", "execmodel", "with")]
    tuned: Any = _widened(utils.load(str(base), adapter_path=str(adapters))[0])
    truth = _log_probs(tuned, task), _log_probs(tuned, prose)

    def divergences(model: Any) -> list[list[float]]:
        found = [_log_probs(_widened(model), texts) for texts in (task, prose)]
        pairs = zip(truth, found, strict=True)
        return [[float((p.exp() * (p - q)).sum(-1).mean())] for p, q in pairs]

    untrained = divergences(utils.load(str(base))[0])
    results = {
        "export": divergences(utils.load(str(to))[0]),
        "stochastic rounding": divergences(_merged(base, adapters, _stochastically)),
        "mlx_lm.fuse": divergences(_merged(base, adapters, lambda layer: layer.fuse())),
    }
    for name, (lost, _) in results.items():
        what = f"{name}: KL from the tuned model on test rows"
        yield Figure(what, "", lost, "the base", untrained[0], 0.01 if name == "export" else None)
    for name, target in (("stochastic rounding", 0.5), ("mlx_lm.fuse", None)):
        what = "export: KL from the tuned model on unrelated prose"
        yield Figure(what, "", results["export"][1], name, results[name][1], target)


def size(folder: Path) -> Iterator[Figure]:
    """Export random Llamas with adapters in the last quarter of their blocks."""
    _write_tickets(folder, train=4, valid=1)
    seconds = {}
    for blocks in (8, 32):
        (place := folder / str(blocks)).mkdir()
        weights = _save_random_run(place, blocks) / _MIB
        run = finetune.Run.open(place / "adapters", data=str(folder))
        mx.clear_cache()
        mx.reset_peak_memory()
        began = time.process_time()
        run.export(place / "ours", bits=4)
        seconds[blocks] = [(time.process_time() - began) / blocks]
    peak = [mx.get_peak_memory() / _MIB]
    yield Figure("32 blocks: MLX's total peak", "MiB", peak, "the weights", [weights], 0.25)
    yield Figure("32 blocks: CPU time for each", "s", seconds[32], "8 blocks", seconds[8], 1.2)


def _write_tickets(folder: Path, train: int = 24, valid: int = 12) -> list[Any]:
    """Write the training and validation rows, and give the others."""
    rows = [
        [
            {"role": "system", "content": "Route it."},
            {"role": "user", "content": f"My {item} {fault}."},
            {"role": "assistant", "content": f"queue={_QUEUES[fault]}; item={item.upper()}"},
        ]
        for item, fault in itertools.product(_ITEMS.split(), _QUEUES)
    ]
    random.Random(0).shuffle(rows)
    for split, part in {"train": rows[:train], "valid": rows[train : train + valid]}.items():
        lines = [json.dumps({"messages": row}) + "\n" for row in part]
        (folder / f"{split}.jsonl").write_text("".join(lines))
    return rows[train + valid :]


def _save_in_four_bits(base: Path, widened: Path) -> Any:
    """Also save the same values in float32, on which a CPU trains twenty times as fast."""
    loaded: Any = utils.load(download(), return_config=True)
    model, tokenizer, config = loaded
    nn.quantize(model, 64, 4)
    utils.save(base, download(), model, tokenizer, config | {"quantization": _FOUR_BITS}, False)
    utils.save(widened, download(), _widened(model), tokenizer, config)
    return tokenizer


def _widened(model: Any) -> Any:
    model.set_dtype(mx.float32)
    return utils.dequantize_model(model)


def _log_probs(model: Any, texts: Texts) -> mx.array:
    parts = []
    for tokens, first in texts:
        parts.append(nn.log_softmax(model(mx.array([tokens[:-1]]))[0, first - 1 :]))
        mx.eval(parts[-1])
    return mx.concatenate(parts)


def _merged(base: Path, adapters: Path, merge: Callable[[Any], Any]) -> Any:
    model = utils.load(str(base), adapter_path=str(adapters))[0]
    mx.random.seed(0)
    layers = [(path, merge(layer)) for path, layer in model.named_modules() if "lora_a" in layer]
    return model.update_modules(tree_unflatten(layers))


def _stochastically(adapter: Any) -> Any:
    """Keep the grid, and move each code up or down by chance, as unsloth-zoo does."""
    layer = adapter.linear
    ones, shifts = mx.ones(layer.scales.shape), mx.arange(0, 32, 4, dtype=mx.uint32)
    codes = mx.dequantize(layer.weight, ones, 0 * ones, 64, 4)
    update = adapter.scale * (adapter.lora_a @ adapter.lora_b).T
    codes += update / mx.repeat(layer.scales, 64, axis=1) + mx.random.uniform(shape=codes.shape)
    found = mx.clip(mx.floor(codes), 0, 15).astype(mx.uint32)
    layer.weight = (found.reshape(len(found), -1, 8) << shifts).sum(-1)
    return layer


def _save_random_run(folder: Path, blocks: int) -> int:
    """Save a model and adapters for it, and give the model's bytes. Its blocks are all alike."""
    model = random_llama(blocks, width=2048, inner=8192, vocabulary=32000)
    model.set_dtype(mx.bfloat16)
    nn.quantize(model, 64, 4)
    for block in model.layers:
        block.update(model.layers[0].parameters())
    utils.save_model(folder / "base", model)
    config = {name: value for name, value in asdict(model.args).items() if value is not None}
    utils.save_config(config | {"quantization": _FOUR_BITS}, folder / "base/config.json")
    for file in (Path(__file__).parents[1] / "tests/stored/tiny-model").glob("tokenizer*"):
        shutil.copy(file, folder / "base")
    adapted = blocks // 4
    del model.layers[:-adapted]
    (adapters := folder / "adapters").mkdir()
    layers: list[Any] = [block.trainable_parameters() for block in with_lora(model).layers]
    trained: Any = {"model": {"layers": [{}] * (blocks - adapted) + layers}}
    mx.save_safetensors(str(adapters / "adapters.safetensors"), dict(tree_flatten(trained)))
    lora = {"rank": 8, "scale": 20.0, "dropout": 0.0}
    options = {"model": str(folder / "base"), "num_layers": adapted, "lora_parameters": lora}
    (adapters / "adapter_config.json").write_text(json.dumps(options))
    return sum(file.stat().st_size for file in (folder / "base").glob("*.safetensors"))
