"""What a run trains for. Each objective has its rows, its batches and its loss.

The loop knows only :class:`Objective`, and the budget also :class:`Rollouts`, which samples.
"""

import datetime

from ..config import Config
from ..data import Sources
from ..events import Working, emit
from ..model import pretrained
from .base import Key, Objective
from .grpo import Grpo
from .kto import Labels
from .mlx_lm_batches import MlxLmBatches
from .preferences import Preferences
from .rollouts import Rollouts
from .sft import Supervised

__all__ = ["Key", "Objective", "Rollouts", "make_objective"]

_BY_MODE: dict[str, type[Objective]] = {
    "sft": Supervised,
    "dpo": Preferences,
    "orpo": Preferences,
    "simpo": Preferences,
    "kto": Labels,
    "grpo": Grpo,
}


def make_objective(config: Config, sources: Sources, date: datetime.date) -> Objective:
    """Load the tokenizer and tokenize the rows. ``date`` is what chat templates take for today."""
    emit(Working(f"Loading the tokenizer of {config.model}"))
    tokenizer = pretrained.load_tokenizer(config.model, config.trust_remote_code)
    kind = MlxLmBatches if config.mlx_lm_batches else _BY_MODE[config.train_mode]
    return kind(config, sources, tokenizer, date)
