"""What the batches of a run share: which prefix each has, and what is known of it already."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import mlx.core as mx

from ..._mlx.limits import short_of_the_limit
from ...lm.prefixes.frozen import Prefix, remembered
from ...lm.prefixes.sharing import Sharing
from ...state.boundary import Opaque
from ..data import Indices, Prefixes
from ..data.prefixes import RARE
from ..events import Working, emit, warn

_MOST_REMEMBERED = 16


class SharedPrefixes(Opaque):
    """Until :meth:`verify`, the model runs on whole rows.

    Args:
        find: Gives the prefixes of a split, or None if its rows are not to share any.
    """

    def __init__(self, find: Callable[[str], Prefixes | None]) -> None:
        self.of, self.sharing, self._is_verified = cache(find), Sharing(), False
        self._remembered: dict[bytes, Prefix] = {}

    def verify(self, model: Any) -> None:
        """Find out once whether the model can share anything."""
        if not self._is_verified:
            emit(Working("Verifying that rows can share their start"))
            self.sharing, self._is_verified = Sharing.of(model, warn), True

    def frequent(self) -> list[Any]:
        """List the tokens of the training prefixes that are worth remembering."""
        if not (found := self.of("train")):
            return []
        least = len(found.groups) / RARE
        groups = [rows for rows in found.members()[:_MOST_REMEMBERED] if len(rows) >= least]
        return [found.tokens(rows, found.shared[rows[0]]) for rows in groups]

    @short_of_the_limit()
    def remember(self, model: Any, room: int) -> int:
        """Run the frequent prefixes through the frozen blocks. Give the bytes that this keeps."""
        self._remembered, used = {}, 0
        for tokens in self.frequent() if self.sharing.hooks else ():
            prefix = remembered(model, self.sharing.hooks, mx.array(tokens), room - used)
            if not prefix.known:
                break
            self._remembered[tokens.tobytes()], used = prefix, used + prefix.nbytes
        return used

    def of_batch(self, split: str, rows: Indices, width: int) -> Prefix | None:
        """Give the prefix of these rows, or None if no rows of the split share one."""
        if not (found := self.of(split)):
            return None
        if split == "train":
            lengths = [found.of_batch(rows)]
        else:  # Nothing is compiled here, so any length will do.
            most = found.common(rows) if len(rows) > 1 else int(found.shared[rows[0]])
            known = {prefix.length for prefix in self._remembered.values()}
            lengths = [*sorted(n for n in known if most / 2 < n <= most)[::-1], most]
        for length in lengths:
            if prefix := self._remembered.get(found.tokens(rows, length).tobytes()):
                return replace(prefix, width=width)
        return Prefix(lengths[-1], width)

    def describe(self) -> str:
        """Say what the training rows share."""
        if not (found := self.of("train")):
            return "No prefix is common to enough rows to be worth computing once."
        least, most = found.shared[found.shared > 0].min(), found.shared.max()
        lengths = f"{least:,} to {most:,}" if least < most else f"{most:,}"
        return (
            f"{(found.shared > 0).mean():.0%} of the rows start with {found.groups.max():,} shared "
            f"prefix(es) of {lengths} tokens."
        )
