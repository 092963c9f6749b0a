"""The lora command, beside the real mlx_lm.lora."""

import codecs
import json
import re
import shutil
import signal
import sys

import mlx.core as mx
import pytest
from finetuning import WORDS, YAML, adapters, ours, refusal, write_data
from scripts import run
from support import assert_close

from mlx_nn_utils.commands.cli import main

mlx_lm = pytest.importorskip("mlx_lm")
events = pytest.importorskip("mlx_nn_utils.finetune").events
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:.make_train_step")]


def theirs(flags, monkeypatch):
    from mlx_lm import lora

    monkeypatch.setattr(sys, "argv", ["lora", *flags, "--adapter-path", "theirs"])
    lora.main()
    return adapters("theirs")


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("chat", "--mask-prompt -c options.yaml"),
        ("text", "--fine-tune-type dora --optimizer sgd --max-seq-length 20"),
        ("completions", "--fine-tune-type full --optimizer sgd --num-layers -1"),
        ("text", "--optimizer sgd --model quantized"),
    ],
)
def test_the_run_is_that_of_mlx_lm(kind, more, flags, tmp_path, monkeypatch, capsys):
    write_data(kind)
    (tmp_path / "options.yaml").write_text(YAML)
    if "quantized" in more:
        mlx_lm.convert(flags[1], "quantized", quantize=True, q_group_size=32, dtype="float32")
    flags = [*flags, *more.split(), "--test", "--save-every", "4"]
    assert_close(ours(*flags, "--mlx-lm-batches"), theirs(flags, monkeypatch), 1e-4)
    first, second = re.findall(r"Test loss ([\d.]+),", capsys.readouterr().out)
    assert float(first) == pytest.approx(float(second), abs=2e-3)
    numbered = (mx.load(f"{name}/0000004_adapters.safetensors") for name in ("adapters", "theirs"))
    assert_close(*numbered, 1e-4)


def test_mlx_lm_generates_from_the_adapters_and_fuses_them(flags, capsys, monkeypatch):
    from mlx_lm import fuse

    ours(*flags, "--iters", "20", "--learning-rate", "1e-2")
    monkeypatch.setattr(sys, "argv", ["fuse", *flags[:2], "--save-path", "fused"])
    fuse.main()
    texts = [
        mlx_lm.generate(*mlx_lm.load(folder, adapter_path=path), "Permission is", max_tokens=6)
        for folder, path in ((flags[1], None), (flags[1], "adapters"), ("fused", None))
    ]
    assert texts[0] != texts[1] == texts[2]
    shutil.copy("train.jsonl", "test.jsonl")
    for path in ("", "adapters"):
        assert main(["lora", *flags[:4], "--test", "--adapter-path", path]) == 0
    bare, tuned = map(float, re.findall(r"Test loss ([\d.]+),", capsys.readouterr().out))
    assert tuned < 0.9 * bare


def test_accumulation_is_weighted_by_tokens(flags):
    flags += ["--optimizer", "sgd", "--learning-rate", "0.1"]
    whole = ours(*flags, "--batch-size", "3", "--grad-accumulation-steps", "2", "--iters", "4")
    assert_close(ours(*flags, "--grad-accumulation-steps", "3", "--iters", "6"), whole, 1e-4)


@pytest.mark.parametrize(
    ("more", "number"),
    [
        ("--grad-accumulation-steps 3 --keep-best", signal.SIGINT),
        ("--update-in-backward --mlx-lm-batches", signal.SIGHUP),
    ],
)
def test_a_signal_saves_and_resuming_ends_on_the_same_bits(more, number, flags, tmp_path, capsys):
    (tmp_path / "options.yaml").write_text(YAML.replace("dropout: 0.0", "dropout: 0.2"))
    flags += [*more.split(), "--iters", "8", "-c", "options.yaml", "--master-weights"]
    expected = ours(*flags, folder="whole")

    def interrupting(event):
        if isinstance(event, events.Validated) and event.iteration == 4:
            signal.raise_signal(number)

    with events.listening([interrupting]):
        assert main(["lora", *flags]) == 130
    assert adapters("adapters").keys() == expected.keys()
    assert main(["lora", *flags, "--resume", "--seed", "4"]) == 2
    assert "--seed was 3" in capsys.readouterr().err
    assert_close(ours(*flags, "--resume"), expected, 0)


def test_two_ranks_end_on_the_adapters_of_one(flags):
    flags += ["--optimizer", "sgd", "--learning-rate", "0.1"]
    output = run("-m", "mlx_nn_utils", "lora", *flags, "--shard-state", cwd=".", ranks=2)
    assert len(re.findall(r"Iter 5: train loss .* tokens/s, peak memory", output)) == 1
    assert_close(adapters("adapters"), ours(*flags, folder="alone"), 1e-4)


