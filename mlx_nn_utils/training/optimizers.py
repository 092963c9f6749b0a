"""Looking into an optimizer."""

from mlx.optimizers import Optimizer

from .. import trees


def optimizer_settings(optimizer: Optimizer) -> list[tuple[str, str]]:
    """Name the numbers that an optimizer works with beside its state for each weight."""
    facts = []
    for each in optimizers_in(optimizer):
        settings = {name: value for name, value in vars(each).items() if not name.startswith("_")}
        settings |= {name: x for name, x in each.state.items() if not trees.is_branch(x)}
        for name, value in settings.items():
            numbers = [x.item() if getattr(x, "size", 0) == 1 else x for x in trees.leaves(value)]
            if all(isinstance(number, (int, float)) for number in numbers):
                facts.append(
                    (f"{type(each).__name__}'s {name}", ", ".join(f"{n:.9g}" for n in numbers))
                )
    return facts


def optimizers_in(optimizer: Optimizer) -> list[Optimizer]:
    """List an optimizer and those that it is made of."""
    parts = [
        x for x in trees.leaves(getattr(optimizer, "optimizers", [])) if isinstance(x, Optimizer)
    ]
    return [optimizer, *(inner for part in parts for inner in optimizers_in(part))]
