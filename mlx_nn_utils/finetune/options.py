"""The one schema of the options, for flags and YAML alike: mlx-lm's, and this command's own."""

import argparse
import difflib
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import yaml
from mlx_lm.cli_ui import rprint

from .errors import Error, refusing
from .values import arguments, choice, names, number, size, switch, text, whole

Options = SimpleNamespace

_MLX_LM_OPTIMIZERS = ("adam", "adamw", "muon", "sgd", "adafactor")
OPTIMIZERS = (*_MLX_LM_OPTIMIZERS, "adam8bit", "adamw8bit")


class Option(NamedTuple):
    """One option. Its type may be a dict of types, where the key ``...`` stands for any other."""

    type: Any
    default: Any = None
    help: str = ""
    """Without it, the option has no flag."""


_RATE = number("a number of at least 0", lambda x: x >= 0)
_POSITIVE = number("a number above 0", lambda x: x > 0)
_LORA = {
    "rank": whole(1),
    "scale": number("a number other than 0", bool),
    "dropout": number("a number of at least 0 and below 1", lambda x: 0 <= x < 1),
    "keys": names,
}
_SCHEDULE = {"name": text, "arguments": arguments, "warmup": whole(0), "warmup_init": _RATE}
SCHEMA = {
    "config": Option(text, None, "A YAML file of options. Flags override it."),
    "model": Option(text, "Qwen/Qwen3-0.6b", "A model's folder, or its name on the hub"),
    "trust_remote_code": Option(switch, False, "Run the model's and the tokenizer's own code"),
    "dtype": Option(
        choice("auto", "stored", "float32"),
        "auto",
        "What to compute in: stored or float32. auto is float32 on a CPU if the budget has room.",
    ),
    "data": Option(
        text, "mlx-community/WikiSQL", "A file, a folder with train.jsonl, or a hub set"
    ),
    "train_on": Option(
        choice("all", "replies", "last"), "all", "The targets: all, replies or last"
    ),
    "mask_prompt": Option(switch, False, "The same as --train-on last"),
    "train_mode": Option(choice("sft", "dpo"), "sft", "sft, or dpo on chosen and rejected replies"),
    "beta": Option(_POSITIVE, 0.1, "How closely dpo holds to the starting model"),
    "mlx_lm_batches": Option(switch, False, "Use mlx-lm's batches and masks, faults included"),
    "max_seq_length": Option(whole(2), 2048, "The tokens after which a row is truncated"),
    "train": Option(switch, False, "Train"),
    "dry_run": Option(switch, False, "Show the data, the plan and the peak. It needs no weights."),
    "fine_tune_type": Option(choice("lora", "dora", "full"), "lora", "lora, dora or full"),
    "num_layers": Option(whole(), 16, "The last blocks to train; -1 for all"),
    "train_embeddings": Option(switch, False, "Have full train the embedding, norm and head too"),
    "optimizer": Option(choice(*OPTIMIZERS), "adam", f"One of {', '.join(OPTIMIZERS)}"),
    "learning_rate": Option(_RATE, 1e-5, "The rate, unless lr_schedule is given"),
    "iters": Option(whole(1), 1000, "The batches to train on"),
    "epochs": Option(_POSITIVE, None, "The passes over the data, in place of --iters"),
    "max_grad_norm": Option(_POSITIVE, None, "Scale larger gradients down to this norm"),
    "batch_size": Option(whole(1), 4, "The rows of a batch, over all ranks"),
    "grad_accumulation_steps": Option(whole(1), 1, "The batches of one update"),
    "seed": Option(whole(0, 2**32 - 1), 0, "For the adapters, dropout and the order of the data"),
    "steps_per_report": Option(whole(1), 10, "The batches between two reports"),
    "steps_per_eval": Option(whole(1), 200, "The batches between two validations"),
    "val_batches": Option(whole(-1), None, "The batches of a validation (default: all)"),
    "keep_best": Option(switch, False, "Keep the adapters of the lowest validation loss in best/"),
    "patience": Option(whole(1), None, "Stop after so many validations without a lower loss"),
    "test": Option(switch, False, "Give the loss on the test set"),
    "test_batches": Option(whole(-1), None, "The batches of the test (default: all)"),
    "adapter_path": Option(text, "adapters", "The folder to save to, or to test from"),
    "save_every": Option(whole(1), 100, "The batches between two saves"),
    "resume": Option(switch, False, "Go on from the last save in --adapter-path, to the same bits"),
    "resume_adapter_file": Option(text, None, "Start a new run from these trained weights"),
    "memory_budget": Option(size(1e6), None, "All the memory that MLX may take, such as 6GB"),
    "master_weights": Option(switch, False, "Keep float32 copies and state for 16-bit weights"),
    "update_in_backward": Option(switch, False, "Free each gradient early, even if all would fit"),
    "shard_state": Option(switch, False, "Give each rank a shard of the optimizer's state"),
    "grad_checkpoint": Option(switch, False, "Has no effect: the budget decides"),
    "clear_cache_threshold": Option(size(0), 0, "The size above which MLX's cache is cleared"),
    "report_to": Option(lambda value: ",".join(names(value)), None, "wandb, swanlab or both"),
    "project_name": Option(text, None, "The project to report to"),
    "lora_parameters": Option(_LORA, {"rank": 8, "dropout": 0.0, "scale": 20.0}),
    "lr_schedule": Option(_SCHEDULE),
    "optimizer_config": Option(
        {name: {...: arguments} for name in OPTIMIZERS}, {name: {} for name in _MLX_LM_OPTIMIZERS}
    ),
    "hf_dataset": Option(lambda value: value),
    **{f"{kind}_feature": Option(text) for kind in ("prompt", "completion", "text", "chat")},
}
_UNSET = ("hf_dataset", "_feature")
"""mlx-lm takes these options to be missing unless they are given."""

