"""The command's losses are those of each row by itself, whatever the file and the batches."""

import json
import os
import re
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import pytest
from finetuning import WORDS, adapters, ours, refusal, row, write_data
from scripts import run
from support import assert_close
from templates import chat, model_with

from mlx_nn_utils.commands.cli import main

mlx_lm = pytest.importorskip("mlx_lm")
pytestmark = pytest.mark.slow


def talk(i):
    turns = row("chat", i)["messages"] + row("chat", i + 3)["messages"] * (i % 2)
    return turns + chat(("user", "More.")) * (i % 3 == 0)


def write_talks(**counts):
    for split, count in counts.items():
        lines = (json.dumps({"messages": talk(i)}) + "\n" for i in range(count))
        Path(f"{split}.jsonl").write_text("".join(lines))


def plain_loss(folder, count, train_on, adapter_path=None):
    """Take the mean over each row alone. In this template, a prompt is the start of its row."""
    model, tokenizer = mlx_lm.load(folder, adapter_path=adapter_path)
    terms = []
    for messages in map(talk, range(count)):
        tokens = mx.array(tokenizer.apply_chat_template(messages))
        losses = nn.losses.cross_entropy(model(tokens[None, :-1])[0], tokens[1:])
        spans = [
            (
                len(tokenizer.apply_chat_template(messages[:i], add_generation_prompt=True)),
                len(tokenizer.apply_chat_template(messages[: i + 1])) - 1,
            )
            for i in range(1, len(messages), 2)
        ]
        spans = {"all": [(1, len(tokens))], "replies": spans, "last": spans[-1:]}[train_on]
        terms += [losses[start - 1 : end - 1] for start, end in spans]
    return mx.concatenate(terms).mean().item(), sum(map(len, terms))


def metrics(name, folder="adapters"):
    records = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [(record["iteration"], record[name]) for record in records if name in record]


@pytest.fixture
def flags(flags):
    write_talks(train=7, valid=5)
    return [*flags[:2], "--data", ".", "--train", "--num-layers", "2", "--learning-rate", "1e-2"]


@pytest.mark.parametrize(("train_on", "size"), [("all", 2), ("replies", 4), ("last", 9)])
def test_the_losses_are_means_over_all_targets(train_on, size, flags):
    flags += ["--train-on", train_on, "--batch-size", str(size), "--learning-rate", "1e-9"]
    ours(*flags, "--epochs", "1", "--steps-per-report", "1")
    assert metrics("val_loss")[0][1] == pytest.approx(plain_loss(flags[1], 5, train_on)[0], 1e-5)
    expected, count = plain_loss(flags[1], 7, train_on)
    totals = [0, *(tokens for _, tokens in metrics("trained_tokens"))]
    losses = enumerate(loss for _, loss in metrics("train_loss"))
    assert totals[-1] == count
    mean = sum(loss * (totals[i + 1] - totals[i]) for i, loss in losses) / count
    assert mean == pytest.approx(expected, 1e-5)


def test_two_ranks_resume_a_run_by_epochs_to_the_same_bits(flags):
    Path("options.yaml").write_text("lora_parameters: {rank: 2, scale: 4, dropout: 0.1}")
    flags += ["-c", "options.yaml", "--train-on", "replies", "--batch-size", "2"]
    flags += ["--grad-accumulation-steps", "3", "--max-grad-norm", "0.1", "--num-layers", "1"]
    Path("runs.py").write_text(
        f"""from mlx_nn_utils.commands.cli import main
for more in ("2 --adapter-path whole", "0.5", "2 --resume"):
    assert main(["lora", *{flags}, "--epochs", *more.split()]) == 0
"""
    )
    run("runs.py", cwd=".", ranks=2)
    assert_close(adapters("adapters"), adapters("whole"), 0)
    expected = plain_loss(flags[1], 5, "replies")[0]
    assert metrics("val_loss")[0][1] == pytest.approx(expected, 1e-5)
    assert metrics("trained_tokens")[-1] == (12, 2 * plain_loss(flags[1], 7, "replies")[1])


def test_clipping_bounds_the_update(flags):
    flags += ["--optimizer", "sgd", "--iters", "1", "--learning-rate", "1"]
    weights = ours(*flags, "--max-grad-norm", "0.01")
    moved = mx.concatenate([x for name, x in weights.items() if "lora_b" in name], axis=None)
    assert mx.linalg.norm(moved).item() == pytest.approx(0.01, 1e-4)
    assert metrics("grad_norm")[0][1] > 0.1


