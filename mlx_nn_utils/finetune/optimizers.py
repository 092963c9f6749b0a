"""The optimizer and its schedule, as mlx-lm makes them."""

import mlx.optimizers as optim
from mlx_lm.tuner.utils import build_schedule

from ..optimizers import Adam8bit, AdamW8bit
from .config import Config
from .errors import refusing
from .events import warn

_CLASSES = optim.Adam, optim.AdamW, optim.Muon, optim.SGD, optim.Adafactor, Adam8bit, AdamW8bit
_BY_NAME = {each.__name__.lower(): each for each in _CLASSES}
_STEPS_ARGUMENT = {"cosine_decay": 1, "linear_schedule": 2}
_ERRORS = ArithmeticError, AttributeError, LookupError, TypeError, ValueError


def make_optimizer(config: Config) -> optim.Optimizer:
    """Make the optimizer with its schedule."""
    schedule, settings = config.lr_schedule, config.optimizer_config.get(config.optimizer) or {}
    problem = "lr_schedule needs a name of MLX's, such as cosine_decay, and its arguments"
    with refusing(problem, *_ERRORS):
        rate = build_schedule(schedule.model_dump()) if schedule else config.learning_rate
    with refusing(f"optimizer_config does not suit {config.optimizer}", *_ERRORS):
        optimizer: optim.Optimizer = _BY_NAME[config.optimizer](learning_rate=rate, **settings)
    return optimizer


def check_schedule(config: Config, iterations: int) -> None:
    """Warn if the schedule, which advances once for each update, does not span the run."""
    if not (schedule := config.lr_schedule):
        return
    updates, warmup = -(-iterations // config.grad_accumulation_steps), schedule.warmup
    place = _STEPS_ARGUMENT.get(schedule.name)
    decay = schedule.arguments[place] if place else None
    is_off = decay is not None and not 0.85 * updates - warmup <= decay <= 1.1 * updates
    if is_off or warmup >= updates:
        warn(
            f"lr_schedule spans {warmup + (decay or 0):g} updates, but the run has {updates}: "
            f"{iterations} batches, {config.grad_accumulation_steps} for each. Let its warmup and "
            "its steps add up to the updates."
        )
