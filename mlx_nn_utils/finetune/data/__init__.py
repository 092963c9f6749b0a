"""From files to rows, from rows to tokens and a mask, and from those to batches.

It knows the tokenizer, and neither the model nor the loss.
"""

from .batching import Batcher, with_fewest_widths
from .dataset import Dataset, Indices
from .encoding import Encoded, Encoder
from .files import (
    SPLITS,
    Source,
    Sources,
    each_row,
    find_sources,
    is_local,
    require,
    source_of_rows,
)
from .formats import BadRow, NoReplies, Row

__all__ = [
    "SPLITS",
    "BadRow",
    "Batcher",
    "Dataset",
    "Encoded",
    "Encoder",
    "Indices",
    "NoReplies",
    "Row",
    "Source",
    "Sources",
    "each_row",
    "find_sources",
    "is_local",
    "require",
    "source_of_rows",
    "with_fewest_widths",
]
