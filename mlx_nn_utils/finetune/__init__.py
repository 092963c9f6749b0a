"""Fine-tuning a language model, from a file of rows to the model that is shipped.

It is the only part of the library that imports mlx-lm. It never prints, but emits events.
"""

from . import events
from .config import Config
from .errors import Error
from .run import Run
from .trainer import train

__all__ = ["Config", "Error", "Run", "events", "train"]
