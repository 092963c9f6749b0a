"""``--train-mode dpo``, against a plain DPO with a second model."""

import math
from pathlib import Path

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
    for split, numbers in {"train": range(5), "valid": range(5, 8), "test": range(8, 11)}.items():
        write(split, map(pair, numbers))
    return [*flags, "--train-mode", "dpo", "--beta", "0.3", "--steps-per-report", "1"]


def plain_dpo(model, reference, tokenizer, rows):
    margins = []
    for row in rows:
        asked = [user(row["prompt"])]
        start = len(tokenizer.apply_chat_template(asked, add_generation_prompt=True))
        gains = []
        for side in ("chosen", "rejected"):
            tokens = tokenizer.apply_chat_template([*asked, reply(row[side])])
            tokens = mx.array([tokens[: tokens.index(tokenizer.eos_token_id, start) + 1]])
            new, old = (
                nn.losses.cross_entropy(m(tokens[:, :-1]), tokens[:, 1:])[:, start - 1 :].sum()
                for m in (model, reference)
            )
            gains.append(old - new)
        margins.append(0.3 * (gains[0] - gains[1]))
    margins = mx.stack(margins)
    return mx.log1p(mx.exp(-margins)).mean(), margins


@pytest.mark.parametrize("streams", [pytest.param(False, marks=pytest.mark.exhaustive), True])
def test_two_updates_are_those_of_a_plain_dpo(streams, dpo, small, monkeypatch, capsys):
    from mlx_lm import load

    if streams:
        monkeypatch.setattr("mlx_nn_utils.lm.streaming._CPU_SLICE", 16)
        monkeypatch.setattr("mlx_nn_utils.lm.chunking.Chunker.__iter__", lambda _: iter([(1, 1)]))
        monkeypatch.setattr("mlx_nn_utils.finetune.fit.measured._SPARE", math.inf)
    sizes = "--batch-size 3 --grad-accumulation-steps 2 --iters 4 --fine-tune-type full"
    trained = ours(*dpo, *SGD, *sizes.split(), "--learning-rate", "0.01")
    assert ("streamed" in capsys.readouterr().out) == streams
    (model, tokenizer), reference = load(small()), load(small())[0]
    model.freeze()
    for block in model.layers[-2:]:
        block.unfreeze()
    for report in metrics():
        (loss, margins), gradients = nn.value_and_grad(
            model, lambda: plain_dpo(model, reference, tokenizer, map(pair, range(5)))
        )()
        model.update(tree_map(lambda w, g: w - 0.01 * g, model.trainable_parameters(), gradients))
        assert report["train_loss"] == pytest.approx(loss.item(), abs=1e-4)
        assert report["train_reward_margin"] == pytest.approx(margins.mean().item(), abs=1e-4)
    assert report["train_accuracy"] == pytest.approx((margins > 0).mean().item())
    assert metrics()[0]["train_loss"] == pytest.approx(math.log(2), abs=1e-5)
    start, end = (dict(tree_flatten(m.parameters())) for m in (reference, model))
    changes = [{name: each[name] - start[name] for name in trained} for each in (trained, end)]
    assert relative_error(*changes) < 1e-3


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
def test_two_ranks_train_as_one(dpo, tmp_path):
    dpo += [*SGD, "--learning-rate", "0.01", "--iters", "4"]
    run("-m", "mlx_nn_utils", "lora", *dpo, "--adapter-path", "two", cwd=tmp_path, ranks=2)
    assert_close(adapters("two"), ours(*dpo), 1e-4)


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
