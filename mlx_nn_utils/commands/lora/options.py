"""mlx-lm's flags and YAML, with those of this command beside them."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import yaml
from mlx_lm.cli_ui import rprint
from mlx_lm.lora import CONFIG_DEFAULTS, build_parser, yaml_loader

Options = SimpleNamespace

_SWITCHES = {
    "master_weights": "Keep float32 copies and optimizer state for 16-bit weights.",
    "update_in_backward": "Update each block as soon as its gradient exists.",
    "shard_state": "Give each rank a share of the optimizer's state.",
    "resume": "Go on from the last save in --adapter-path, to the same bits.",
}
_DEFAULTS = {**CONFIG_DEFAULTS, **dict.fromkeys(_SWITCHES, False), "memory_budget": None}
_DATA_KEYS = ("hf_dataset", "prompt_feature", "completion_feature", "text_feature", "chat_feature")
_NESTED_KEYS = {
    "lora_parameters": ("rank", "scale", "dropout", "keys"),
    "lr_schedule": ("name", "arguments", "warmup", "warmup_init"),
    "optimizer_config": ("adam", "adamw", "muon", "sgd", "adafactor"),
}
_LEAST = dict.fromkeys(("batch_size", "iters", "grad_accumulation_steps", "save_every"), 1)
_LEAST |= {"steps_per_report": 1, "steps_per_eval": 1, "max_seq_length": 2}
_LEAST |= {"val_batches": -1, "test_batches": -1, "seed": 0, "learning_rate": 0}


class Refusal(Exception):
    """Something that the user can mend. It is printed without a traceback."""


def flag(name: str) -> str:
    """Spell an option as on the command line."""
    return f"--{name.replace('_', '-')}"


def parse_size(text: Any) -> int:
    """Read a number of bytes, such as 6GB or 512MiB."""
    match = re.fullmatch(r"(\d+\.?\d*)\s*(?:([KMGT])(I)?)?B?", str(text).strip().upper())
    if not match or (not match[2] and float(match[1]) < 1e6):
        raise Refusal(f"--memory-budget must be a size such as 6GB or 512MiB, but is {text!r}.")
    power = " KMGT".index(match[2] or " ")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def parse(argv: Sequence[str]) -> Options:
    """Take each option from the command line, or else from the YAML file, or else its default."""
    parser: argparse.ArgumentParser = build_parser()
    parser.prog = "mlx-nn-utils lora"
    parser.set_defaults(trust_remote_code=None, clear_cache_threshold=None)
    parser.add_argument(
        "--memory-budget",
        help="All the memory that MLX may take, such as 6GB. By default, what suits the device.",
    )
    for name, text in _SWITCHES.items():
        parser.add_argument(flag(name), action="store_true", default=None, help=text)
    given = vars(parser.parse_args(argv))
    merged = dict(_DEFAULTS)
    for source in (_read_config(given["config"], parser) if given["config"] else {}, given):
        merged |= {name: value for name, value in source.items() if value is not None}
    if merged["memory_budget"] is not None:
        merged["memory_budget"] = parse_size(merged["memory_budget"])
    if merged["fine_tune_type"] == "full":
        merged["lora_parameters"] = None
    options = Options(**merged)
    _check(options)
    return options


def _read_config(path: str, parser: argparse.ArgumentParser) -> dict[str, Any]:
    try:
        with Path(path).open("rb") as file:
            config = yaml.load(file, yaml_loader) or {}
    except (OSError, yaml.YAMLError) as error:
        raise Refusal(f"Cannot read --config {path}: {error}") from None
    if not isinstance(config, dict):
        raise Refusal(f"{path} must hold lines such as 'iters: 100', but holds no such mapping.")
    unknown = [str(key) for key in config if key not in (*_DEFAULTS, *_DATA_KEYS)]
    for name, known in _NESTED_KEYS.items():
        nested = config[name] if isinstance(config.get(name), dict) else {}
        unknown += [f"{name}.{key}" for key in nested if key not in known]
    if unknown:
        rprint(f"Warning: {path} has keys that mean nothing here: {', '.join(unknown)}.")
    for action in parser._actions:
        if config.get(action.dest) is not None:
            config[action.dest] = _as_flag_would(action, config[action.dest], path)
    return config


def _as_flag_would(action: Any, value: Any, path: str) -> Any:
    """Hold a value from the file to the type and the choices of its flag."""
    try:
        if action.nargs == 0 and not isinstance(value, int):
            raise ValueError("write true or false")
        value = action.type(str(value)) if action.type else value
        if action.choices and (value := value.lower()) not in action.choices:
            raise ValueError(f"choose from {', '.join(action.choices)}")
    except ValueError as error:
        raise Refusal(f"{path}: {action.dest} cannot be {value!r}: {error}.") from None
    return value


def _check(options: Options) -> None:
    if not (options.train or options.test):
        raise Refusal("Pass --train, --test or both.")
    for name, least in _LEAST.items():
        if (value := getattr(options, name)) < least:
            raise Refusal(f"{flag(name)} must be at least {least}, but is {value}.")
    if options.update_in_backward and options.grad_accumulation_steps > 1:
        raise Refusal(
            "--update-in-backward frees each gradient at once, so --grad-accumulation-steps has "
            "nothing to add up. Leave one out."
        )
    if options.update_in_backward and options.shard_state:
        raise Refusal("--update-in-backward cannot go with --shard-state. Leave one out.")
    if options.train and options.iters < options.grad_accumulation_steps:
        raise Refusal("--iters is below --grad-accumulation-steps, so nothing would be trained.")
    lora = options.lora_parameters if isinstance(options.lora_parameters, dict) else {}
    are_numbers = all(
        isinstance(lora.get(key), (int, float)) for key in ("rank", "scale", "dropout")
    )
    if options.fine_tune_type != "full" and not are_numbers:
        raise Refusal(
            "lora_parameters must have numbers for rank, scale and dropout, but is "
            f"{options.lora_parameters!r}."
        )
