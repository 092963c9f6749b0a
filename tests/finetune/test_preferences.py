"""The preference modes, against their plain formulas with a second model."""

import math
from functools import partial
from pathlib import Path
from statistics import fmean

import mlx.core as mx
import mlx.nn as nn
import pytest
from finetuning import WORDS, adapters, metrics, ours, refusal, write
from mlx.utils import tree_flatten, tree_map
from scripts import run
from support import assert_close

from mlx_nn_utils.commands.cli import main
from mlx_nn_utils.commands.measuring import relative_error

pytestmark = pytest.mark.slow

SGD = "--optimizer", "sgd", "--learning-rate", "1", "--val-batches", "0"
PLAIN_STEPS = *SGD, "--learning-rate", "0.01", "--val-batches", "-1", "--steps-per-eval", "99"
SPLITS = {"train": range(5), "valid": range(5, 8), "test": range(8, 12)}
BETA, FIRST_LOSS = 0.3, {"dpo": math.log(2), "kto": 0.5}


def pair(i):
    spans = (i, i + 12 + i % 3), (i + 30, i + 32 + i % 2), (i + 60, i + 61 + i % 4)
    texts = (" ".join(WORDS[slice(*span)]) for span in spans)
    return dict(zip(("prompt", "chosen", "rejected"), texts, strict=True))


def user(text):
    return {"role": "user", "content": text}


def reply(text):
    return {"role": "assistant", "content": text}


@pytest.fixture
def dpo(flags):
    for split, numbers in SPLITS.items():
        write(split, map(pair, numbers))
    return [*flags, "--train-mode", "dpo", "--beta", str(BETA), "--steps-per-report", "1"]


def labelled(i):
    return {"prompt": pair(i)["prompt"], "completion": pair(i)["rejected"], "label": i % 3 != 1}


@pytest.fixture
def in_mode(dpo):
    def flags_of(mode):
        for split, numbers in SPLITS.items() if mode == "kto" else ():
            write(split, map(labelled, numbers))
        return [*dpo, "--train-mode", mode]

    return flags_of


def log_probs(model, tokenizer, prompt, answer):
    """Give those of an answer's tokens, from the whole logits of the one row."""
    start = len(tokenizer.apply_chat_template([user(prompt)], add_generation_prompt=True))
    tokens = tokenizer.apply_chat_template([user(prompt), reply(answer)])
    tokens = mx.array([tokens[: tokens.index(tokenizer.eos_token_id, start) + 1]])
    return -nn.losses.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:])[0, start - 1 :]


def sigmoid(x):
    return 1 / (1 + mx.exp(-x))


def plain_pairs(mode, new, old, numbers):
    def score(*row):
        return new(*row).sum() - old(*row).sum() if mode == "dpo" else new(*row).mean()

    c, r = (
        mx.stack([score(row["prompt"], row[side]) for row in map(pair, numbers)])
        for side in ("chosen", "rejected")
    )
    if mode == "orpo":
        odds_c, odds_r = (mx.exp(x) / (1 - mx.exp(x)) for x in (c, r))
        losses = -c - BETA * mx.log(sigmoid(mx.log(odds_c / odds_r)))
    else:
        losses = -mx.log(sigmoid(BETA * (c - r) - 0.5 * (mode == "simpo")))
    rewards = {"chosen_reward": BETA * c, "rejected_reward": BETA * r}
    found = {"loss": losses, "reward_margin": BETA * (c - r), "accuracy": c > r, **rewards}
    return {name: values.mean() for name, values in found.items()}


