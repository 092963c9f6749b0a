"""What a pass over one batch takes, in bytes and microseconds."""

from typing import NamedTuple


class Option(NamedTuple):
    """What one strategy for a block keeps until its backward pass, and the time that it adds."""

    kept: int
    time: int


class BlockCost(NamedTuple):
    """One call of a block."""

    name: str
    options: dict[str, Option]
    work: int
    """The peak of its own forward and backward pass, with its input and its gradients."""
    gradients: int
    follows: bool
    """Whether its input is the result of the call before, which nothing else uses."""


class Costs(NamedTuple):
    """The blocks in the order of their calls, and all the rest of the loss."""

    blocks: list[BlockCost]
    head: int
    """The peak of the rest."""
    outside_blocks: int
    """What the rest holds during the blocks' backward pass."""
    gradients: int = 0
    """How much of that is for the gradients of the weights outside the blocks."""

    def times(self, factor: float) -> "Costs":
        """Give the costs with all activations so much larger."""
        blocks = [
            block._replace(
                options={w: Option(int(o.kept * factor), o.time) for w, o in block.options.items()},
                work=int(block.work * factor),
            )
            for block in self.blocks
        ]
        return Costs(
            blocks, int(self.head * factor), int(self.outside_blocks * factor), self.gradients
        )

    def with_slack(self, slack: float) -> "Costs":
        """Give the costs with higher peaks. The head runs once, and so strays less."""
        blocks = [block._replace(work=int(block.work * (1 + slack))) for block in self.blocks]
        return self._replace(blocks=blocks, head=int(self.head * (1 + slack / 2)))


class Overhead(NamedTuple):
    """What the step needs beside the pass, and how it runs its backward passes."""

    throughout: int
    at_the_end: int
    holds_gradients: bool
    """False if each block's gradients are freed before the next block's are made."""
    micro_batches: int = 1
    """How many go backward side by side, a block at a time."""
    passes: int = 1
    """How many backward passes each has."""
    update: int = 0
    """What a group's update needs beside its gradients, between two steps of the backward pass."""

    def applied(self, costs: Costs) -> Costs:
        """Give the costs of all those backward passes and updates, from the costs of one pass."""
        if self.holds_gradients and self.micro_batches == 1:
            return costs
        count, held = self.micro_batches, costs.outside_blocks - costs.gradients
        outside, sums = count * held, self._sums(costs.gradients)
        if self.passes > 1:  # The second one's first gradients wait for the norm.
            outside += max([sums, *(self._sums(block.gradients) for block in costs.blocks[-1:])])
        blocks = list(map(self._side_by_side, costs.blocks))
        head = max(costs.head - held + sums * (count > 1), sums + self.update)
        # While another pass is to come, every block holds what it keeps, as at the head.
        works = [block.work for block in blocks if count * self.passes > 1]
        return Costs(blocks, outside + max([head, *works]), outside)

    def _side_by_side(self, block: BlockCost) -> BlockCost:
        count, sums = self.micro_batches, self._sums(block.gradients)
        inputs = 2 * min(option.kept for option in block.options.values())  # And their gradient.
        work = max(block.work + sums * (count > 1), inputs + sums + self.update)
        options = {s: o._replace(kept=count * o.kept) for s, o in block.options.items()}
        return block._replace(options=options, work=work + (count - 1) * inputs)

    def _sums(self, gradients: int) -> int:
        """Those of micro-batches are float32, and so up to twice as large as the gradients."""
        return gradients * min(self.micro_batches, 2)
