"""The folder of adapters: the files that mlx-lm reads, and the run to resume."""

import json
import tempfile
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.cli_ui import rprint

from ...training import transfer
from ...training.replicas import Replicas
from .options import Options, Refusal, flag

_FREE = {
    *("train", "test", "test_batches", "config", "resume", "resume_adapter_file", "adapter_path"),
    *("iters", "save_every", "steps_per_report", "report_to", "project_name", "data", "model"),
    *("memory_budget", "clear_cache_threshold", "grad_checkpoint", "trust_remote_code"),
    *("update_in_backward", "shard_state"),
}
"""The options that a resumed run may change. The data and the model are compared by value."""


def run_folder(options: Options) -> Path:
    """Give the folder of the saved run."""
    return Path(options.adapter_path, "run")


def settings_of(options: Options, checksums: list[int]) -> dict[str, Any]:
    """Give what a resumed run must have in common with the saved one."""
    settings = {name: value for name, value in vars(options).items() if name not in _FREE}
    return dict(json.loads(json.dumps(settings | {"data": checksums}, default=str)))


def saved_progress(model: Any, options: Options, settings: dict[str, Any]) -> dict[str, Any]:
    """Give the saved run's ``extra``, if it is to be resumed and is this run."""
    if not options.resume:
        if run_folder(options).exists():
            rprint(
                f"Warning: the first save will replace the run in {options.adapter_path}. To go on "
                "with that one, stop now and add --resume."
            )
        return {}
    try:
        index = transfer.read(run_folder(options), Replicas(model, None, "[lora]"))[0]
    except (FileNotFoundError, ValueError) as error:
        raise Refusal(f"Cannot --resume: {error}") from None
    progress: dict[str, Any] = index["extra"]
    for name in settings.keys() | progress["settings"].keys():
        if (then := progress["settings"].get(name)) != settings.get(name):
            change = "has other tokens" if name == "data" else f"was {then!r}"
            raise Refusal(
                f"Cannot --resume: in the saved run, {flag(name)} {change}. Put it back, or start "
                "a new run from the weights with --resume-adapter-file."
            )
    return progress


def make_folder(options: Options) -> None:
    """See now that the adapters can be written later."""
    try:
        Path(options.adapter_path).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=options.adapter_path or ".").close()
    except OSError as error:
        raise Refusal(f"Cannot write to --adapter-path {options.adapter_path}: {error}") from None


def write_adapters(model: Any, options: Options, iteration: int | None) -> None:
    """Write the files that mlx-lm reads, and a numbered copy. Older ones stay whole until then."""
    folder = Path(options.adapter_path)
    weights: Any = tree_flatten(model.trainable_parameters())
    with tempfile.TemporaryDirectory(dir=folder) as staging:
        for prefix in ["", f"{iteration:07d}_"] if iteration else [""]:
            mx.save_safetensors(f"{staging}/{prefix}adapters.safetensors", dict(weights))
        config = json.dumps(vars(options), indent=4, sort_keys=True, default=str)
        Path(staging, "adapter_config.json").write_text(config)
        for file in sorted(Path(staging).iterdir()):
            file.replace(folder / file.name)
