"""A run's folder: opening it, writing it safely under a lock, and its older formats.

Nothing else in this package writes there.
"""

from .files import is_run_file
from .run import Run
from .state import TrainState
from .writer import RunWriter

__all__ = ["Run", "RunWriter", "TrainState", "is_run_file"]
