"""What a pass over one batch takes, in bytes and microseconds."""

from typing import NamedTuple


class Option(NamedTuple):
    """What one way to run a block keeps until its backward pass, and the time that it adds."""

    kept: int
    time: int


class BlockCost(NamedTuple):
    """One call of a block."""

    name: str
    options: dict[str, Option]
    work: int
    """The peak of its own forward and backward pass, with its input and its gradients.

    Calls that do not depend on each other may run side by side, and have their sum here.
    """
    gradients: int
    follows: bool
    """Whether its input is the result of the call before, which nothing else uses."""


class Costs(NamedTuple):
    """The blocks in the order of their calls, and all the rest of the loss."""

    blocks: list[BlockCost]
    head: int
    """The peak of the rest."""
    beside: int
    """What the rest holds during the blocks' backward pass."""

    def times(self, factor: float) -> "Costs":
        """Give the costs with all activations so much larger."""
        blocks = [
            block._replace(
                options={w: Option(int(o.kept * factor), o.time) for w, o in block.options.items()},
                work=int(block.work * factor),
            )
            for block in self.blocks
        ]
        return Costs(blocks, int(self.head * factor), int(self.beside * factor))

    def with_slack(self, slack: float) -> "Costs":
        """Give the costs with higher peaks. The head runs once, and so strays less."""
        blocks = [block._replace(work=int(block.work * (1 + slack))) for block in self.blocks]
        return Costs(blocks, int(self.head * (1 + slack / 2)), self.beside)


class Overhead(NamedTuple):
    """What the step needs beside the pass."""

    throughout: int
    at_the_end: int
    holds_gradients: bool
    """False if each block's gradients are freed before the next block's are made."""
