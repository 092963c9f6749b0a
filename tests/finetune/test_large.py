"""Models that are larger than the budget, and the estimate of a run against the run."""

import gc
import json
import re
import shutil
from pathlib import Path

import mlx.core as mx
import pytest
from finetuning import WORDS, losses_of_tests, ours, refusal
from scripts import ROOT
from support import assert_close

from mlx_nn_utils.commands.cli import main

mlx_lm = pytest.importorskip("mlx_lm")
pytest.importorskip("mlx_nn_utils.finetune")
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """Give the folders of a Llama of 28 blocks, in float32, bfloat16 and four bits."""
    from benchmarks.language_models import save_random_llama

    root = tmp_path_factory.mktemp("deep")
    (root / "float32").mkdir()
    save_random_llama(root / "float32", blocks=28, width=128, inner=512, vocabulary=1024)
    mlx_lm.convert(str(root / "float32"), root / "bfloat16", dtype="bfloat16")
    mlx_lm.convert(str(root / "float32"), root / "quantized", quantize=True, dtype="float32")
    return root


@pytest.fixture
def flags(deep, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.jsonl").write_text((json.dumps({"text": " ".join(WORDS)}) + "\n") * 2)
    text = "--data . --train --iters 2 --batch-size 1 --num-layers 3 --max-seq-length 17"
    return ["--model", str(deep / "float32"), *text.split(), "--learning-rate", "1e-2"]


def resident():
    gc.collect()
    gc.collect()
    mx.reset_peak_memory()
    return mx.get_active_memory()


def test_a_quarter_of_the_weights_gives_the_adapters_of_the_run_in_memory(flags, deep, capsys):
    flags += ["--model", str(shutil.copytree(deep / "bfloat16", "model")), "--optimizer", "sgd"]
    expected = ours(*flags, folder="whole")
    size = 2 * Path("model/model.safetensors").stat().st_size
    budget = resident() + size // (4 if mx.default_device() == mx.cpu else 8)
    flags += ["--memory-budget", str(budget)]
    capsys.readouterr()
    ours(*flags, "--iters", "1")
    output = capsys.readouterr().out
    assert re.search(r"Reads about [\d.]+ MiB from disk for each step", output)
    assert float(re.search(r"peak memory ([\d.]+) GB", output)[1]) <= round(budget / 1e9, 3)
    assert_close(ours(*flags, "--resume"), expected, 1e-4)


def test_a_file_that_changes_during_the_run_is_one_line(flags, deep, capsys):
    from mlx_nn_utils.finetune import events

    def touch(event):
        if isinstance(event, events.Trained):
            Path("model/model.safetensors").touch()

    flags += ["--model", str(shutil.copytree(deep / "float32", "model")), "--num-layers", "1"]
    flags += ["--steps-per-report", "1", "--memory-budget", str(resident() + 8 * 10**6)]
    with events.listening([touch]):
        assert re.search("model.safetensors has been changed.*--resume", refusal(capsys, *flags))


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("float32", "--max-seq-length 129 --num-layers 12"),
        ("quantized", "--batch-size 2"),
        ("bfloat16", "--fine-tune-type full --num-layers 8"),
        ("float32", "--memory-budget 16MB"),
    ],
)
def test_the_estimate_needs_no_weights_and_is_near_the_peak(name, more, flags, deep, capsys):
    shutil.copytree(deep / name, "bare", ignore=shutil.ignore_patterns("model*"))
    config = json.loads(Path("bare/config.json").read_text())
    dtype = {"torch_dtype": "bfloat16" if name == "bfloat16" else "float32"}
    Path("bare/config.json").write_text(json.dumps(config | dtype))
    flags += more.split()
    assert main(["lora", *flags, "--model", "bare", "--dry-run"]) == 0
    output = capsys.readouterr().out
    assert re.search(r"least budget .* --memory-budget \d+MB", output)
    estimate = float(re.search(r"^Estimated peak memory: (\d+\.\d{3}) GB$", output, re.M)[1])
    before = resident()
    budget = ["--memory-budget", str(before + 16 * 10**6)] * ("budget" in more)
    ours(*flags, "--model", str(deep / name), *budget)
    peak = float(re.findall(r"peak memory ([\d.]+) GB", capsys.readouterr().out)[-1])
    assert estimate == pytest.approx(peak - before / 1e9, rel=0.15, abs=0.0015)


def test_a_dry_run_of_70_billion_weights_takes_little_memory(flags, capsys):
    shutil.copytree(
        ROOT / "tests/stored/tiny-model", "bare", ignore=shutil.ignore_patterns("model*")
    )
    config = json.loads(Path("bare/config.json").read_text())
    config |= {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    config |= {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256}
    config |= {"tie_word_embeddings": False, "torch_dtype": "bfloat16"}
    config["quantization"] = {"bits": 4, "group_size": 64}
    Path("bare/config.json").write_text(json.dumps(config))
    before = resident()
    flags += ["--model", "bare", "--max-seq-length", "512", "--memory-budget", "11GB"]
    assert main(["lora", *flags, "--dry-run"]) == 0
    assert mx.get_peak_memory() - before < 2**24
    output = capsys.readouterr().out
    in_memory, on_disk = map(int, re.findall(r"--memory-budget (\d+)MB", output))
    assert on_disk < 4000 < 70.55e3 * 4.5 / 8 < in_memory < 43000
    assert 9 < float(re.search(r"Estimated peak memory: ([\d.]+) GB", output)[1]) <= 11


def test_long_test_rows_keep_to_the_budget_and_the_dry_run_counts_them(flags, capsys):
    Path("train.jsonl").write_text('{"text": "Short."}\n' * 2)
    Path("test.jsonl").write_text((json.dumps({"text": " ".join(WORDS * 2)}) + "\n") * 2)
    flags += ["--max-seq-length", "600", "--batch-size", "2", "--iters", "1"]

    def estimate(*more):
        assert main(["lora", *flags, "--dry-run", *more]) == 0
        return float(re.search(r"Estimated peak memory: ([\d.]+)", capsys.readouterr().out)[1])

    assert estimate("--test") > estimate() + 0.005
    ours(*flags, "--test")
    budget = resident() + 36 * 10**6
    assert main(["lora", "--test", "--memory-budget", str(budget)]) == 0
    assert mx.get_peak_memory() <= budget
    roomy, tight = losses_of_tests(capsys)
    assert tight == roomy


def test_eval_keeps_to_a_budget_below_the_weights(flags, deep, monkeypatch):
    from mlx_nn_utils.finetune import Run

    monkeypatch.setattr("mlx_nn_utils.finetune.evaluation.comparing._SPARE_TOKENS", 0)
    rows = [{"prompt": word, "completion": "a"} for word in WORDS[:3]]
    ours(*flags, "--max-seq-length", "64", "--iters", "1")
    expected = Run.open("adapters").evaluate(rows, samples=0)
    size = (deep / "float32/model.safetensors").stat().st_size
    budget = resident() + size * 3 // 4
    found = Run.open("adapters", memory_budget=budget).evaluate(rows, samples=0)
    assert mx.get_peak_memory() <= budget
    assert found["tuned"] == pytest.approx(expected["tuned"], abs=1e-4)
