"""From files to rows, from rows to tokens and a mask, and from those to batches.

It knows the tokenizer, and neither the model nor the loss.
"""

from .batching import Batcher, PrefixBatcher, prefixes_worth_sharing, with_fewest_widths
from .dataset import Dataset, Indices
from .encoding import Encoder
from .labelled import LabelledDataset
from .prefixes import Prefixes
from .rows import BadRow, NoReplies, Row, WouldDrop
from .sources import (
    SPLITS,
    Source,
    Sources,
    each_row,
    find_sources,
    is_local,
    require,
    source_of_rows,
)
from .tokenizing import Encoded, Rendered

__all__ = [
    "SPLITS",
    "BadRow",
    "Batcher",
    "Dataset",
    "Encoded",
    "Encoder",
    "Indices",
    "LabelledDataset",
    "NoReplies",
    "PrefixBatcher",
    "Prefixes",
    "Rendered",
    "Row",
    "Source",
    "Sources",
    "WouldDrop",
    "each_row",
    "find_sources",
    "is_local",
    "prefixes_worth_sharing",
    "require",
    "source_of_rows",
    "with_fewest_widths",
]
