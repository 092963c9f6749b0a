"""Fine-tuning a language model, from a file of rows to the model that is shipped.

It is the only part of the library that imports mlx-lm. It never prints, but emits events.
"""

import mlx_lm

from . import events
from .config import Config
from .errors import Error
from .run import Run
from .trainer import train

__all__ = ["Config", "Error", "Run", "events", "train"]

if tuple(map(int, mlx_lm.__version__.split(".")[:2])) < (0, 32):
    raise ModuleNotFoundError(f"Fine-tuning needs mlx-lm 0.32, but found {mlx_lm.__version__}.")
