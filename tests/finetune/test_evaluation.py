"""``eval``, against mlx-lm's own generation and the plain loss."""

import json
import math
import shutil
import sys
from pathlib import Path

import pytest
from finetuning import WORDS, metrics, ours, write

from mlx_nn_utils.commands.cli import main

mlx_lm = pytest.importorskip("mlx_lm")
finetune = pytest.importorskip("mlx_nn_utils.finetune")
pytestmark = pytest.mark.slow

ROWS = [{"prompt": " ".join(WORDS[i : 2 * i + 1]), "completion": WORDS[20 + i]} for i in range(5)]


def answer(loaded, prompt):
    asked = [{"role": "user", "content": prompt}]
    tokens = loaded[1].apply_chat_template(asked, add_generation_prompt=True)
    return mlx_lm.generate(*loaded, tokens, max_tokens=48).strip()


def evaluated(*flags):
    assert main(["eval", "--json", "result.json", *flags]) == 0
    return json.loads(Path("result.json").read_text())


def test_it_gives_the_losses_and_the_answers_of_both_models(flags, capsys, monkeypatch):
    write("train", ROWS[:3])
    write("valid", ROWS)
    Path("test.jsonl").unlink()
    more = "--fine-tune-type full --train-embeddings --learning-rate 3e-3 --iters 80"
    more += " --train-on last --batch-size 3"
    ours(*flags, *more.split(), "--val-batches", "-1", "--steps-per-eval", "99")
    result = evaluated()
    losses = [line["val_loss"] for line in metrics() if "val_loss" in line]
    assert [result[name]["loss"] for name in ("base", "tuned")] == pytest.approx(losses, abs=1e-4)
    tuned = mlx_lm.load(flags[1], adapter_path="adapters")
    answers = [answer(tuned, row["prompt"]) for row in ROWS]
    assert [sample["tuned"].removesuffix(" [...]") for sample in result["samples"]] == answers
    assert [sample["expected"] for sample in result["samples"]] == [r["completion"] for r in ROWS]
    assert (result["base"]["exact_match"], result["tuned"]["exact_match"]) == (0, 0.6)
    assert capsys.readouterr().out.splitlines()[-1].split() == ["exact", "match", "0.0%", "60.0%"]
    assert evaluated("--samples", "0") == result | {"samples": []}
    assert finetune.Run.open("adapters").evaluate(ROWS[1:4])["tuned"]["exact_match"] == 2 / 3
    monkeypatch.delattr("mlx_lm.models.cache.KVCache.merge")  # As for a cache without batches.
    assert evaluated()["samples"] == result["samples"]


def test_it_reads_the_adapters_of_mlx_lm_and_prefers_the_test_rows(flags, monkeypatch, capsys):
    from mlx_lm import lora

    Path("c.yaml").write_text("lora_parameters: {rank: 2, scale: 9, dropout: 0, alpha: 1}\nmine: 1")
    monkeypatch.setattr(sys, "argv", ["lora", *flags, "-c", "c.yaml"])
    lora.main()
    assert finetune.Run.open("adapters").config.lora_parameters.scale == 9
    result = evaluated()
    assert (result["split"], result["tuned"]["exact_match"], result["samples"]) == (
        "test",
        None,
        [],
    )
    assert result["tuned"]["loss"] < result["base"]["loss"]
    assert main(["eval", "--json", "test.jsonl"]) == 2
    assert "a file that eval did not write" in capsys.readouterr().err


def test_for_pairs_it_gives_the_accuracy(flags):
    pairs = [{"prompt": r["prompt"], "chosen": "yes", "rejected": r["completion"]} for r in ROWS]
    config = finetune.Config(model=flags[1], train_mode="dpo", iters=4, num_layers=1)
    run = finetune.train(config.replace(learning_rate=1e-3), pairs[:3], pairs)
    result = run.evaluate(samples=1)
    assert result["base"]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert result["tuned"]["accuracy"] == pytest.approx(run.metrics[-1]["val_accuracy"])
    assert result["samples"][0]["expected"] == "yes"
    with pytest.raises(finetune.Error, match="no test or valid rows"):
        finetune.Run.open("adapters").evaluate()


@pytest.mark.parametrize(
    "planted",
    [
        {"trust_remote_code": True, "model": "theirs"},
        {"hf_dataset": {"path": "pandas", "config": {"data_files": "rows.pkl"}}},
        {"hf_dataset": [{"path": "a/b", "config": {"trust_remote_code": True}}]},
        {"data": "pandas"},
    ],
    ids=str,
)
def test_a_strangers_folder_runs_no_code(planted, flags, monkeypatch):
    ours(*flags, "--iters", "1")
    config = Path(shutil.copytree(flags[1], "theirs"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_file": "model.py"}))
    Path("theirs/model.py").write_text("open('ran', 'w')")
    monkeypatch.setattr("datasets.load_dataset", lambda *_, **__: Path("ran").touch())
    file = Path("adapters/adapter_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | planted))
    assert main(["eval"]) == main(["lora", "--test"]) == 2
    assert not Path("ran").exists()


@pytest.mark.parametrize("text", [None, "", "[]", '{"model": "a", "lora_parameters": {"rank": 0}}'])
def test_a_folder_without_its_options_is_refused(text, flags, capsys):
    Path("adapters").mkdir()
    Path("adapters/adapters.safetensors").touch()
    if text is not None:
        Path("adapters/adapter_config.json").write_text(text)
    assert main(["eval"]) == 2
    assert "adapters" in capsys.readouterr().err


def test_a_run_finds_its_files_from_any_folder_and_knows_its_base(flags, small, monkeypatch):
    shutil.copytree(flags[1], "base")
    ours(*flags, "--model", "base", "--keep-best", "--iters", "1")
    expected = evaluated("--adapter-path", "adapters/best")
    shutil.copytree(small(seed=1), "elsewhere/base")
    monkeypatch.chdir("elsewhere")
    assert evaluated("--adapter-path", "../adapters/best") == expected
    shutil.copytree("base", "../base", dirs_exist_ok=True)
    with pytest.raises(finetune.Error, match="now has other weights"):
        finetune.Run.open("../adapters").load()
    assert evaluated("--adapter-path", "../adapters", "--model", "base") != expected
