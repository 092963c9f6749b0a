"""``--resume-adapter-file``: what the options beside trained weights say about them."""

from pathlib import Path

from ..config import Config
from ..errors import Error
from ..events import warn
from ..model.adapters import read_trained
from .files import OPTIONS
from .run import Run


def fitting_its_start(config: Config, saved_scale: float | None = None) -> Config:
    """Give adapters that are trained further their own scale, or that of a resumed run."""
    file, lora = config.resume_adapter_file, config.lora_parameters
    if file is None or config.fine_tune_type == "full":
        return config
    scale = saved_scale or _trained_scale(config, Path(file))
    if scale == lora.scale:
        return config
    warn(f"Using the scale {scale} that the adapters were trained with, not {lora.scale}.")
    return config.model_copy(update={"lora_parameters": lora.model_copy(update={"scale": scale})})


def _trained_scale(config: Config, file: Path) -> float:
    read_trained(file, "--resume-adapter-file ")
    lora = config.lora_parameters
    if not file.with_name(OPTIONS).exists():
        if lora.has_scale:
            return lora.scale
        raise Error(
            f"No {OPTIONS} beside {file} gives the scale that it was trained with. Put that file "
            "there, or set scale in lora_parameters (mlx-lm's default is 20)."
        )
    trained = Run.open(file, model=config.model).config
    if trained.fine_tune_type == "full":
        raise Error(
            f"{file} holds a model's own weights, which cannot be saved among adapters. Pass "
            "--fine-tune-type full, or export that run and train on it as --model."
        )
    if (rank := trained.lora_parameters.rank) != lora.rank:
        raise Error(f"{file} has the rank {rank}. Pass --rank {rank}, as the run that made it did.")
    return trained.lora_parameters.scale