def test_a_resumed_run_continues_the_metrics(flags):
    flags += ["--steps-per-report", "1", "--steps-per-eval", "2", "--iters"]
    ours(*flags, "4", folder="whole")
    ours(*flags, "2")
    with open("adapters/metrics.jsonl", "a") as file:  # As a run that was killed leaves it.
        file.write('{"iteration": 3, "train_loss": 1}\n{"iteration": 4, "tra')
    ours(*flags, "4", "--resume")
    for name in ("train_loss", "val_loss"):
        assert metrics(name) == metrics(name, "whole")
    ours(*flags, "1")
    assert len(metrics("train_loss")) == 1
    assert ".new" not in os.listdir("adapters")


def test_the_best_adapters_are_kept_and_patience_stops(flags, capsys):
    write_talks(train=1)
    flags += ["--iters", "99", "--steps-per-eval", "2", "--keep-best", "--patience", "2"]
    ours(*flags, "--learning-rate", "3e-3")
    assert "Stopping early" in capsys.readouterr().out
    losses = [loss for _, loss in metrics("val_loss")]
    assert 0 < losses.index(min(losses)) == len(losses) - 3
    assert plain_loss(flags[1], 5, "all", "adapters/best")[0] == pytest.approx(min(losses), 1e-5)
    ours(*flags, "--learning-rate", "3e-3", "--resume")
    assert len(metrics("val_loss")) == len(losses)
    assert "need validation" in refusal(capsys, *flags, "--data", "train.jsonl", "--overwrite")


def test_one_file_or_array_gives_the_adapters_of_its_folder(flags):
    flags += ["--iters", "2", "--mask-prompt"]
    expected = ours(*flags)
    names = {"user": "human", "assistant": "gpt"}
    turns = ([{"from": names[m["role"]], "value": m["content"]} for m in talk(i)] for i in range(7))
    text = json.dumps([{"conversations": each} for each in turns], indent=2)
    Path("talks.json").write_text(f"\n{text}\n", "utf-8-sig", newline="\r\n")
    assert_close(ours(*flags, "--data", "talks.json"), expected, 0)


def test_a_model_without_a_template(flags, capsys):
    flags += ["--model", model_with(None, flags[1]), "--mask-prompt", "--dry-run"]
    assert re.search("line 1: .* no chat template.*instruct version", refusal(capsys, *flags))
    write_data("completions")
    assert main(["lora", *flags]) == 0
    first = row("completions", 0)
    assert f"{first['prompt']}[[{first['completion']}<|im_end|>]]" in capsys.readouterr().out


def test_a_dry_run_shows_the_data_and_writes_nothing(flags, capsys):
    rows = [chat(("user", "a\x1b[2J"), ("assistant", "b")), chat(("user", "no reply"))]
    rows.append(chat(("user", "a"), ("assistant", " ".join(WORDS))))
    Path("train.jsonl").write_text("\n".join(json.dumps({"messages": each}) for each in rows))
    folder = model_with("SmolLM2", flags[1])
    Path(folder, "model.safetensors").unlink()
    flags += ["--model", folder, "--train-on", "replies", "--max-seq-length", "99", "--dry-run"]
    assert main(["lora", *flags]) == 0
    output, tokenizer = capsys.readouterr().out, mlx_lm.utils.load_tokenizer(folder)
    tokens = sum(len(tokenizer.apply_chat_template(each)) for each in rows)
    assert re.search(f"train: 3 rows, {tokens:,} tokens.* 1 truncated at 99", output)
    assert "1 of the 3 train rows have no reply" in output
    assert "a\\x1b[2J<|im_end|>\n<|im_start|>assistant\n[[b<|im_end|>]]" in output
    assert not Path("adapters").exists()


@pytest.mark.parametrize(("steps", "warns"), [(100, True), (25, False), (5, True)])
def test_a_schedule_that_does_not_span_the_run_is_named(steps, warns, flags, capsys):
    Path("a.yaml").write_text(f"lr_schedule: {{name: cosine_decay, arguments: [1e-3, {steps}]}}")
    more = "-c a.yaml --iters 100 --grad-accumulation-steps 4 --dry-run"
    assert main(["lora", *flags, *more.split()]) == 0
    assert (f"spans {steps} updates, but the run has 25" in capsys.readouterr().out) == warns
