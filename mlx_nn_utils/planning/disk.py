"""What a plan does about weights on disk: reading ahead, and one read for all micro-batches."""

from collections.abc import Iterator
from typing import NamedTuple

import mlx.nn as nn

from ..modules.blocks import blocks_by_path
from ..offloading.weights import bytes_on_disk, on_disk
from ..recompute.scanned_module import ScannedModule
from .choosing import choose, least_budget
from .costs import Costs, Overhead
from .strategies import IN_SEGMENT, KEEP, Reading, Strategies


class OnDisk(NamedTuple):
    """The bytes of a model's weights that are on disk."""

    blocks: dict[str, int]
    """Those of each block that has any, as they are stored."""
    others: int
    largest: int
    """What the largest of those blocks takes in memory."""

    @classmethod
    def of(cls, model: nn.Module) -> "OnDisk":
        """Count them."""
        total = bytes_on_disk(model)
        blocks = blocks_by_path(model, ScannedModule) if total else {}
        sizes = {path: size for path, block in blocks.items() if (size := bytes_on_disk(block))}
        wide = [sum(slot.get().nbytes for slot, _ in on_disk(blocks[path])) for path in sizes]
        return cls(sizes, total - sum(sizes.values()), max(wide, default=0))

    def ways(self, overhead: Overhead, micro_batches: int) -> Iterator[tuple[Reading, Overhead]]:
        """Give each way to read, from the fastest on, with what the step then needs."""
        can_share = bool(self.blocks) and micro_batches > 1
        for is_shared in (True, False) if can_share else (False,):
            for is_ahead in (True, False) if self.blocks else (False,):
                count = micro_batches if is_shared else overhead.micro_batches
                throughout = overhead.throughout + self.largest * is_ahead
                needs = overhead._replace(micro_batches=count, throughout=throughout)
                yield Reading(is_shared, is_ahead), needs

    def choose(
        self, costs: Costs, overhead: Overhead, micro_batches: int, budget: int
    ) -> tuple[Strategies, int, Reading, int] | None:
        """Give the strategies, their peak, the way to read, and the bytes that a step reads."""
        for reading, needs in self.ways(overhead, micro_batches):
            found = choose(costs, needs, budget)
            # Reading ahead is not worth the third read that segments take.
            if found and not (reading.is_ahead and IN_SEGMENT in found[0].values()):
                blocks = self._read_by_blocks(costs, found[0], overhead.passes)
                blocks *= 1 if reading.is_shared else micro_batches
                return *found, reading, blocks + self.others * micro_batches
        return None

    def comfortable_budget(self, costs: Costs, overhead: Overhead, micro_batches: int) -> int:
        """Give the budget from which on memory is better spent on keeping weights."""
        return least_budget(costs, next(self.ways(overhead, micro_batches))[1], is_comfortable=True)

    def _read_by_blocks(self, costs: Costs, ways: Strategies, passes: int) -> int:
        total = 0
        for block in costs.blocks:
            way, has_gradient = ways[block.name], min(block.options.values()).kept > 0
            replays = passes * has_gradient * {KEEP: 0, IN_SEGMENT: 2}.get(way, 1)
            total += self.blocks.get(block.name.partition(" (call")[0], 0) * (1 + replays)
        return total
