"""``--train-mode grpo``, against a plain GRPO on whole rows with a second model."""

import json
import re
import shutil
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from finetuning import WORDS, adapters, contents, metrics, ours, refusal, write
from mlx.utils import tree_flatten, tree_map
from scripts import run
from support import active, assert_close

from mlx_nn_utils.commands.cli import main
from mlx_nn_utils.commands.measuring import relative_error

finetune = pytest.importorskip("mlx_nn_utils.finetune")
mlx_lm = pytest.importorskip("mlx_lm")
pytestmark = pytest.mark.slow

REWARDS = """
def even(completion_ids, **kwargs):
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]

def same(completions, **kwargs):
    return [0.1] * len(completions)
"""
ONLY_ON_ONE_RANK = """import mlx.core as mx
    assert not (mx.distributed.init().rank() and kwargs["trainer_state"].global_step)
    """


def prompt(i):
    return {"prompt": " ".join(WORDS[i : i + 2 + 3 * (i % 3)]), "answer": str(i)}


def even(completion_ids, **kwargs):
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]


@pytest.fixture(scope="module")
def stopping(small, tmp_path_factory):
    """Give a model that stops at one token in five, so that completions differ in length."""
    folder = tmp_path_factory.mktemp("stopping")
    for file in Path(small()).iterdir():
        (folder / file.name).write_bytes(file.read_bytes())
    config = json.loads((folder / "config.json").read_text())
    config["eos_token_id"] = list(range(2, config["vocab_size"], 5))
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


@pytest.fixture
def grpo(flags, stopping):
    Path("rewards.py").write_text(REWARDS)
    for split, numbers in {"train": range(5), "valid": range(5, 8), "test": range(8, 10)}.items():
        write(split, map(prompt, numbers))
    own = "--train-mode grpo --reward-funcs rewards.py:even --num-generations 3 --num-layers 1"
    return [*flags, *own.split(), "--max-completion-length", "4", "--model", stopping]


