"""Any of mlx-lm's models, unedited: its head in chunks, and its blocks in slices of the sequence.

It knows mlx-lm's conventions but no family of models, and does not import mlx-lm.
"""

from .adapters import without_adapters
from .head import split_head
from .losses import make_log_probs, make_loss
from .prefixes.groups import make_group_log_probs, make_group_loss
from .streaming import stream_inplace

__all__ = [
    "make_group_log_probs",
    "make_group_loss",
    "make_log_probs",
    "make_loss",
    "split_head",
    "stream_inplace",
    "without_adapters",
]