def test_a_tight_budget_streams_and_holds(flags, tmp_path, monkeypatch):
    monkeypatch.setenv("MLX_DISABLE_COMPILE", "1")
    (tmp_path / "train.jsonl").write_text(json.dumps({"text": " ".join(WORDS)}))
    flags += ["--batch-size", "1", "--iters", "1", "--val-batches", "0", "--optimizer", "sgd"]
    command = "-m", "mlx_nn_utils", "lora", *flags, "--memory-budget"
    refusal = run(*command, "4MB", cwd=".", status=2)
    least = int(re.search(r"need --memory-budget (\d+)MB", refusal)[1])
    output = run(*command, f"{least}MB", cwd=".")
    assert "Blocks: streamed" in output
    assert float(re.search(r"peak memory ([\d.]+) GB", output)[1]) <= least / 1000 < 0.03
    assert_close(adapters("adapters"), ours(*flags, folder="roomy"), 1e-4)


def test_files_as_people_save_them(flags, tmp_path):
    (tmp_path / "options.yaml").write_text(YAML)
    flags += ["--iters", "2", "-c", "options.yaml"]
    clean = ours(*flags)
    for file in (tmp_path / "options.yaml", tmp_path / "train.jsonl"):
        file.write_bytes(codecs.BOM_UTF8 + file.read_bytes().replace(b"\n", b"\r\n \r\n"))
    assert_close(ours(*flags), clean, 0)


def test_a_bad_row_is_named_before_the_weights_are_read(flags, capsys):
    shutil.copytree(flags[1], "bare", ignore=shutil.ignore_patterns("model*"))
    with open("test.jsonl", "a") as file:
        file.write('\n{"text": "a",}\n')
    line = refusal(capsys, *flags, "--model", "bare", "--test")
    assert "test.jsonl, line 6: not JSON at column" in line


def test_rows_without_a_target_are_counted(flags, capsys):
    write_data("chat")
    with open("train.jsonl", "a") as file:
        long = [{"role": "user", "content": " ".join(WORDS)}, {"role": "assistant", "content": "a"}]
        file.write(2 * (json.dumps({"messages": long}) + "\n"))
    weights = ours(*flags, "--mask-prompt", "--max-seq-length", "99")
    assert (
        "truncates 2 of the 8 train rows, and leaves 2 without a target" in capsys.readouterr().out
    )
    assert all(mx.isfinite(x).all() for x in weights.values())


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--memory-budget 6", "such as 6GB"),
        ("--memory-budget 500KB", "The weights and the optimizer's state take"),
        ("--num-layers 9", "the model has 3"),
        ("--batch-size 5 --mlx-lm-batches", "valid set has 4 rows"),
        ("--mask-prompt", "Leave --mask-prompt out"),
        ("--report-to nobody", "--report-to nobody"),
        ("--resume", "holds no saved run"),
        ("--data train.jsonl --test", "needs a folder"),
        ("--epochs 2", "Leave one out"),
        ("--mask-prompt --train-on all", "means --train-on last"),
        ("--train-on replies --mlx-lm-batches", "have no --train-on replies"),
        ("-c train.jsonl", "Cannot read --config"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(more, message, flags, tmp_path, capsys):
    assert main(["lora", *flags, *more.split()]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "adapters").exists()


def test_adapters_that_do_not_fit_or_train_nothing_leave_the_old_ones(flags, tmp_path, capsys):
    before = ours(*flags, "--iters", "1")
    shutil.copytree("adapters", "start")
    for text, more, message in (
        (
            YAML,
            ["--overwrite", "--resume-adapter-file", "start/adapters.safetensors"],
            "that made it",
        ),
        (
            YAML.replace("self_attn.q_proj, mlp.up_proj", "q_proj"),
            ["--overwrite"],
            "mean self_attn.q_proj?",
        ),
        (YAML.replace("warmup", "warmup_steps"), ["--resume"], "lr_schedule.warmup_steps"),
        ("iters: many", [], "iters cannot be 'many'"),
    ):
        (tmp_path / "options.yaml").write_text(text)
        assert main(["lora", *flags, "-c", "options.yaml", *more]) == 2
        assert message in "".join(capsys.readouterr())
    assert_close(adapters("adapters"), before, 0)


def test_without_mlx_lm_it_says_what_to_install(tmp_path):
    code = "import runpy, sys; sys.modules['mlx_lm'] = None; "
    code += "runpy.run_module('mlx_nn_utils', run_name='__main__')"
    assert "pip install -U mlx-lm" in run("-c", code, "lora", cwd=tmp_path, status=2)
