"""What a step knows of its loss so far, and whether it may try the loss out."""

from collections.abc import Iterator
from typing import Literal, get_args

import mlx.nn as nn

from ...state.boundary import Opaque, marked_ids
from ...state.snapshot import Snapshot

Check = Literal["rows", "split", "weight", "weight in eval mode", "number as weight"]


class LossChecks(Opaque):
    """The state of the checks of one loss. It chooses no compiled graph.

    Attributes:
        due: The checks that it has yet to pass. That of the rows is due for each batch.
        modules: Those that the loss reaches, inside its model or not.
    """

    def __init__(self) -> None:
        self.due: set[Check] = set(get_args(Check))
        self.modules: list[nn.Module] = []


def can_be_undone(state: Snapshot) -> bool:
    """Tell whether restoring ``state`` takes back all that a call does to it."""
    held = [x for entry in state.entries for x in (*entry.parts, *entry.contents)]
    is_marked = not marked_ids().isdisjoint(map(id, held))
    return not (is_marked or any(isinstance(x, Iterator) for x in held))
