"""Rows that share a prefix, against the plain model on one whole row at a time."""

import functools
import json
import re
import shutil

import mlx.core as mx
import mlx.nn as nn
import pytest
from finetuning import WORDS, adapters, metrics, ours, refusal, write
from language_models import ATTENTIONS, KINDS, assert_agree, config_of, tiny
from mlx.optimizers import SGD
from mlx.utils import tree_flatten
from scripts import ROOT, run
from support import active, assert_close

from mlx_nn_utils.commands.cli import main
from mlx_nn_utils.compiling import calls

finetune = pytest.importorskip("mlx_nn_utils.finetune")

from mlx_lm import utils  # noqa: E402

from mlx_nn_utils.finetune import trainer  # noqa: E402
from mlx_nn_utils.finetune.fit import Fit, Placement, measured  # noqa: E402
from mlx_nn_utils.finetune.objectives import Objective, prefixes  # noqa: E402
from mlx_nn_utils.lm.prefixes import sharing  # noqa: E402


def words(start, count):
    return " ".join(WORDS[start : start + count])


def turn(role, content):
    return {"role": role, "content": content}


def start_of(task, size=6):
    """A system prompt, and an example whose reply is a target under --train-on replies."""
    shot = [turn("user", words(30 + task, 2)), turn("assistant", words(40 + task, 3))]
    return [turn("system", words(10 * task, size + 3 * task)), *shot]


def chat(task, i, size=6):
    own = [turn("user", words(50 + i, 1 + i % 3)), turn("assistant", words(90 + i, 1 + i % 2))]
    return {"messages": own if task is None else start_of(task, size) + own}


def pair(task, i):
    *prompt, chosen = chat(task, i)["messages"]
    prompt[-1] = turn("user", words(50 + i, 12))
    return {"prompt": prompt, "chosen": [chosen], "rejected": [turn("assistant", words(i, 2))]}


TWO_TASKS = [chat(i % 2, i) for i in range(8)]


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    @functools.cache
    def folder_of(kind):
        folder = tmp_path_factory.mktemp("kind")
        shutil.copytree(ROOT / "tests/stored/tiny-model", folder, dirs_exist_ok=True)
        changes = {"vocab_size": 384, "vocab_size_per_layer_input": 384, "n_positions": 256}
        changes |= {"num_hidden_layers": 4, "n_layer": 4, "eos_token_id": 2}
        if "layer_types" in config_of(kind):
            changes["layer_types"] = ["sliding_attention", "full_attention"] * 2
        utils.save_model(folder, tiny(kind, **changes))
        (folder / "config.json").write_text(json.dumps(config_of(kind, **changes)))
        return str(folder)

    return folder_of


@pytest.fixture
def packed(monkeypatch, tmp_path):
    """List the spans and the remembered blocks of each pass that shares something."""
    monkeypatch.chdir(tmp_path)
    passes, make = [], sharing.PackedHook.of

    def noting(hook, spans, known=None):
        if spans != sharing._PROBE:
            passes.append((spans, known is not None))
        return make(hook, spans, known)

    monkeypatch.setattr(sharing.PackedHook, "of", noting)
    return passes


def plain_updates(config, rows):
    """Train by SGD in the run's batches. Each row goes through the plain model by itself."""
    job = trainer.prepare(
        config, {"train": [trainer.source_of_rows("train", rows, config)], "valid": []}
    )
    model, dataset, losses = trainer.model_to_train(job), job.objective.sets["train"], []
    before = dict(tree_flatten(model.trainable_parameters()))

    def mean(batch):
        total = count = 0
        for tokens, mask in (map(mx.array, dataset.sequence(row)) for row in batch):
            each = nn.losses.cross_entropy(model(tokens[None, :-1])[0], tokens[1:])
            total, count = total + (each * mask[1:]).sum(), count + mask[1:].sum()
        return total / count

    for batch in job.objective.updates():
        loss, gradients = nn.value_and_grad(model, mean)(batch)
        SGD(config.learning_rate).update(model, gradients)
        losses.append(loss.item())
    return losses, before, dict(tree_flatten(model.trainable_parameters()))