_RIVALS = (("iters", "epochs"), ("mask_prompt", "train_on"))
"""Two ways to say one thing. A flag for either overrides both in the YAML file."""


def flag(name: str) -> str:
    """Spell an option as on the command line."""
    return f"--{name.replace('_', '-')}" if name in SCHEMA and SCHEMA[name].help else name


def parse(argv: Sequence[str]) -> Options:
    """Take each option from the command line, or else from the YAML file, or else its default."""
    given = {k: v for k, v in vars(_parser().parse_args(argv)).items() if v is not None}
    path = given.get("config")
    written = _read_config(path) if path else {}
    merged = {name: option.default for name, option in SCHEMA.items() if not name.endswith(_UNSET)}
    if str((written | given).get("fine_tune_type")).lower() == "full":
        merged["lora_parameters"] = written["lora_parameters"] = None
    chosen = _typed({name: option.type for name, option in SCHEMA.items()}, written, f"{path}: ")
    for pair in (pair for pair in _RIVALS if given.keys() & pair):
        chosen = {name: value for name, value in chosen.items() if name not in pair}
    chosen |= {name: _typed(SCHEMA[name].type, value, flag(name)) for name, value in given.items()}
    options = Options(**merged | chosen)
    _reconcile(options, chosen)
    if options.trust_remote_code and "trust_remote_code" not in given:
        rprint(f"Warning: {path} sets trust_remote_code, so the model's own code is run.")
    _check(options)
    return options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="mlx-nn-utils lora")
    for name, option in SCHEMA.items():
        if option.help:
            spellings = ["-c"] * (name == "config") + [flag(name)]
            action = "store_true" if option.type is switch else "store"
            default = f" (default: {option.default})" if option.default else ""
            parser.add_argument(*spellings, action=action, default=None, help=option.help + default)
    return parser