def plain_kto(_, new, old, numbers):
    rows = list(map(labelled, numbers))

    def score(asked, answered):
        row = asked["prompt"], answered["completion"]
        return new(*row).sum() - old(*row).sum()

    kl = max(sum(score(row, rows[i - 1]).item() for i, row in enumerate(rows)) / len(rows), 0)
    good, bad = (
        mx.stack([score(row, row) for row in rows if row["label"] == label])
        for label in (True, False)
    )
    losses = mx.concatenate([1 - sigmoid(BETA * (good - kl)), 1 - sigmoid(BETA * (kl - bad))])
    rewards = {"chosen_reward": BETA * good.mean(), "rejected_reward": BETA * bad.mean()}
    margin = BETA * (good.mean() - bad.mean())
    return {"loss": losses.mean(), "reward_margin": margin, "kl": mx.array(kl), **rewards}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("mode", "streams"),
    [
        *[("dpo", True), ("orpo", False), ("simpo", False), ("kto", False)],
        *[slow("dpo", False), slow("orpo", True), slow("simpo", True), slow("kto", True)],
    ],
)
def test_updates_are_those_of_the_plain_formula(mode, streams, in_mode, small, monkeypatch, capsys):
    from mlx_lm import load

    if streams:
        monkeypatch.setattr("mlx_nn_utils.lm.streaming._CPU_SLICE", 16)
        monkeypatch.setattr("mlx_nn_utils.lm.chunking.Chunker.__iter__", lambda _: iter([(1, 1)]))
        monkeypatch.setattr("mlx_nn_utils.finetune.fit.measured._SPARE", math.inf)
    sizes = "--batch-size 3 --grad-accumulation-steps 2 --iters 4 --fine-tune-type full"
    trained = ours(*in_mode(mode), *SGD, *sizes.split(), "--learning-rate", "0.01", "--test")
    assert ("streamed" in capsys.readouterr().out) == streams
    (model, tokenizer), reference = load(small()), load(small())[0]
    model.freeze()
    for block in model.layers[-2:]:
        block.unfreeze()

    def plain(split):
        scorers = (partial(log_probs, each, tokenizer) for each in (model, reference))
        means = (plain_kto if mode == "kto" else plain_pairs)(mode, *scorers, SPLITS[split])
        return means["loss"], {f"{split}_{name}": x.item() for name, x in means.items()}

    first, second, test = metrics()
    for report in (first, second):
        (_, means), gradients = nn.value_and_grad(model, plain)("train")
        model.update(tree_map(lambda w, g: w - 0.01 * g, model.trainable_parameters(), gradients))
        means.pop("train_accuracy" * (report is first), None)  # At first, DPO's pairs are tied.
        assert {name: report[name] for name in means} == pytest.approx(means, abs=1e-4)
    means = plain("test")[1]
    assert {name: test[name] for name in means} == pytest.approx(means, abs=1e-4)
    if mode in FIRST_LOSS:
        assert first["train_loss"] == pytest.approx(FIRST_LOSS[mode], abs=1e-6)
    assert mode != "kto" or min(second["train_kl"], test["test_kl"]) > 0.01
    start, end = (dict(tree_flatten(m.parameters())) for m in (reference, model))
    changes = [{name: each[name] - start[name] for name in trained} for each in (trained, end)]
    assert relative_error(*changes) < 1e-3


def test_orpo_is_finite_where_an_answer_is_certain_or_unthinkable():
    from mlx_nn_utils.finetune.objectives.preference_losses import LOSSES

    values = mx.array([1e-7, 0, -1e-30, -1e-7, -1e-3, -20, -200, -1e4, -1e30])
    scores = [x.flatten() for x in mx.meshgrid(values, values)]
    ones = [mx.ones_like(scores[0])]
    losses, gradients = mx.vjp(lambda c, r: LOSSES["orpo"].of_scores(c, r, 0.1), scores, ones)
    assert mx.isfinite(mx.stack([*losses, *gradients])).all()
    assert (gradients[0] <= -1).all()
    assert (gradients[1] >= 0).all()
    loss = LOSSES["orpo"].of_scores(mx.array(-300.0), mx.array(-1e-4), 0.1)
    assert loss.item() == pytest.approx(300 + 0.1 * (300 - math.log(math.expm1(1e-4))))


def reported(name, folder="adapters"):
    return [line[name] for line in metrics(folder) if name in line]


def test_accumulation_does_not_change_the_kl(in_mode):
    flags = [*in_mode("kto"), *PLAIN_STEPS]
    write("train", map(labelled, range(9)))
    whole = ours(*flags, "--batch-size", "4", "--iters", "4", folder="whole")
    parts = ours(*flags, "--batch-size", "2", "--grad-accumulation-steps", "2", "--iters", "8")
    assert_close(parts, whole, 1e-4)
    for name in ("train_kl", "val_kl", "train_loss", "val_loss", "train_chosen_reward"):
        assert reported(name) == pytest.approx(reported(name, "whole"), abs=1e-4)
        assert reported(name)[-1] > 0.01