def check(config, rows):
    run = finetune.train(config, train=rows)
    losses, before, truth = plain_updates(config, rows)
    after = adapters(config.adapter_path)
    assert_agree(*([w[name] - x for name, x in before.items()] for w in (after, truth)), 1e-3)
    assert [line["train_loss"] for line in run.metrics] == pytest.approx(losses, 1e-4)


def config_for(folder, **changes):
    options = {"model": folder, "num_layers": 2, "iters": 2, "steps_per_report": 1}
    options |= {"fine_tune_type": "full", "optimizer": "sgd", "learning_rate": 0.1}
    return finetune.Config(**options | changes, overwrite=True)


QUICK = ("tied", "windowed", "shared keys", "latent", "sinks", "state space")


@pytest.mark.parametrize(
    "kind",
    [
        k if k in QUICK else pytest.param(k, marks=pytest.mark.exhaustive)
        for k in KINDS | ATTENTIONS
    ],
)
def test_an_update_on_each_of_two_prefixes_is_the_plain_one(kind, model_of, packed):
    check(config_for(model_of(kind), train_on="replies"), TWO_TASKS)
    assert len({spans[0] for spans, _ in packed}) == 2
    assert {spans[0].group for spans, _ in packed} == {4}
    assert [is_known for _, is_known in packed[:4]] == [True, True, False, False]


@pytest.mark.parametrize(
    "changes",
    [
        {"train_on": "all", "batch_size": 2, "grad_accumulation_steps": 2, "iters": 6},
        {"train_on": "last", "fine_tune_type": "lora", "learning_rate": 0.01, "iters": 3},
        {"batch_size": 1, "iters": 4},
        {"train_embeddings": True, "iters": 3},
    ],
    ids=str,
)
def test_with_rows_that_are_left_over_or_have_no_prefix(changes, model_of, packed):
    rows = [*TWO_TASKS, chat(0, 8), chat(1, 9), chat(None, 10)]
    config = config_for(model_of("tied"), **changes)
    check(config.replace(steps_per_report=config.grad_accumulation_steps), rows)
    assert packed
    assert any(is_known for _, is_known in packed) != config.train_embeddings


@pytest.mark.parametrize(
    "kind", ["windowed", pytest.param("gated delta", marks=pytest.mark.exhaustive)]
)
def test_streamed_with_weights_on_disk_and_updates_in_the_backward_pass(
    kind, model_of, packed, monkeypatch
):
    monkeypatch.setattr(measured, "placements", lambda *_: [Placement("stored", True)])
    monkeypatch.setattr(measured, "keep_in_memory", lambda *_: None)
    monkeypatch.setattr(measured._Measured, "fits", lambda _: iter([Fit((4, 4), 2, True)]))
    options = {"batch_size": 2, "grad_accumulation_steps": 2, "steps_per_report": 2}
    check(config_for(model_of(kind), train_on="replies", **options), TWO_TASKS)
    assert any(is_known for _, is_known in packed)


def test_a_model_that_cannot_share_runs_whole_rows(model_of, packed, monkeypatch):
    monkeypatch.setattr(sharing, "differ", lambda *_: True)
    check(config_for(model_of("tied")), TWO_TASKS)
    assert not packed


@pytest.fixture
def unshared(monkeypatch):
    """Give a function after which the batches are the same, but run as whole rows."""
    return lambda: monkeypatch.setattr(prefixes.SharedPrefixes, "verify", lambda *_: None)


@pytest.mark.parametrize("mode", ["sft", "dpo", pytest.param("kto", marks=pytest.mark.exhaustive)])
def test_validation_and_pairs_are_those_of_whole_rows(mode, model_of, packed, unshared):
    rows = [(chat if mode == "sft" else pair)(i % 2, i) for i in range(15)]
    config = config_for(model_of("windowed"), train_mode=mode)
    results = []
    for _ in range(2):
        run = finetune.train(config, train=rows[:8], valid=rows[8:])
        losses = [line.get("val_loss", line.get("train_loss")) for line in run.metrics]
        results.append([mx.array(losses), adapters("adapters")])
        unshared()
    assert_close(*results, 1e-4)
    assert max(len(spans) for spans, _ in packed) == (3 if mode == "dpo" else 2)


