"""Training all weights with the lora command, and the memory that it accepts."""

import json
import re
import shutil
import sys
from pathlib import Path

import mlx.core as mx
import pytest
from finetuning import adapters, metrics, ours, refusal
from mlx.utils import tree_flatten
from scripts import ROOT, run
from support import active, assert_close

from mlx_nn_utils.commands.cli import main

mlx_lm = pytest.importorskip("mlx_lm")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:.make_train_step")]

CHOSEN = "Updating each block in the backward pass"


@pytest.fixture
def deep(flags, tmp_path):
    """Give the flags for a model whose weights matter more than its activations."""
    from benchmarks.language_models import save_random_llama

    (tmp_path / "deep").mkdir()
    save_random_llama(tmp_path / "deep", blocks=6, width=128, inner=384)
    more = "--model deep --num-layers -1 --batch-size 1 --max-seq-length 12 --iters 4"
    return [*flags, *more.split()]


def peak_of(work, monkeypatch):
    """Give the peak above what was resident, which no reset by ``work`` hides."""
    before, peaks, reset = active(), [], mx.reset_peak_memory
    reset()
    with monkeypatch.context() as patch:
        patch.setattr(
            mx, "reset_peak_memory", lambda: [peaks.append(mx.get_peak_memory()), reset()]
        )
        work()
    return max([*peaks, mx.get_peak_memory()]) - before


@pytest.mark.parametrize("accumulation", ["1", "2"])
@pytest.mark.parametrize("kind", ["lora", "full"])
def test_the_memory_of_mlx_lm_is_enough(kind, accumulation, deep, monkeypatch):
    from mlx_lm import lora

    deep += ["--fine-tune-type", kind, "--grad-accumulation-steps", accumulation]
    monkeypatch.setattr(sys, "argv", ["lora", *deep, "--adapter-path", "theirs"])
    theirs = peak_of(lora.main, monkeypatch)
    deep += ["--memory-budget", str(active() + theirs)]
    assert peak_of(lambda: main(["lora", *deep]), monkeypatch) <= theirs
    assert adapters("adapters").keys() == adapters("theirs").keys()


def test_a_budget_updates_in_backward_and_changes_no_bit(deep, capsys):
    deep += ["--fine-tune-type", "full", "--grad-accumulation-steps", "2"]
    roomy = ours(*deep, folder="roomy")
    assert CHOSEN not in capsys.readouterr().out
    deep += ["--memory-budget", str(active() + 22 * 10**6)]
    before = active()
    ours(*deep, "--iters", "2")
    assert CHOSEN in capsys.readouterr().out
    assert active() - before < 4096
    assert_close(ours(*deep, "--resume"), roomy, 0)
    assert CHOSEN in capsys.readouterr().out


def test_ranks_choose_alike(deep):
    deep += ["--fine-tune-type", "full", "--grad-accumulation-steps", "2", "--batch-size", "2"]
    deep += ["--optimizer", "sgd", "--learning-rate", "0.1", "--iters", "2"]
    command = "-m", "mlx_nn_utils", "lora", *deep, "--memory-budget", "15MB"
    assert CHOSEN in run(*command, cwd=".", ranks=2)
    assert_close(adapters("adapters"), ours(*deep, folder="alone"), 1e-4)


@pytest.mark.parametrize("budget", [10**7, 16_500_000], ids=["for the state", "for the rows"])
def test_a_refusal_says_what_8_bits_would_save(budget, deep, capsys):
    deep += ["--fine-tune-type", "full", "--optimizer", "adamw"]
    deep += ["--memory-budget", str(active() + budget)]
    saved = re.search(r"--optimizer adamw8bit would save ([\d.]+) MiB", refusal(capsys, *deep))
    assert float(saved[1]) == pytest.approx(6 * 13 * 128**2 * (8 - 2.125) / 2**20, abs=0.1)
    assert "8bit" not in refusal(capsys, *deep, "--optimizer", "sgd", "--memory-budget", "1MB")


def test_every_weight_trains_in_8_bits_and_resumes(flags, small):
    del flags[(place := flags.index("--num-layers")) : place + 2]
    more = "--fine-tune-type full --train-embeddings --optimizer adamw8bit --max-grad-norm 1"
    flags += [*more.split(), "--model", small("bfloat16"), "--dtype", "stored"]
    flags += ["--grad-accumulation-steps", "2", "--max-seq-length", "8", "--learning-rate", "1e-2"]
    whole = ours(*flags, "--iters", "4", folder="whole")
    base = dict(tree_flatten(mlx_lm.load(small("bfloat16"))[0].parameters()))
    assert [name for name, x in base.items() if (whole[name] == x).all()] == []
    ours(*flags, "--iters", "2")
    assert_close(ours(*flags, "--iters", "4", "--resume"), whole, 0)
    fewer = ours(*flags, "--iters", "2", "--num-layers", "1", folder="fewer")
    assert fewer.keys() == {name for name in base if not re.search(r"layers\.[01]\.", name)}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_weights_follow_the_run_with_master_weights(dtype, flags, small):
    def progress(*more):
        ours(*flags, *more)
        first, last = (line["val_loss"] for line in metrics() if "val_loss" in line)
        return first - last

    flags += ["--model", small(dtype), "--dtype", "stored", "--fine-tune-type", "full"]
    flags += ["--learning-rate", "1e-5", "--iters", "30", "--steps-per-eval", "99"]
    flags += ["--val-batches", "-1", "--max-seq-length", "16"]
    shutil.copy("train.jsonl", "valid.jsonl")
    assert progress() == pytest.approx(progress("--master-weights"), rel=0.05)


@pytest.mark.exhaustive
def test_smol_lm_learns_in_8_bits_and_mlx_lm_generates(smol_lm, tmp_path, capsys):
    text = "--train --fine-tune-type full --train-embeddings --optimizer adamw8bit --iters 8"
    text += " --max-grad-norm 1 --batch-size 1 --grad-accumulation-steps 2 --learning-rate 3e-5"
    data, folder = str(ROOT / "examples/data"), str(tmp_path)
    ours(*text.split(), "--train-on", "replies", "--model", smol_lm, "--data", data, folder=folder)
    first, last = map(float, re.findall(r"val loss ([\d.]+)", capsys.readouterr().out))
    assert last < first - 0.5
    model, tokenizer = mlx_lm.load(smol_lm, adapter_path=folder)
    question = json.loads(Path(data, "valid.jsonl").read_text().splitlines()[0])["messages"][:-1]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)
    assert mlx_lm.generate(model, tokenizer, prompt, max_tokens=8).strip()