def test_the_kl_is_clamped_and_a_label_that_no_row_has_gets_no_reward(in_mode, capsys):
    flags = [*in_mode("kto"), *PLAIN_STEPS, "--batch-size", "1", "--iters", "3"]
    write("train", [labelled(i) | {"label": False} for i in range(2)])
    Path("valid.jsonl").unlink()
    ours(*flags)
    assert "All train rows are labelled bad" in capsys.readouterr().out
    assert reported("train_kl") == [0, 0, 0]
    assert not reported("train_chosen_reward") + reported("train_reward_margin")
    rewards = reported("train_rejected_reward")
    assert rewards[0] == 0 > rewards[2]
    assert reported("train_loss") == pytest.approx(sigmoid(mx.array(rewards)).tolist(), abs=1e-6)


@pytest.mark.exhaustive
def test_a_report_averages_a_reward_over_the_rows_of_its_label(in_mode):
    flags = [*in_mode("kto"), *PLAIN_STEPS, "--batch-size", "1", "--iters", "7"]
    ours(*flags, folder="each")
    ours(*flags, "--steps-per-report", "7")
    for name in ("train_chosen_reward", "train_rejected_reward"):
        assert reported(name) == [pytest.approx(fmean(reported(name, "each")))]


@pytest.mark.parametrize("mode", [slow("orpo"), slow("simpo"), "kto"])
def test_a_run_resumes_and_is_evaluated_and_exported(mode, in_mode, capsys):
    from mlx_nn_utils.finetune import Run

    flags = [*in_mode(mode), "--num-layers", "1", "--keep-best"]
    whole = ours(*flags, "--iters", "4", folder="whole")
    ours(*flags, "--iters", "2")
    assert_close(ours(*flags, "--iters", "4", "--resume"), whole, 0)
    assert_close(adapters("adapters/best"), adapters("whole/best"), 0)
    result = Run.open("adapters").evaluate(samples=9)
    assert result["tuned"]["rejected_reward"] != result["base"]["rejected_reward"]
    expected = [pair(i)["chosen"] for i in SPLITS[result["split"]]]
    if mode == "kto":
        assert result["base"]["loss"] == pytest.approx(0.5)
        rows = map(labelled, SPLITS[result["split"]])
        expected = [row["completion"] for row in rows if row["label"]]
        write("train", [labelled(i) | {"label": i > 1} for i in SPLITS["train"]])
        assert "--data has other tokens" in refusal(capsys, *flags, "--resume")
    assert [sample["expected"] for sample in result["samples"]] == expected
    assert main(["export", "--to", "merged"]) == 0
    assert Path("merged/model.safetensors").exists()
    assert "Warning" not in capsys.readouterr().out


def test_a_run_without_a_reference_tests_the_weights_that_are_named(in_mode, capsys):
    ours(*in_mode("simpo"), "--iters", "2", "--save-every", "1", "--val-batches", "0")
    first = "adapters/0000001_adapters.safetensors"
    assert main(["lora", "--test", "--resume-adapter-file", first]) == 0
    assert f"Testing {first}" in capsys.readouterr().out
    write("test", [{"prompt": "Who?", "completion": "Ann"}])
    assert main(["lora", "--test", "--train-mode", "sft"]) == 0


def test_a_longer_resumed_run_ends_on_the_same_bits_and_tests_alike(dpo, capsys):
    Path("c.yaml").write_text("lora_parameters: {rank: 2, scale: 4.0, dropout: 0.3}")
    dpo += ["-c", "c.yaml", "--num-layers", "1"]
    whole = ours(*dpo, "--iters", "4", "--test", folder="whole")
    tested = capsys.readouterr().out.splitlines()[-1]
    assert metrics("whole")[0]["val_loss"] == pytest.approx(math.log(2), abs=1e-5)
    ours(*dpo, "--iters", "1")
    assert_close(ours(*dpo, "--iters", "4", "--resume"), whole, 0)
    assert "Scoring 3 pairs" in capsys.readouterr().out
    assert main(["lora", "--test"]) == 0
    assert capsys.readouterr().out.splitlines()[-1] == tested
    assert "reward margin" in tested
    assert "0.693" not in tested


