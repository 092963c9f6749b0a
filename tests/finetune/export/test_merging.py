"""A merged model, as mlx-lm reads it, beside the model with its adapters."""

import json
import shutil
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import pytest
from exporting import (
    export,
    files_in,
    finetune,
    kept_by,
    layouts,
    loaded,
    log_probs,
    save_base,
    save_run,
    text,
    utils,
    valid_rows,
    weights_in,
)
from language_models import KINDS
from mlx.utils import tree_unflatten

from mlx_nn_utils.commands.cli import main

VOCABULARY_KEYS = ["model.embed_tokens", "lm_head", "mlp.up_proj"]


def fused():
    model = utils.load("base", adapter_path="adapters")[0]
    layers = [(path, layer.fuse()) for path, layer in model.named_modules() if "lora_a" in layer]
    model.update_modules(tree_unflatten(layers)).set_dtype(mx.float32)
    return utils.dequantize_model(model)


def assert_kept(result, least=0.95):
    assert kept_by(loaded("out")) == pytest.approx(result.kept, abs=2e-3)
    assert result.kept >= least


@pytest.mark.exhaustive
def test_real_weights_keep_their_training_at_the_same_size(two_blocks):
    model, tokenizer, config = utils.load(two_blocks, return_config=True)
    model.set_dtype(mx.bfloat16)
    config = utils.quantize_model(model, config, 64, 4)[1]
    utils.save("base", two_blocks, model, tokenizer, config)
    utils.save("wide", two_blocks, loaded("base"), tokenizer, utils.load_config(two_blocks))
    save_run()
    shutil.rmtree("adapters")
    rows = [{"text": text(start)} for start in range(0, 48, 2)]
    options = {"iters": 8, "batch_size": 2, "num_layers": 1, "learning_rate": 1e-4}
    finetune.train(finetune.Config(model="wide", **options), rows)
    result = finetune.Run.open("adapters", model="base", data="data").export("out")
    assert layouts("out") == layouts("base")
    assert kept_by(loaded("out")) == pytest.approx(result.kept, abs=5e-3)
    assert kept_by(fused()) < 0.8 < 0.98 < result.kept


def test_the_command_reports_the_true_figures_and_keeps_other_layers_bytes(capsys):
    save_base()
    save_run(0.05)
    Path("base/generation_config.json").write_text('{"eos_token_id": [2, 1]}')
    Path("base/private.jsonl").write_text("{}")
    assert main(["export", "--to", "my model"]) == 0
    targets = mx.concatenate([row[0, 1:] for row in valid_rows()])
    tuned, merged = (
        nn.losses.nll_loss(log_probs(model), targets, reduction="mean").item()
        for model in (loaded("base", "adapters"), loaded("my model"))
    )
    output = capsys.readouterr().out
    assert f"kept {kept_by(loaded('my model')):.1%}" in output
    assert f"valid rows: tuned {tuned:.3f}, exported {merged:.3f}" in output
    assert f"--model '{Path('my model').resolve()}'" in output
    old, new = weights_in("base"), weights_in("my model")
    changed = {name for name in old if not mx.array_equal(old[name], new[name])}
    assert changed == {name for name in old if "layers.1." in name and "_proj" in name}
    assert layouts("my model") == layouts("base")
    ours, theirs = (utils.load(folder)[1] for folder in ("my model", "base"))
    assert (ours.chat_template, ours.eos_token_ids) == (theirs.chat_template, {1, 2})
    assert not Path("my model/private.jsonl").exists()


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_model_merges_exactly_into_float32(kind):
    sizes = {"vocab_size_per_layer_input": 384} if kind == "shared keys" else {}
    save_base(kind, bits=None, dtype=mx.float32, **sizes)
    save_run(0.01, blocks=-1, keys=["mixer.in_proj"] if kind == "state space" else None)
    assert export().kept > 0.9999
    assert mx.allclose(log_probs(loaded("out")), log_probs(loaded("base", "adapters")), atol=1e-3)


@pytest.mark.parametrize(
    ("base", "run"),
    [
        ({"kind": "qwen2"}, {"kind": "dora"}),
        ({}, {"keys": VOCABULARY_KEYS}),
        ({"kind": "untied"}, {"keys": VOCABULARY_KEYS}),
        ({"bits": None}, {"kind": "dora", "keys": VOCABULARY_KEYS}),
        ({"bits": None}, {"kind": "full"}),
        ({"kind": "experts", "num_local_experts": 8}, {}),
        ({"mode": "mxfp4"}, {}),
        ({"spared": {"v_proj": {"bits": 6, "group_size": 32}, "o_proj": False}}, {}),
        ({"kind": "qwen2"}, {}),
    ],
    ids=str,
)
@pytest.mark.usefixtures("_any_share")
def test_each_kind_of_run_keeps_the_layout_of_its_base(base, run):
    save_base(**base)
    save_run(0.1, **run)
    assert_kept(export(), 0.85)
    assert layouts("out") == layouts("base")