@pytest.fixture
def config(stopping, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sizes = {"num_generations": 3, "max_completion_length": 4, "batch_size": 2, "num_layers": 1}
    options = {"iters": 2, "steps_per_report": 1, "learning_rate": 1e-2, "overwrite": True}
    return finetune.Config(model=stopping, train_mode="grpo", **sizes, **options)


def plain_grpo(model, reference, tokenizer, call, config):
    """Give TRL's loss, and the mean KL."""
    rewards = np.array(call["rewards"]).reshape(-1, config.num_generations)
    spread = rewards.std(1, ddof=1, keepdims=True)
    advantages = ((rewards - rewards.mean(1, keepdims=True)) / (spread + 1e-4)).flatten().tolist()
    losses, divergences = [], []
    for text, ids, advantage in zip(call["prompts"], call["ids"], advantages, strict=True):
        asked = [{"role": "user", "content": text}]
        row = mx.array([tokenizer.apply_chat_template(asked, add_generation_prompt=True) + ids])
        new, old = (
            -nn.losses.cross_entropy(m(row[:, :-1]) / config.temperature, row[:, 1:])[
                0, -len(ids) :
            ]
            for m in (model, reference)
        )
        ratio = mx.exp(new - mx.stop_gradient(new))
        divergences.append(mx.exp(old - new) - (old - new) - 1)
        gain = mx.minimum(ratio * advantage, mx.clip(ratio, 0.8, 1.2) * advantage)
        losses.append(config.beta * divergences[-1] - gain)
    loss = {
        "dapo": mx.concatenate(losses).mean(),
        "grpo": mx.stack([each.mean() for each in losses]).mean(),
        "dr_grpo": mx.concatenate(losses).sum() / (len(losses) * config.max_completion_length),
    }[config.loss_type]
    return loss, mx.concatenate(divergences).mean()


@pytest.mark.parametrize(
    ("loss_type", "beta", "temperature"),
    [("dapo", 0, 0.7), ("grpo", 0.5, 1), ("dr_grpo", 0.5, 1.3)],
)
def test_two_updates_are_those_of_a_plain_grpo(loss_type, beta, temperature, config):
    calls = []

    def reward(prompts, completion_ids, answer, **kwargs):
        rewards = [
            1.0 if a == "1" else x for a, x in zip(answer, even(completion_ids), strict=True)
        ]
        calls.append({"prompts": prompts, "ids": completion_ids, "rewards": rewards})
        return rewards

    config = config.replace(loss_type=loss_type, beta=beta, temperature=temperature, iters=4)
    config = config.replace(fine_tune_type="full", optimizer="sgd", learning_rate=0.5)
    config = config.replace(grad_accumulation_steps=2, num_generations=6, num_layers=2)
    trained = finetune.train(config, map(prompt, range(3)), reward_funcs=[reward])
    (model, tokenizer), reference = mlx_lm.load(config.model), mlx_lm.load(config.model)[0]
    model.freeze()
    for block in model.layers[-2:]:
        block.unfreeze()
    for report, call in zip(trained.metrics, calls[1:], strict=True):
        (loss, kl), gradients = nn.value_and_grad(model, plain_grpo)(
            model, reference, tokenizer, call, config
        )
        model.update(tree_map(lambda w, g: w - 0.5 * g, model.trainable_parameters(), gradients))
        stopped = [ids[-1] in tokenizer.eos_token_ids for ids in call["ids"]]
        assert 0 < sum(stopped) < len(stopped)
        assert all(tokenizer.eos_token_ids.isdisjoint(ids[:-1]) for ids in call["ids"])
        groups = np.reshape(call["rewards"], (3, 6))
        expected = {
            "train_loss": loss.item(),
            "train_reward": groups.mean(),
            "train_frac_reward_zero_std": np.mean(np.ptp(groups, 1) == 0),
            "train_completion_length": np.mean([len(ids) for ids in call["ids"]]),
            "train_clipped_ratio": 1 - np.mean(stopped),
        } | ({"train_kl": kl.item()} if beta else {})
        assert {name: report[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    assert kl > 1e-3
    start, end = (dict(tree_flatten(m.parameters())) for m in (reference, model))
    own = adapters("adapters")
    changes = [{name: each[name] - start[name] for name in own} for each in (own, end)]
    assert relative_error(*changes) < 1e-4


def test_a_resumed_run_ends_on_the_same_bits_and_files(grpo, capsys):
    Path("c.yaml").write_text("lora_parameters: {rank: 2, scale: 4.0, dropout: 0.3}")
    grpo += ["-c", "c.yaml", "--beta", "0.1", "--steps-per-report", "1", "--iters", "3"]
    whole = ours(*grpo, "--test", folder="whole")
    assert re.search(r"Test reward [\d.]+, reward even", capsys.readouterr().out)
    ours(*grpo, "--iters", "1")
    with Path("adapters/completions.jsonl").open("a") as file:
        file.write('{"iteration": 2, "completion": "after the save"}\n')
    assert "--temperature was 1.0" in refusal(capsys, *grpo, "--resume", "--temperature", "2")
    assert_close(ours(*grpo, "--resume"), whole, 0)
    assert contents()["completions.jsonl"] == contents("whole")["completions.jsonl"]
    lines = list(map(json.loads, contents()["completions.jsonl"].splitlines()))
    assert [line["iteration"] for line in lines] == [1] * 3 + [2] * 3 + [3] * 3
    assert lines[0]["reward"] == lines[0]["rewards"]["even"]
    ours(*grpo, "--iters", "1")
    assert len(contents()["completions.jsonl"].splitlines()) == 3


def test_the_reference_is_the_adapted_model_that_the_run_started_from(config):
    rows = list(map(prompt, range(4)))
    first = finetune.train(config.replace(adapter_path="first"), rows, reward_funcs=[even])
    config = config.replace(resume_adapter_file=first.weights_file, beta=0.1, learning_rate=0.05)
    divergences = [m["train_kl"] for m in finetune.train(config, rows, reward_funcs=[even]).metrics]
    assert divergences[0] < 1e-8 < 1e-4 < divergences[1]
    Path("first").rename("moved")
    with pytest.raises(finetune.Error, match="same --resume-adapter-file"):
        finetune.train(config.replace(resume_adapter_file=None, resume=True), rows, None, [even])


def test_it_learns_and_keeps_the_best_reward_which_eval_and_export_show(grpo, capsys):
    sizes = "--iters 8 --steps-per-eval 4 --num-generations 8 --val-batches -1 --batch-size 1"
    ours(*grpo, *sizes.split(), "--learning-rate", "2e-2", "--keep-best")
    rewards = [line["val_reward"] for line in metrics() if "val_reward" in line]
    assert max(rewards) > rewards[0] + 0.1
    Path("test.jsonl").unlink()
    assert main(["eval", "--adapter-path", "adapters/best", "--json", "result.json"]) == 0
    result = json.loads(Path("result.json").read_text())
    found = [result[name]["reward"] for name in ("base", "tuned")]
    assert found == pytest.approx([rewards[0], max(rewards)])
    model, tokenizer = finetune.Run.open("adapters/best").load()
    sample = result["samples"][0]
    greedy = mlx_lm.generate(model, tokenizer, tokenizer.encode(sample["prompt"]), max_tokens=4)
    assert (sample["expected"], sample["tuned"].removesuffix(" [...]")) == ("5", greedy.strip())
    Path("rewards.py").unlink()
    assert main(["export", "--to", "merged"]) == 0
    assert "kept 100.0%" in capsys.readouterr().out


def test_patience_goes_by_the_reward(config):
    def falling(completion_ids, trainer_state, answer):
        is_held_out = answer[0] == "9"
        return [-trainer_state.global_step if is_held_out else x for x in even(completion_ids)]

    config, seen = config.replace(iters=9, steps_per_eval=1, patience=2), []
    finetune.train(config, map(prompt, range(4)), [prompt(9)], [falling], [seen.append])
    assert seen[-1].text.startswith("Stopping early: no higher val reward in 2 tries")
    assert any(isinstance(event, finetune.events.Sampled) for event in seen)


@pytest.mark.parametrize("beta", ["0", "0.1"])
def test_a_reward_that_never_differs_costs_no_backward_pass_and_is_blamed(
    beta, grpo, capsys, monkeypatch
):
    monkeypatch.delattr("mlx_nn_utils.lm.prefixes.completions.Scorer.zero_with_gradient")
    grpo[grpo.index("rewards.py:even")] = "rewards.py:same"
    sizes = "--iters 11 --val-batches 0 --batch-size 1 --max-completion-length 1"
    text = refusal(capsys, *grpo, *sizes.split(), "--beta", beta)
    assert "the reward is the cause" in text
    assert "For example, " in text
    assert not Path("adapters/adapters.safetensors").exists()


@pytest.mark.parametrize("failing_call", [5, 6], ids=["in training", "in validation"])
def test_a_reward_that_fails_later_leaves_a_run_that_resumes(failing_call, config):
    calls, rows = [], (list(map(prompt, range(4))), [prompt(7)])

    def flaky(completion_ids, **kwargs):
        calls.append(None)
        return even(completion_ids) if len(calls) != failing_call else 1 / 0

    whole = finetune.train(config.replace(adapter_path="whole"), *rows, [even])
    with pytest.raises(finetune.Error, match=r"flaky raised ZeroDivisionError.*--resume"):
        finetune.train(config, *rows, [flaky])
    resumed = finetune.train(config.replace(resume=True), *rows, [even])
    assert_close(adapters("adapters"), adapters("whole"), 0)
    rewards = [[line.get("val_reward") for line in each.metrics] for each in (resumed, whole)]
    assert rewards[0] == rewards[1]


def test_a_folder_runs_only_the_code_that_this_user_trained_it_with(grpo, capsys, monkeypatch):
    Path("rewards.py").write_text(REWARDS + "open('ran', 'w').close()")
    ours(*grpo, "--iters", "1", "--val-batches", "0")
    Path("ran").unlink()
    Path("adapters").rename("stranger")
    for command in (["eval"], ["lora", "--test"]):
        assert main([*command, "--adapter-path", "stranger"]) == 2
        assert "--reward-funcs rewards.py:even" in capsys.readouterr().err
    with pytest.raises(finetune.Error, match="not run unasked"):
        finetune.train(finetune.Run.open("stranger").config.replace(adapter_path="other"))
    Path("stranger").rename("adapters")
    Path("elsewhere").mkdir()
    with monkeypatch.context() as patch:
        patch.chdir("elsewhere")
        assert finetune.Run.open("../adapters").config.reward_funcs[0].endswith("/rewards.py:even")
    Path("rewards.py").write_text(REWARDS + "open('ran', 'w').close()  # Changed.")
    assert main(["eval"]) == 2
    assert not Path("ran").exists()
    assert main(["eval", "--reward-funcs", "rewards.py:even"]) == 0
    assert Path("ran").exists()


def test_functions_may_compare_a_group_and_keep_their_weights_by_name(config):
    def centred(completion_ids, **kwargs):
        groups = np.reshape([ids[0] for ids in completion_ids], (-1, config.num_generations))
        return (groups - groups.mean(1, keepdims=True)).flatten()

    def one(completions, **kwargs):
        return [1.0] * len(completions)

    weighted = config.replace(iters=1, reward_weights=[0.5, 3])
    finetune.train(weighted, [prompt(1)], None, [centred, one])
    opened = finetune.Run.open("adapters")
    result = opened.evaluate([prompt(2)], reward_funcs=[one, centred])["tuned"]
    assert (result["reward"], result["greedy_reward"]) == (pytest.approx(3), None)
    assert finetune.Run.open("adapters", reward_funcs=[one]).config.reward_weights == (3,)
    with pytest.raises(finetune.Error, match="weights for the reward functions centred, one"):
        opened.evaluate([prompt(2)], reward_funcs=[one, even])


def test_a_callable_serves_the_run_that_it_trained_but_is_not_stored(config):
    trained = finetune.train(config.replace(iters=1), [prompt(1)], [prompt(2)], [even])
    opened = finetune.Run.open("adapters")
    with pytest.raises(finetune.Error, match="even was given in Python"):
        opened.evaluate([prompt(2)])
    assert opened.evaluate([prompt(2)], reward_funcs=[even]) == trained.evaluate() | {
        "split": "test"
    }


def test_memory_does_not_grow_with_the_group(config):
    def peak(size):
        options = config.replace(num_generations=size, iters=1, max_completion_length=8)
        rows = [{"prompt": " ".join(WORDS[i : i + 70])} for i in (0, 1)]
        others = active() / 1e9
        return finetune.train(options, rows, None, [even]).metrics[0]["peak_memory"] - others

    assert peak(32) < 1.1 * peak(4)


@pytest.fixture
def deep(small, tmp_path):
    """Give a function that saves a model with enough blocks to leave some on disk."""
    from mlx_lm import utils
    from mlx_lm.models import llama

    def save(bits=None):
        shutil.copytree(small(), tmp_path / "deep")
        config = json.loads((tmp_path / "deep/config.json").read_text())
        config |= {"num_hidden_layers": 8, "intermediate_size": 512}
        model = llama.Model(llama.ModelArgs.from_dict(config))
        model, config = utils.quantize_model(model, config, 64, bits) if bits else (model, config)
        utils.save_model(tmp_path / "deep", model)
        utils.save_config(config, tmp_path / "deep/config.json")
        return str(tmp_path / "deep")

    return save


@pytest.mark.parametrize("bits", [None, pytest.param(4, marks=pytest.mark.exhaustive)])
def test_the_least_budget_of_a_dry_run_holds_and_changes_no_update(bits, deep, grpo, capsys):
    write("train", [{"prompt": " ".join(WORDS[:30])}])
    Path("valid.jsonl").unlink()
    grpo += ["--model", deep(bits), "--iters", "1", "--optimizer", "sgd", "--learning-rate", "1"]
    grpo += ["--max-completion-length", "3", "--num-layers", "2"]
    assert main(["lora", *grpo, "--dry-run"]) == 0
    output = capsys.readouterr().out
    assert "[[a sampled completion]]" in output
    estimate = float(re.findall(r"Estimated peak memory: ([\d.]+)", output)[0])
    others = active()
    budget = others + 10**6 * min(map(int, re.findall(r"--memory-budget (\d+)MB", output)))
    free = ours(*grpo, folder="free")
    assert 0.5 < (metrics("free")[0]["peak_memory"] - others / 1e9) / estimate < 1.2
    capsys.readouterr()
    assert_close(ours(*grpo, "--memory-budget", str(budget)), free, 1e-4)
    assert bits or "on disk" in capsys.readouterr().out
    assert metrics()[0]["peak_memory"] < budget / 1e9
    assert "--memory-budget" in refusal(capsys, *grpo, "--overwrite", "--memory-budget", "200KB")


def test_streamed_blocks_give_the_same_update(config, monkeypatch):
    config, rows = config.replace(iters=1, optimizer="sgd", learning_rate=1), [prompt(2)]
    finetune.train(config.replace(adapter_path="whole"), rows, None, [even])
    monkeypatch.setattr("mlx_nn_utils.lm.streaming._CPU_SLICE", 16)
    monkeypatch.setattr("mlx_nn_utils.finetune.fit.sampled._Sampling.fits", only_streamed)
    seen = []
    finetune.train(config, rows, None, [even], [seen.append])
    assert any("streamed in slices of 16" in getattr(event, "text", "") for event in seen)
    assert_close(adapters("adapters"), adapters("whole"), 1e-4)


def only_streamed(_):
    yield finetune.fit.Fit((1, 8), 1)


@pytest.mark.exhaustive
def test_two_ranks_train_as_one(grpo, tmp_path):
    grpo += ["--optimizer", "sgd", "--learning-rate", "0.1", "--beta", "0.1"]
    run("-m", "mlx_nn_utils", "lora", *grpo, "--adapter-path", "two", cwd=tmp_path, ranks=2)
    assert_close(adapters("two"), ours(*grpo), 1e-4)
    Path("rewards.py").write_text(REWARDS.replace("return [sum", ONLY_ON_ONE_RANK + "return [sum"))
    words = "-m", "mlx_nn_utils", "lora", *grpo, "--adapter-path", "failed"
    assert run(*words, cwd=tmp_path, ranks=2).count("The run is saved") == 2
    for one, two in zip(metrics(), metrics("two"), strict=True):
        names = [name for name in one if re.search("reward|kl|loss", name)]
        assert [two[name] for name in names] == pytest.approx([one[n] for n in names], abs=1e-5)
