"""What earlier releases stored opens whole, and goes on as those releases went on.

``run-1-whole`` and ``adapters-1`` were written by the release bf0ccd9, and so were the files of
what comes next. ``dpo-1``, ``float16-1`` and ``weighted-1`` are from 5b09dfc.
``tiny-model`` is the random Llama that the adapters belong to.
"""

import json
import platform
import shutil
from pathlib import Path

import mlx.core as mx
import pytest
from finetuning import contents, metrics, ours, refusal, write
from mlx.optimizers import Adam
from ranks import on_ranks
from scripts import ROOT, run
from support import assert_close, scalar_model

from mlx_nn_utils import make_train_step

pytestmark = pytest.mark.slow

STORED = ROOT / "tests" / "stored"
IS_LIKE_THE_WRITER = (mx.__version__, platform.machine(), mx.default_device()) == (
    "0.32.5",
    "x86_64",
    mx.cpu,
)
"""Elsewhere sums are taken in another order."""


def noisy_loss(model, x):
    noise = mx.random.randint(-8, 8, x.shape).astype(x.dtype) / 64
    return ((model.a * model.b + model.c) * (x + noise)).astype(mx.float32).square().mean()


def build():
    values = {name: (mx.arange(4) + i) / 8 for i, name in enumerate("abc", 1)}
    model = scalar_model(**{name: x.astype(mx.float16) for name, x in values.items()})
    options = {"master_weights": True, "shard_state": True, "micro_batches": 2}
    return model, make_train_step(model, noisy_loss, Adam(1e-3), max_grad_norm=0.01, **options)


def train(group, model, step, numbers):
    for i in numbers:
        step(((mx.arange(12).reshape(3, 4) + i + group.rank()) % 5 / 4).astype(mx.float16))
        model.c = mx.clip(model.c, 0, 0.7)
    return model.parameters()


def resumed(group, folder):
    model, step = build()
    return train(group, model, step, range(step.load(folder), 40))


def test_a_saved_run_with_every_optional_part_resumes_to_the_same_bits():
    index = json.loads((STORED / "run-1-whole" / "saved-run.json").read_text())
    assert "optimizer1" in index["files"]
    assert all(index["optimizer"][part]["dict"] for part in ("masters", "writes"))
    assert index["optimizer"]["loss_scale"][1] > 0
    expected = mx.load(str(STORED / "run-1-whole-next.safetensors"))
    for weights in on_ranks(2, resumed, STORED / "run-1-whole"):
        assert_close(weights, expected, 0 if IS_LIKE_THE_WRITER else 2e-3)


def test_an_adapter_folder_resumes_to_the_same_bits(tmp_path, monkeypatch):
    pytest.importorskip("mlx_nn_utils.finetune")
    shutil.copytree(STORED / "adapters-1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LD_PRELOAD", raising=False)  # OpenBLAS rounds otherwise on each processor.
    flags = ["--model", STORED / "tiny-model", "-c", "options.yaml", "--resume", "--iters", 12]
    run("-m", "mlx_nn_utils", "lora", *flags, cwd=tmp_path)
    ours, expected = (mx.load(f"{name}.safetensors") for name in ("adapters/adapters", "next"))
    assert_close(ours, expected, 0 if IS_LIKE_THE_WRITER else 0.1)


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Give a function that copies a stored run here, and gives the flags that resume it."""
    pytest.importorskip("mlx_nn_utils.finetune")
    monkeypatch.chdir(tmp_path)

    def flags_of(name):
        shutil.copytree(STORED / name, tmp_path, dirs_exist_ok=True)
        weights = shutil.copytree(STORED / "tiny-model", tmp_path / "model") / "model.safetensors"
        if "float16" in name:
            source = mx.load(str(STORED / "tiny-model/model.safetensors"))
            mx.save_safetensors(str(weights), {k: x.astype(mx.float16) for k, x in source.items()})
        return ["--model", "model", "-c", "options.yaml", "--resume", "--iters", "8"]

    return flags_of


@pytest.mark.parametrize("name", ["dpo-1", "float16-1"])
def test_a_run_of_format_1_opens_and_goes_on_as_it_did(name, stored):
    from mlx_nn_utils.finetune import Run

    flags, lines = stored(name), metrics()
    opened = Run.open("adapters", model="model")
    assert opened.metrics == lines
    assert opened.evaluate(samples=0)["tuned"]["loss"] < lines[0]["val_loss"]
    assert_close(ours(*flags), mx.load("next.safetensors"), 2e-3)
    assert metrics()[: len(lines)] == lines
    assert ("best/adapters.safetensors" in contents()) == (name == "dpo-1")


def test_a_run_of_format_1_resumes_on_other_tokens_only_of_adjusted_rows(stored, capsys):
    flags, text = stored("weighted-1"), Path("data/train.jsonl").read_text()
    shutil.copytree("data", "other")
    for split in ("train", "valid"):
        write(f"other/{split}", [{"text": "Other rows."}] * 2)
    assert "--data has other tokens" in refusal(capsys, *flags, "--data", "other")
    ours(*flags)
    assert "Some rows give other tokens" in capsys.readouterr().out
    Path("data/train.jsonl").write_text(text.replace("again", "once more"))
    assert "--data has other tokens" in refusal(capsys, *flags)
