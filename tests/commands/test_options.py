"""One schema reads flags and YAML: what has one meaning is taken, and the rest is named."""

import shutil
import sys
from pathlib import Path

import pytest
from finetuning import refusal

pytest.importorskip("mlx_nn_utils.finetune")

from mlx_lm import convert, lora

from mlx_nn_utils import finetune
from mlx_nn_utils.commands.cli import main
from mlx_nn_utils.commands.lora import make_parser
from mlx_nn_utils.finetune.model import pretrained

pytestmark = pytest.mark.usefixtures("flags")


def parse(words):
    """Give the config that the command would train with."""
    seen = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(finetune, "train", seen.append)
        assert main(["lora", *words]) == 0
    return seen[0]


def from_yaml(text):
    Path("options.yaml").write_text(text)
    return ["--train", "-c", "options.yaml"]


def lora_with(**changes):
    settings = {"rank": 2, "scale": 4.0, "dropout": 0.0} | changes
    return f"lora_parameters: {{{', '.join(f'{k}: {v}' for k, v in settings.items())}}}"


def test_the_flags_and_defaults_include_those_of_mlx_lm():
    theirs = {action.option_strings[-1] for action in lora.build_parser()._actions} - {"--help"}
    assert theirs <= {action.option_strings[-1] for action in make_parser()._actions}
    defaults = dict(lora.CONFIG_DEFAULTS)
    for name in ("train", "test", "config", "val_batches", "test_batches"):
        del defaults[name]
    assert finetune.Config(**defaults).as_json() == finetune.Config().as_json()


@pytest.mark.parametrize(
    ("text", "more", "rank", "scale"),
    [
        ("lora_parameters: {rank: 4}", [], 4, 20),
        ("lora_parameters: {rank: 4, alpha: 32}", [], 4, 8),
        ("lora_parameters: {rank: 4, alpha: 32}", ["--rank", "16"], 16, 2),
        ("rank: 2", [], 2, 20),
    ],
)
def test_the_adapters_take_a_rank_and_an_alpha(text, more, rank, scale):
    found = parse([*from_yaml(text), *more]).as_json()["lora_parameters"]
    assert found == {"rank": rank, "scale": scale, "dropout": 0}


def test_a_flag_overrides_its_rival_in_the_file():
    options = parse([*from_yaml("iters: 9\nmask_prompt: true"), "--epochs=2", "--train-on=all"])
    assert (options.epochs, options.train_on, options.mask_prompt) == (2, "all", False)


@pytest.mark.parametrize(
    ("text", "name", "value"),
    [
        ("iters: 1e3", "iters", 1000),
        ("iters: '20'", "iters", 20),
        ("batch-size: 2.0", "batch_size", 2),
        ("clear_cache_threshold: 1GiB", "clear_cache_threshold", 2**30),
        ("memory_budget: 2e9", "memory_budget", 2 * 10**9),
        ("text_feature: [a]", "text_feature", "a"),
        ("mask_prompt: 'no'", "mask_prompt", False),
        ("optimizer: AdamW", "optimizer", "adamw"),
        ("report_to: [wandb, swanlab]", "report_to", ["wandb", "swanlab"]),
        ("seed:", "seed", 0),
        (lora_with(dropout="'0.1'"), "lora_parameters", {"rank": 2, "scale": 4, "dropout": 0.1}),
        (
            lora_with(keys="mlp.up_proj"),
            "lora_parameters",
            {"rank": 2, "scale": 4, "dropout": 0, "keys": ["mlp.up_proj"]},
        ),
        (
            "lr_schedule: {name: cosine_decay, arguments: ['1e-4', '9']}",
            "lr_schedule",
            {"name": "cosine_decay", "arguments": [1e-4, 9], "warmup": 0, "warmup_init": 0},
        ),
        (
            "optimizer_config: {adam: {eps: '1e-6', bias_correction: true}}",
            "optimizer_config",
            {"adam": {"eps": 1e-6, "bias_correction": True}},
        ),
    ],
)
def test_what_has_one_meaning_is_taken(text, name, value):
    found = parse(from_yaml(text)).as_json()[name]
    assert (found, type(found)) == (value, type(value))


def test_flags_are_read_as_yaml_is():
    options = parse(["--train", "--iters", "1e3", "--clear-cache-threshold", "1GiB"])
    assert (options.iters, options.clear_cache_threshold) == (1000, 2**30)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("learning_rate: .nan", "learning_rate cannot be nan"),
        ("learning_rate: .inf", "learning_rate cannot be inf"),
        (lora_with(rank=0), "lora_parameters.rank cannot be 0"),
        (lora_with(scale=0), "lora_parameters.scale cannot be 0"),
        (lora_with(dropout=1), "below 1"),
        ("lora_parameters: 8", "must be a mapping"),
        ("lora_parameters: {scale: 2, alpha: 8}", "disagree"),
        ("lerning_rate: 1e-4", "Did you mean learning_rate?"),
        ("train: true\ntest: perhaps", "test cannot be 'perhaps'"),
        (f"seed: {10**30}", "from 0 to 4294967295"),
        ("iters: 1.5", "a whole number"),
        ("iters: true", "a whole number"),
        ("text_feature: [a, b]", "one name"),
        ("lr_schedule: {name: cosine_decay, arguments: [.nan, 9]}", "lr_schedule.arguments"),
        ("lr_schedule: {name: cosine, arguments: [1, 9]}", "lr_schedule needs a name"),
        ("optimizer_config: {adam: {eps: small}}", "optimizer_config.adam.eps"),
        ("iters: [", "Cannot read --config"),
    ],
)
def test_the_rest_is_named(text, message, capsys):
    assert message in refusal(capsys, *from_yaml(text))


def test_a_key_of_another_tool_is_named_and_ignored(capsys):
    assert parse(from_yaml("wandb_entity: us\niters: 3")).iters == 3
    assert "wandb_entity is no option" in capsys.readouterr().out


def test_a_file_that_trusts_remote_code_is_named(capsys):
    parse([*from_yaml("trust_remote_code: true"), "--trust-remote-code"])
    assert not capsys.readouterr().out
    assert parse(from_yaml("trust_remote_code: true")).trust_remote_code
    assert "Warning: options.yaml sets trust_remote_code" in capsys.readouterr().out


def test_missing_data_is_named_before_the_model_is_downloaded(flags, capsys, monkeypatch):
    monkeypatch.setattr(pretrained, "folder_of", None)
    monkeypatch.setitem(sys.modules, "datasets", None)
    for name in ("nowhere", "./nowhere"):
        assert f"--data {name}" in refusal(capsys, *flags, "--data", name)


@pytest.mark.parametrize("kept", [0, 100, -100])
def test_a_truncated_model_is_named(kept, flags, capsys):
    file = Path(shutil.copytree(flags[1], "cut"), "model.safetensors")
    file.write_bytes(file.read_bytes()[:kept])
    assert "cut short" in refusal(capsys, *flags, "--model", "cut")


def test_full_on_a_quantized_model_is_refused(flags, capsys):
    convert(flags[1], "quantized", quantize=True, q_group_size=32)
    line = refusal(capsys, *flags, "--model", "quantized", "--fine-tune-type", "full")
    assert "is quantized" in line
