"""What is saved is what was trained, and ``--test`` measures what the user means."""

import json
import re
import shutil
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import pytest
from finetuning import losses_of_tests, metrics, ours, refusal, row, write, write_data
from mlx.utils import tree_flatten
from scripts import ROOT
from support import assert_close

from mlx_nn_utils.commands.cli import main

mlx_lm = pytest.importorskip("mlx_lm")
pytestmark = pytest.mark.slow

START = "--resume-adapter-file", "first/adapters.safetensors"


def plain_loss(model, tokenizer, numbers):
    """Give the mean loss of rows of text."""
    losses = []
    for i in numbers:
        tokens = mx.array([[*tokenizer.encode(row("text", i)["text"]), tokenizer.eos_token_id]])
        losses.append(nn.losses.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:])[0])
    return mx.concatenate(losses).mean().item()


def val_losses(folder="adapters"):
    return [line["val_loss"] for line in metrics(folder) if "val_loss" in line]


@pytest.fixture
def flags(flags):
    return [*flags, "--val-batches", "-1", "--learning-rate", "1e-2", "--iters", "3"]


def test_weights_that_were_loaded_and_frozen_are_saved(flags, capsys):
    flags += ["--fine-tune-type", "full"]
    first = ours(*flags, "--train-embeddings", folder="first")
    assert ours(*flags, *START, "--num-layers", "1", "--test").keys() == first.keys()
    loaded = mlx_lm.load(flags[1], adapter_path="adapters")
    assert val_losses()[-1] == pytest.approx(plain_loss(*loaded, range(6, 10)), abs=1e-4)
    assert losses_of_tests(capsys) == [pytest.approx(plain_loss(*loaded, range(10, 14)), abs=1e-3)]
    line = refusal(capsys, *flags, *START, "--fine-tune-type", "lora", "--overwrite")
    assert "--fine-tune-type" in line


@pytest.mark.parametrize("more", [[], ["--model", "quantized"], ["--train-embeddings"]], ids=str)
def test_lora_goes_on_as_dora_from_the_same_loss(more, flags):
    if "quantized" in more:
        mlx_lm.convert(flags[1], "quantized", quantize=True, q_group_size=32, dtype="float32")
    ours(*flags, *more, folder="first")
    ours(*flags, *more, *START, "--fine-tune-type", "dora", "--iters", "1")
    assert val_losses()[0] == pytest.approx(val_losses("first")[-1], abs=1e-4)
    loaded = mlx_lm.load(more[1] if "quantized" in more else flags[1], adapter_path="adapters")
    assert val_losses()[-1] == pytest.approx(plain_loss(*loaded, range(6, 10)), abs=1e-4)


def test_adapters_keep_their_scale_or_are_refused(flags, capsys):
    Path("c.yaml").write_text("lora_parameters: {scale: 3}")
    ours(*flags, "-c", "c.yaml", folder="first")
    ours(*flags, *START, "--iters", "1")
    assert val_losses()[0] == pytest.approx(val_losses("first")[-1], abs=1e-5)
    ours(*flags, *START, "--iters", "2", "--resume")
    Path("first/adapter_config.json").unlink()
    assert "set scale in lora_parameters" in refusal(capsys, *flags, *START, "--overwrite")
    assert "set scale in" in refusal(capsys, *flags[:4], "--test", *START, "--adapter-path", "")
    ours(*flags, *START, "--iters", "1", "-c", "c.yaml")
    assert val_losses()[0] == pytest.approx(val_losses("first")[-1], abs=1e-5)


def test_batches_after_the_last_whole_accumulation_make_a_smaller_update(flags):
    Path("train.jsonl").write_text((json.dumps(row("text", 0)) + "\n") * 8)
    flags += ["--optimizer", "sgd", "--fine-tune-type", "full"]
    two = ours(*flags, "--iters", "2", folder="two")
    one_row = metrics("two")[-2]["trained_tokens"] // 4
    assert_close(ours(*flags, "--iters", "5", "--grad-accumulation-steps", "4"), two, 1e-5)
    assert metrics()[-2]["trained_tokens"] == 10 * one_row


def test_the_last_validation_is_that_of_the_saved_weights(flags, capsys):
    ours(*flags, "--iters", "4", "--grad-accumulation-steps", "4")
    printed = re.findall(r"Iter (\d+): val loss ([\d.]+)", capsys.readouterr().out)
    saved = plain_loss(*mlx_lm.load(flags[1], adapter_path="adapters"), range(6, 10))
    untrained = plain_loss(*mlx_lm.load(flags[1]), range(6, 10))
    assert printed == [("0", f"{untrained:.3f}"), ("4", f"{saved:.3f}")]


def test_a_run_that_ends_on_nan_fails_and_saves_no_such_weights(flags, capsys):
    flags += ["--optimizer", "sgd", "--learning-rate", "1e30", "--iters", "1"]
    assert "The val loss is nan after iteration 1" in refusal(capsys, *flags)
    assert not Path("adapters/adapters.safetensors").exists()


def test_a_test_says_which_weights_it_takes_and_is_recorded(flags, capsys):
    ours(*flags, "--keep-best", "--test")
    output = capsys.readouterr().out
    assert "Testing adapters/adapters.safetensors" in output
    assert "--adapter-path adapters/best" in output
    assert metrics()[-1].keys() == {"iteration", "test_loss", "time"}