def test_the_reference_is_the_adapted_model_that_the_run_started_from(dpo, capsys):
    Path("c.yaml").write_text("lora_parameters: {dropout: 0.5}")
    dpo += ["-c", "c.yaml", "--num-layers", "1", "--val-batches", "0", "--iters", "1"]
    dpo += ["--learning-rate", "1e-2"]
    ours(*dpo, folder="first")
    ours(*dpo, "--resume-adapter-file", "first/adapters.safetensors")
    assert metrics()[0]["train_loss"] == pytest.approx(math.log(2), abs=1e-5)
    start = "--resume-adapter-file", "first/adapters.safetensors"
    whole = ours(*dpo, *start, "--iters", "2", "--test", folder="whole")
    assert_close(ours(*dpo, "--resume", "--iters", "2", "--test"), whole, 0)
    assert metrics()[-1]["test_loss"] == metrics("whole")[-1]["test_loss"]
    Path("first").rename("moved")
    assert "same --resume-adapter-file" in refusal(capsys, *dpo, "--resume", "--iters", "3")
    assert main(["lora", "--test"]) == 0
    assert "The reference is the base model" in capsys.readouterr().out


@pytest.mark.exhaustive
@pytest.mark.parametrize("mode", ["dpo", "orpo", "kto"])
def test_two_ranks_train_as_one(mode, in_mode, tmp_path):
    flags = [*in_mode(mode), *PLAIN_STEPS, "--iters", "5", "--batch-size", "4"]
    run("-m", "mlx_nn_utils", "lora", *flags, "--adapter-path", "two", cwd=tmp_path, ranks=2)
    assert_close(adapters("two"), ours(*flags), 1e-4)
    names = "loss", "chosen_reward", "rejected_reward", "kl"
    for name in (f"{split}_{name}" for split in ("train", "val") for name in names):
        assert reported(name, "two") == pytest.approx(reported(name), abs=1e-4)
    assert mode != "kto" or min(max(reported("train_kl")), reported("val_kl")[-1]) > 0.01


EARLIER = [user("Hi"), reply("Hello"), user("Who?")]
FORMS = {
    "texts": {"prompt": "Who?", "chosen": "Ann", "rejected": "Bob"},
    "messages": {"prompt": EARLIER, "chosen": [reply("Ann")], "rejected": reply("Bob")},
    "shared": {"chosen": [*EARLIER, reply("Ann")], "rejected": [*EARLIER, reply("Bob")]},
    "repeated": {"prompt": "Who?"}
    | {"chosen": [user("Who?"), reply("Ann")], "rejected": [user("Who?"), reply("Bob")]},
    "shared text": {"chosen": "Who?\nAnn", "rejected": "Who?\nBob"},
}


@pytest.mark.parametrize("form", FORMS)
def test_only_the_answers_are_targets(form, dpo, capsys):
    write("train", [FORMS[form], FORMS[form] | {"rejected": FORMS[form]["chosen"]}])
    assert main(["lora", *dpo, "--dry-run"]) == 0
    output = capsys.readouterr().out
    shown = output.partition("in [[ and ]]:")[2]
    assert [part[:3] for part in shown.split("[[")[1:]] == ["Ann", "Bob"]
    assert shown.count("Who?") == 2
    assert "1 of the 2 train rows lack a reply or have the same one twice" in output


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a", "chosen": "b"}, "needs 'chosen' and 'rejected'"),
        ({"chosen": "b", "rejected": "c"}, "the row has no 'prompt'"),
        ({"prompt": "a", "chosen": "b", "rejected": None}, "'rejected' must be a string"),
        ({"prompt": "a", "chosen": "b", "rejected": [reply("c"), user("d")]}, "assistant's turn"),
        ({"chosen": [user("a"), reply("b")], "rejected": [user("c"), reply("d")]}, "same prompt"),
    ],
)
def test_a_bad_row_is_named_by_its_line(row, message, dpo, capsys):
    write("train", [pair(0), row])
    line = refusal(capsys, *dpo)
    assert "train.jsonl, line 2: " in line
    assert message in line


def test_options_and_data_that_do_not_go_together(dpo, flags, capsys):
    assert "add --train-mode dpo" in refusal(capsys, *flags)
    assert "--beta has no effect" in refusal(capsys, *flags, "--beta", "0.5")
    assert "--mlx-lm-batches" in refusal(capsys, *dpo, "--mlx-lm-batches")
    assert "Raise --max-seq-length" in refusal(capsys, *dpo, "--max-seq-length", "4")
    write("train", [{"ask": "Who?", "chosen": "Ann", "rejected": "Bob"}])
    assert "prompt_feature" in refusal(capsys, *dpo)
