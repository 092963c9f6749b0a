"""A run is never lost, and never ends well with a wrong result."""

import datetime
import errno
import itertools
import json
import os
import shutil
from pathlib import Path

import mlx.core as mx
import pytest
from failing import Killed, failing_at
from finetuning import adapters, metrics, ours, refusal, write_data
from scripts import ROOT
from support import assert_close

from mlx_nn_utils.commands.cli import main

pytestmark = pytest.mark.slow

on_a_cpu = pytest.mark.skipif(mx.default_device() != mx.cpu, reason="a GPU computes as stored")


@pytest.mark.parametrize("error", [Killed(), OSError(errno.ENOSPC, "No space left")], ids=repr)
def test_after_a_failure_at_any_write_resuming_ends_on_the_same_files(
    error, flags, capsys, request
):
    is_exhaustive = request.config.getoption("exhaustive")
    flags += ["--max-seq-length", "4"]
    flags += ["--val-batches", "0", "--num-layers", "1", "--save-every", "1", "--iters"]
    ours(*flags, "1", folder="first")
    expected = ours(*flags, "2", folder="whole")
    for count in itertools.count(step=1 if isinstance(error, Killed) or is_exhaustive else 3):
        shutil.rmtree("adapters", ignore_errors=True)
        shutil.copytree("first", "adapters")
        with pytest.MonkeyPatch.context() as patch:
            failing_at(count, error, patch)
            try:
                status = main(["lora", *flags, "2", "--resume"])
            except Killed:
                status = None
        if status == 0:
            break
        if status is not None:
            (line,) = capsys.readouterr().err.splitlines()
            assert (status, "No space left" in line) == (2, True)
        assert adapters("adapters").keys() == expected.keys()
        assert_close(ours(*flags, "2", "--resume"), expected, 0)
        assert_close(mx.load("adapters/0000002_adapters.safetensors"), expected, 0)
        assert sorted(os.listdir("adapters")) == sorted(os.listdir("whole"))
    assert count > 15


def test_resuming_a_finished_run_writes_its_missing_adapters(flags):
    expected = ours(*flags)
    for file in Path("adapters").glob("adapter*"):
        file.unlink()
    assert_close(ours(*flags, "--resume"), expected, 0)
    assert json.loads(Path("adapters/adapter_config.json").read_text())["num_layers"] == 2


def nudged(folder, index):
    file = Path(shutil.copytree(folder, "other"), "model.safetensors")
    weights = mx.load(str(file))
    weights["model.layers.0.mlp.up_proj.weight"][index] += 1
    mx.eval(weights)
    mx.save_safetensors(str(file), weights)
    return "other"


def test_resuming_with_another_base_or_fewer_iterations_is_refused(flags, capsys):
    before = ours(*flags)
    flags += ["--resume", "--iters"]
    line = refusal(capsys, *flags, "9", "--model", nudged(flags[1], (5, 7)))
    assert "--model other has other weights" in line
    assert "--iters is 3, but the saved run has done 5" in refusal(capsys, *flags, "3")
    assert_close(adapters("adapters"), before, 0)


@pytest.mark.usefixtures("flags")
def test_a_run_of_an_earlier_release_refuses_another_base(capsys):
    shutil.copytree(ROOT / "tests/stored/adapters-1", ".", dirs_exist_ok=True)
    other = nudged(ROOT / "tests/stored/tiny-model", 0)
    assert "other weights" in refusal(capsys, "-c", "options.yaml", "--resume", "--model", other)


def test_full_on_a_float16_model_trains(flags, small, capsys):
    flags += ["--model", small("float16"), "--fine-tune-type", "full", "--dtype", "stored"]
    flags += ["--steps-per-eval", "99", "--val-batches", "-1"]
    ours(*flags, "--iters", "12")
    output = capsys.readouterr().out
    first, last = (float(line.split()[4][:-1]) for line in output.splitlines() if "val l" in line)
    assert last < first - 0.1
    assert ours(*flags, "--iters", "13", "--resume")["model.layers.2.mlp.up_proj.weight"].any()


@pytest.mark.parametrize("rate", ["0", "1e-30"])
def test_a_run_that_changes_nothing_fails_and_leaves_the_old_adapters(rate, flags, capsys):
    flags += ["--fine-tune-type", "full"]
    before = ours(*flags)
    assert "No update changed a weight" in refusal(
        capsys, *flags, "--learning-rate", rate, "--overwrite"
    )
    assert_close(adapters("adapters"), before, 0)


@on_a_cpu
def test_a_cpu_computes_in_float32_and_a_resumed_run_keeps_what_it_had(flags, small, capsys):
    from mlx_lm import convert

    flags += ["--model", small("bfloat16"), "--val-batches", "0"]
    convert(small("bfloat16"), "wide", dtype="float32")
    wide = ours(*flags, "--model", "wide")
    assert "Computing in float32" not in capsys.readouterr().out
    assert_close(ours(*flags), wide, 0)
    assert "Computing in float32" in capsys.readouterr().out
    stored = ours(*flags, "--dtype", "stored")
    assert any((stored[name] != wide[name]).any() for name in wide)
    ours(*flags, "--dtype", "stored", "--iters", "2")
    assert "--dtype was 'stored'" in refusal(capsys, *flags, "--resume", "--dtype", "float32")
    assert_close(ours(*flags, "--resume"), stored, 0)


@on_a_cpu
def test_without_room_for_float32_it_computes_as_stored(flags, small, capsys):
    flags += ["--model", small("bfloat16"), "--fine-tune-type", "full", "--num-layers", "-1"]
    flags += ["--max-seq-length", "4", "--memory-budget"]
    line = refusal(capsys, *flags, f"{mx.get_active_memory() + 1_550_000}", "--dtype", "float32")
    assert "--memory-budget" in line
    weights = ours(*flags, f"{mx.get_active_memory() + 1_550_000}")
    assert {weight.dtype for weight in weights.values()} == {mx.bfloat16}


def test_a_longer_run_goes_on_from_before_the_smaller_last_update(flags):
    flags += ["--grad-accumulation-steps", "2", "--steps-per-report", "2"]
    whole, short = ours(*flags, "--iters", "6", folder="whole"), ours(*flags, "--iters", "3")
    assert_close(ours(*flags, "--iters", "3", "--resume"), short, 0)
    assert_close(ours(*flags, "--iters", "6", "--resume"), whole, 0)
    resumed, expected = ([m.get("val_loss") for m in metrics(f)] for f in ("adapters", "whole"))
    assert resumed == expected


@pytest.mark.parametrize("more", [[], ["--mlx-lm-batches"]], ids=["ours", "mlx-lm's"])
def test_a_run_keeps_its_date(more, flags, monkeypatch):
    write_data("chat")
    file = Path(shutil.copytree(flags[1], "dated"), "tokenizer_config.json")
    settings = json.loads(file.read_text())
    settings["chat_template"] = "{{ strftime_now('%d %b %Y') }}" + settings["chat_template"]
    file.write_text(json.dumps(settings))
    flags += ["--model", "dated", *more]
    today = ours(*flags, folder="today")
    with monkeypatch.context() as patch:
        patch.setattr("mlx_nn_utils.finetune.trainer.today", lambda: datetime.date(2024, 7, 26))
        then = ours(*flags, folder="then")
        ours(*flags, "--iters", "2")
    assert any((today[name] != then[name]).any() for name in then)
    assert_close(ours(*flags, "--resume"), then, 0)
