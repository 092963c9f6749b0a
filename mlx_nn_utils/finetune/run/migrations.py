"""Reading what other writers stored: earlier releases, mlx-lm, and strangers."""

import datetime
from pathlib import Path
from typing import Any

from ..config import GRPO_OPTIONS, Config, InvalidOption, LearningRateSchedule, LoraParameters
from ..errors import Error
from ..fit import Fit, Placement
from ..fit.choosing import rows_on_a_rank
from ..rewards.loading import trusted
from .files import BEST
from .state import TrainState, settings_of

_OF_ONE_CALL = {"trust_remote_code", "memory_budget", "resume", "overwrite", "rank"}
"""What a folder never passes on: the choices of whoever ran it, and of their machine."""

ARCHITECTURE = {"fine_tune_type", "num_layers", "lora_parameters", "train_embeddings", "rank"}
"""The options that say how trained weights fit into the model."""


def options_of(stored: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Give those of an ``adapter_config.json`` that are valid today, and can run no code."""
    options = _found_from_here(_valid(stored), folder)
    entries = options.get("hf_dataset") or []
    entries = [_hub_entry(each) for each in (entries if isinstance(entries, list) else [entries])]
    data = str(options.setdefault("data", ""))
    if data and "/" not in data and not Path(data).exists():  # It could name a loader of pickles.
        data = f"./{data}"
    if not all(entries):
        entries, data = [], ""
    if "reward_funcs" in options:  # See Note [Trusting a reward].
        run = folder.resolve().parent if folder.resolve().name == BEST else folder
        options["reward_funcs"] = [trusted(each, run) for each in Config(**options).reward_funcs]
    return options | {"hf_dataset": entries or None, "data": data}


def _found_from_here(options: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Relative paths start where the run was started, which its own path leads back to."""
    own = Path(str(options.get("adapter_path", ""))).parts
    parts = folder.resolve().parts
    parts = parts[:-1] if parts[-1:] == (BEST,) != own[-1:] else parts
    if not own or parts[-len(own) :] != own or (start := Path(*parts[: -len(own)])) == Path.cwd():
        return options
    names = options.keys() & {"model", "data", "resume_adapter_file"}
    paths = {name: start / str(options[name]) for name in names if options[name]}
    return options | {name: str(path) for name, path in paths.items() if path.exists()}


def _hub_entry(entry: Any) -> dict[str, Any] | None:
    """Keep a dataset on the hub. Other paths and arguments can make ``datasets`` load a pickle."""
    path = str(entry.get("path")) if isinstance(entry, dict) else ""
    if "/" not in path or Path(path).exists() or not isinstance(entry.get("config", {}), dict):
        return None
    return entry if entry.get("config", {}).keys() <= {"name", "revision"} else None


def _valid(stored: dict[str, Any]) -> dict[str, Any]:
    known = Config.model_fields.keys() - _OF_ONE_CALL
    options = {name: x for name, x in stored.items() if name in known and x is not None}
    for name, kind in (("lora_parameters", LoraParameters), ("lr_schedule", LearningRateSchedule)):
        if isinstance(options.get(name), dict):  # mlx-lm ignores an alpha, and any other key.
            own = kind.model_fields.keys() - {"alpha"}
            options[name] = {key: x for key, x in options[name].items() if key in own}
    if options.get("epochs"):
        options.pop("iters", None)
    if options.get("train_mode", "sft") == "sft":
        options.pop("beta", None)
    if options.get("train_mode") != "grpo":
        options = {name: x for name, x in options.items() if name not in GRPO_OPTIONS}
    while True:
        try:
            Config(**options)
            return options
        except InvalidOption as error:
            if error.name in ARCHITECTURE:
                raise
            del options[error.name]


def state_of(extra: dict[str, Any]) -> TrainState:
    """Give a checkpoint's state in today's format."""
    if (version := extra.get("format", 1)) > (newest := TrainState.model_fields["format"].default):
        raise Error(
            f"Cannot --resume: the run has format {version}, and this release reads up to "
            f"{newest}. Upgrade mlx_nn_utils."
        )
    return TrainState.model_validate(extra) if version == newest else _from_format_1(extra)


def _from_format_1(old: dict[str, Any]) -> TrainState:
    """Format 1 counted in batches, and its first runs had only mlx-lm's batches and dtype."""
    options = {"mlx_lm_batches": True, **old["settings"], "data": None}
    options["master_weights"] = options.get("master_weights") or old.get("needs_masters")
    config = Config(**_valid(options))
    size, (slices, chunks, *in_backward) = config.grad_accumulation_steps, old["savings"]
    return TrainState(
        date=datetime.date.today(),
        settings=settings_of(config),
        data=old["settings"]["data"],
        predates_adjustments=True,
        updates=old["iteration"] // size,
        iteration=min(old.get("saved_at", old["iteration"]), old["iteration"] + size - 1),
        tokens=old["tokens"],
        validated=old["validated"] // size if "validated" in old else None,
        best_loss=old.get("best_loss"),
        misses=old.get("misses", 0),
        base=old.get("base"),
        untrained=old.get("untrained"),
        placement=Placement(old.get("dtype", "stored"), old.get("is_on_disk", False)),
        fit=Fit((slices, chunks), rows_on_a_rank(config), any(in_backward)),
        budget=old["budget"],
        remembered=old.get("references", {}),
    )