@pytest.mark.parametrize(
    ("before", "after"), [(4, 16), (4, 8), (4, 32), (8, 5), (None, 4), (None, 8)]
)
def test_bits_apply_to_every_layer(before, after):
    save_base(bits=before)
    save_run(0.1)
    assert_kept(result := export("out", "mlx", after))
    model = utils.load("out")[0]
    layers = [model.model.embed_tokens, *(block.mlp.up_proj for block in model.layers)]
    assert {getattr(x, "bits", 8 * x.weight.itemsize) for x in layers} == {after, result.bits}


@pytest.mark.usefixtures("_any_share")
def test_sixteen_bits_keep_an_update_that_plain_rounding_takes_back():
    save_base(bits=None, hidden_size=256)
    save_run(2e-5)
    old, trained = weights_in("base"), weights_in("adapters")
    name = "model.layers.1.mlp.up_proj"
    update = 10 * (trained[f"{name}.lora_a"] @ trained[f"{name}.lora_b"]).T
    export()

    def share(weight):
        change = weight.astype(mx.float32) - old[f"{name}.weight"]
        return float((change * update).sum() / update.square().sum())

    assert weights_in("out")[f"{name}.weight"].dtype == mx.bfloat16
    assert share(weights_in("out")[f"{name}.weight"]) == pytest.approx(1, abs=0.1)
    assert share(old[f"{name}.weight"] + update.astype(mx.bfloat16)) < 0.6


@pytest.mark.parametrize("gone", [[], ["valid"], ["train"], ["train", "valid"]], ids=str)
def test_a_merge_that_keeps_too_little_gets_more_bits_in_the_trained_layers(gone):
    save_base()
    save_run(0.002)
    for split in gone:
        Path(f"data/{split}.jsonl").unlink()
    result = export(notes=(notes := []))
    assert "so the trained layers get 6 bits" in " ".join(notes)
    assert ("stochastically" in notes[0]) == ("train" in gone)
    assert kept_by(loaded("out")) > 0.9 < result.kept
    blocks = utils.load("out")[0].layers
    assert blocks[0].mlp.up_proj.bits == 4 < blocks[1].mlp.up_proj.bits


@pytest.mark.parametrize("has_rows", [True, False])
def test_given_bits_that_lose_the_training_are_refused(capsys, has_rows):
    save_base()
    save_run(0.002)
    has_rows or shutil.rmtree("data")
    before = files_in()
    assert main(["export", "--to", "out", "--bits", "4"]) == 2
    assert "of the training" in capsys.readouterr().err
    assert files_in() == before


@pytest.mark.parametrize("size", [0.0, float("nan")])
def test_no_training_is_all_kept_and_a_diverged_one_is_refused(size):
    save_base()
    save_run(size)
    if size:
        with pytest.raises(finetune.Error, match="not finite"):
            export()
    else:
        assert export().kept > 0.999
        assert layouts("out") == layouts("base")


def test_a_run_from_python_exports_with_its_rows_and_so_does_its_best():
    save_base(bits=None, dtype=mx.float32)
    rows = [{"text": text(start)} for start in range(8)]
    options = {"iters": 2, "batch_size": 2, "num_layers": 1, "learning_rate": 1e-2}
    run = finetune.train(finetune.Config(model="base", keep_best=True, **options), rows, rows[:2])
    assert run.export("out").checked_on == "valid"
    assert finetune.Run.open("adapters/best").export("best").checked_on is None
    assert kept_by(loaded("out")) > 0.9999 < kept_by(loaded("best"))


def test_a_long_row_is_checked_on_its_last_targets():
    save_base(bits=None, dtype=mx.float32)
    save_run(0.05)
    row = {"prompt": text(0) * 80, "completion": text(9)}
    Path("data/valid.jsonl").write_text(json.dumps(row))
    run = finetune.Run.open("adapters", train_on="replies", max_seq_length=8192, data="data")
    Path("data/train.jsonl").unlink()
    tokens, mask = run.dataset("valid").sequence(0)
    end = mask.nonzero()[0][-1] + 1
    assert end > 2000
    window = mx.array([*tokens[:128].tolist(), *tokens[end - 384 : end].tolist()])
    losses = nn.losses.cross_entropy(loaded("base", "adapters")(window[None, :-1])[0], window[1:])
    expected = losses[-int(mask.sum()) :].mean().item()
    assert run.export("out").tuned_loss == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("how", [("out", "mlx"), ("out.gguf", "gguf")])
def test_few_blocks_are_in_memory_at_once(how):
    save_base(bits=None, num_hidden_layers=32, hidden_size=128, intermediate_size=1024)
    save_run(0.05, blocks=2)
    for split in ("train", "valid"):
        Path(f"data/{split}.jsonl").write_text(json.dumps({"text": text(len(split))}))
    budget = sum(x.nbytes for x in weights_in("base").values()) // 4
    before, events = mx.get_active_memory(), []
    mx.reset_peak_memory()
    finetune.Run.open("adapters", memory_budget=budget).export(*how, callbacks=[events.append])
    assert mx.get_peak_memory() - before < budget
    assert [e.done for e in events if getattr(e, "task", "") == "Merging"] == list(range(34))