def test_a_test_goes_by_the_options_that_are_saved_with_the_adapters(flags, capsys):
    write_data("chat")
    ours(*flags, "--train-on", "replies", "--test")
    assert main(["lora", "--test"]) == main(["lora", "--test", "--train-on", "all"]) == 0
    together, alone, on_all = losses_of_tests(capsys)
    assert alone == together != on_all
    recorded = [line["test_loss"] for line in metrics() if "test_loss" in line]
    assert recorded == pytest.approx([together, alone], abs=1e-3)


def test_a_test_takes_the_file_that_is_named(flags, capsys):
    ours(*flags, "--test", folder="first")
    ours(*flags, "--test", "--seed", "1")
    ours(*flags, "--test", *START, folder="second")
    first, _, second = losses_of_tests(capsys)
    flags.remove("--train")
    assert main(["lora", *flags, "--test", *START]) == 0
    assert main(["lora", *flags, "--test", *START, "--adapter-path", "second"]) == 0
    assert main(["lora", "--test", "--adapter-path", START[1]]) == 0
    assert losses_of_tests(capsys) == [first, second, first]
    assert "does not exist" in refusal(capsys, *flags, "--test", "--resume-adapter-file", "none")


def test_the_training_file_is_never_taken_for_held_out_rows(flags, capsys):
    ours(*flags, "--data", "train.jsonl")
    assert "no test rows" in refusal(capsys, "--test")
    assert main(["lora", "--test", "--data", "test.jsonl"]) == 0


def with_weights(folder, change, **settings):
    """Copy a model, and change its weights and its configuration."""
    copy = Path(shutil.copytree(folder, "changed"))
    weights = dict(tree_flatten(mlx_lm.load(folder)[0].parameters()))
    change(weights)
    mx.save_safetensors(str(copy / "model.safetensors"), weights)
    config = copy / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    return "--model", "changed"


EMBEDDING = "model.embed_tokens.weight"


def reserving(token, head):
    """Make a token's row of the head like those of three others, as if none had been trained."""

    def change(weights):
        rows = weights[head] = weights[EMBEDDING] + 0
        rows[mx.array([token, 5, 6, 7])] = rows.mean(0) + 1e-4 * mx.random.normal(rows[:4].shape)

    return change


@pytest.mark.parametrize("kind", ["lora", "full"])
@pytest.mark.parametrize("head", [EMBEDDING, "lm_head.weight"])
def test_an_untrained_stop_token_is_refused(head, kind, flags, capsys):
    flags += with_weights(flags[1], reserving(2, head), tie_word_embeddings=head == EMBEDDING)
    line = refusal(capsys, *flags, "--fine-tune-type", kind)
    assert "'<|im_end|>'" in line
    assert "--train-embeddings" in line


def test_orpo_also_refuses_an_untrained_stop_token(flags, capsys):
    flags += with_weights(flags[1], reserving(2, EMBEDDING), tie_word_embeddings=True)
    pairs = "--train-mode", "orpo", "--data", str(ROOT / "examples/pairs")
    assert "--train-embeddings" in refusal(capsys, *flags, *pairs)


@pytest.mark.parametrize("kind", ["lora", "dora"])
def test_rows_of_zeros_in_the_head_are_refused_and_their_cure_trains(kind, flags, capsys):
    def blank(weights):
        weights[EMBEDDING][mx.array([0, 2, 5])] = 0

    flags += [*with_weights(flags[1], blank), "--fine-tune-type", kind, "--learning-rate", "1e-3"]
    assert "--train-embeddings" in refusal(capsys, *flags)
    ours(*flags, "--train-embeddings")
    base, tuned = (mlx_lm.load("changed", adapter_path=path) for path in (None, "adapters"))
    expected = [plain_loss(*each, range(6, 10)) for each in (base, tuned)]
    assert val_losses()[::2] == pytest.approx(expected, abs=1e-4)
    assert tuned[0](mx.array([[7, 8]]))[0, :, 2].all()


def test_a_base_model_learns_to_stop_at_an_untrained_token(two_blocks, flags, capsys):
    """Its template closes a turn with <|im_end|>, but it stops only at <|endoftext|>."""
    flags += with_weights(str(two_blocks), reserving(0, EMBEDDING), eos_token_id=0)
    file = Path("changed/tokenizer_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"eos_token": "<|endoftext|>"}))
    asked = [{"role": "system", "content": "a"}, {"role": "user", "content": "Who?"}]
    write("train", [{"messages": [*asked, {"role": "assistant", "content": "Ann"}]}])
    Path("valid.jsonl").unlink()
    more = "--train-on last --iters 10 --learning-rate 1e-3 --num-layers 1 --val-batches 0"
    assert "'<|endoftext|>'" in refusal(capsys, *flags, *more.split())
    ours(*flags, *more.split(), "--train-embeddings")
    model, tokenizer = mlx_lm.load("changed", adapter_path="adapters")
    prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True)
    steps = list(mlx_lm.stream_generate(model, tokenizer, prompt, max_tokens=9))
    assert (steps[0].text, steps[-1].token, steps[-1].finish_reason) == ("Ann", 0, "stop")


def test_a_token_beyond_the_embedding_is_refused_by_name(flags, capsys):
    def shorten(weights):
        weights[EMBEDDING] = weights[EMBEDDING][:300]

    flags += with_weights(flags[1], shorten, vocab_size=300)
    for more in ([], ["--dry-run"]):
        assert re.search(
            r"the token '.+' with the id 3\d\d.* only 300", refusal(capsys, *flags, *more)
        )