def _read_config(path: str) -> dict[str, Any]:
    with refusing(f"Cannot read --config {path}", OSError, ValueError, yaml.YAMLError):
        config = yaml.safe_load(Path(path).read_bytes()) or {}
    if not isinstance(config, dict):
        raise Error(f"{path} must hold lines such as 'iters: 100', but holds no such mapping.")
    return {str(key).replace("-", "_"): value for key, value in config.items()}


def _typed(kind: Any, value: Any, place: str) -> Any:
    """Read a value by its type. In a mapping, an empty value stands for the default."""
    if not isinstance(kind, dict):
        try:
            return kind(value)
        except ValueError as wanted:
            raise Error(f"{place} cannot be {value!r}: it must be {wanted}.") from None
    if not isinstance(value, dict):
        raise Error(f"{place} cannot be {value!r}: it must be a mapping, such as {{key: value}}.")
    found, prefix = {}, place if place.endswith(" ") else f"{place}."
    for key, each in value.items():
        if key not in kind and ... not in kind:
            near = difflib.get_close_matches(str(key), kind, 1) or list(kind)[:5]
            rprint(f"Warning: {prefix}{key} means nothing here. Did you mean {' or '.join(near)}?")
        elif each is not None or ... in kind:
            found[key] = _typed(kind.get(key) or kind[...], each, f"{prefix}{key}")
    return found


def _reconcile(options: Options, chosen: dict[str, Any]) -> None:
    if chosen.keys() >= {"iters", "epochs"}:
        raise Error("--iters and --epochs both say how long to train. Leave one out.")
    if options.train_mode == "dpo" and options.mlx_lm_batches:
        raise Error("mlx-lm has no batches for --train-mode dpo. Leave --mlx-lm-batches out.")
    if options.train_mode != "dpo" and options.beta != SCHEMA["beta"].default:
        raise Error("--beta has no effect without --train-mode dpo. Add that, or leave it out.")
    if options.mask_prompt and chosen.get("train_on", "last") != "last":
        raise Error(f"--mask-prompt means --train-on last, not {options.train_on}. Leave it out.")
    options.train_on = "last" if options.mask_prompt else options.train_on
    options.mask_prompt = options.train_on == "last"
    if options.train_embeddings and options.fine_tune_type != "full":
        raise Error("--train-embeddings needs --fine-tune-type full. Pass that, or leave it out.")
    if options.train_embeddings and "num_layers" not in chosen:
        options.num_layers = -1
    options.train |= options.dry_run and not options.test


def complete(options: Options, saved: dict[str, Any] | None) -> None:
    """Choose the batches, and the defaults that depend on them. ``saved`` are a run's settings."""
    options.mlx_lm_batches |= bool(saved and saved["mlx_lm_batches"])
    for name, default in (("val_batches", 25), ("test_batches", 500)):
        if getattr(options, name) is None:
            setattr(options, name, default if options.mlx_lm_batches else -1)
    if options.mlx_lm_batches and options.train_on == "replies":
        raise Error("mlx-lm's batches have no --train-on replies. Start a run without them.")


def _check(options: Options) -> None:
    if not (options.train or options.test):
        raise Error("Pass --train, --test or both.")
    if options.train and not options.epochs and options.iters < options.grad_accumulation_steps:
        raise Error("--iters is below --grad-accumulation-steps, so nothing would be trained.")
    lora = options.lora_parameters
    if lora is not None and not lora.keys() >= {"rank", "scale", "dropout"}:
        raise Error(f"lora_parameters must have rank, scale and dropout, but is {lora!r}.")


def as_read_today(settings: dict[str, Any]) -> dict[str, Any]:
    """Give a saved run's options in the form that they would have now."""
    known = {name: value for name, value in settings.items() if name != "data" and name in SCHEMA}
    types = {name: SCHEMA[name].type for name in known}
    # What a run did before there was an option for it.
    implied = {"mlx_lm_batches": True, "train_on": "last" if settings["mask_prompt"] else "all"}
    return {**implied, **settings, **_typed(types, known, "The saved run: ")}