def test_many_prefixes_and_lengths_make_few_traces(model_of, packed, monkeypatch):
    traces, trace = [], calls.Compiled._trace
    monkeypatch.setattr(calls.Compiled, "_trace", lambda *a: traces.append(1) or trace(*a))
    rows = [chat(task, i) for task in range(10) for i in range(4)]
    finetune.train(config_for(model_of("tied"), iters=10, num_layers=1, mask_prompt=True), rows)
    assert len({spans[0] for spans, _ in packed}) <= 3
    assert len(traces) <= 8  # One is the update's.


@pytest.fixture
def long_prefix(small, packed):
    write("train", [chat(0, i, size=60) for i in range(16)])
    write("valid", [chat(0, i, size=60) for i in range(16, 20)])
    text = "--data . --train --batch-size 8 --num-layers 2 --iters 2"
    return ["--model", small(), *text.split()]


def needed(capsys, flags):
    text = refusal(capsys, *flags, "--memory-budget", str(active() + 2 * 10**6))
    return int(re.search(r"(\d+)MB", text)[1])


def test_the_budget_and_the_dry_run_know_of_the_prefix(long_prefix, capsys, monkeypatch):
    def peaks():
        others = active() / 1e9
        ours(*long_prefix)
        assert main(["lora", *long_prefix, "--dry-run", "--adapter-path", "new"]) == 0
        text = capsys.readouterr().out
        estimate = float(re.search(r"Estimated peak memory: ([\d.]+)", text)[1])
        return max(line.get("peak_memory", 0) for line in metrics()) - others, estimate, text

    peak, estimate, text = peaks()
    assert len(re.findall(r"100% of the rows start with 1 shared prefix", text)) == 2
    monkeypatch.setattr(Objective, "_find_prefixes", lambda *_: None)
    whole_peak, whole_estimate, text = peaks()
    assert "No prefix" in text
    assert peak < 0.5 * whole_peak
    assert estimate < 0.5 * whole_estimate


@pytest.mark.exhaustive
def test_it_streams_within_the_least_budget(long_prefix, packed, capsys):
    flags = [*long_prefix, "--optimizer", "sgd", "--learning-rate", "1"]
    budget = needed(capsys, flags)
    assert_close(ours(*flags, "--memory-budget", f"{budget}MB", folder="tight"), ours(*flags), 1e-4)
    assert max(line.get("peak_memory", 0) for line in metrics("tight")) <= budget / 1000
    assert "streamed" in capsys.readouterr().out


def test_a_resumed_run_has_the_same_bits(model_of, packed):
    config = config_for(model_of("tied"), iters=4)
    finetune.train(config.replace(adapter_path="whole"), TWO_TASKS)
    finetune.train(config.replace(iters=1), TWO_TASKS)
    finetune.train(config.replace(resume=True), TWO_TASKS)
    assert_close(adapters("adapters"), adapters("whole"), 0)


def test_a_run_that_began_in_another_order_goes_on_in_that(model_of, packed, monkeypatch):
    config = config_for(model_of("tied"), iters=4)
    with monkeypatch.context() as earlier:
        start = trainer.TrainState.start
        earlier.setattr(Objective, "_find_prefixes", lambda *_: None)
        earlier.setattr(
            trainer.TrainState,
            "start",
            lambda *args: start(*args).model_copy(update={"batches_by_prefix": False}),
        )
        finetune.train(config.replace(adapter_path="whole"), TWO_TASKS)
        finetune.train(config.replace(iters=1), TWO_TASKS)
    finetune.train(config.replace(resume=True), TWO_TASKS)
    assert_close(adapters("adapters"), adapters("whole"), 0)


@pytest.mark.exhaustive
def test_two_ranks_train_as_one(small, packed, tmp_path):
    write("train", [chat(i % 2, i) for i in range(11)])
    write("valid", [chat(i % 2, i) for i in range(11, 16)])
    text = "--data . --train --num-layers 2 --iters 3 --optimizer sgd --learning-rate 0.1"
    flags = ["--model", small(), *text.split()]
    run("-m", "mlx_nn_utils", "lora", *flags, "--adapter-path", "two", cwd=tmp_path, ranks=2)
    assert_close(adapters("two"), ours(*flags), 1e-4)
    assert metrics("two")[-1]["val_loss"] == pytest.approx(metrics()[-1]["val_loss"], 1e-4)
