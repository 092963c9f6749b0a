"""Time against memory under ``memory_budget``, beside a plain step and stock checkpointing."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from matplotlib.figure import Figure as Canvas
from mlx.nn.utils import checkpoint as stock_checkpoint
from mlx.optimizers import Adam

from mlx_nn_utils import make_train_step
from mlx_nn_utils.trees import leaves

from .measure import Figure, Race, race
from .models import layers_loss, normal, transformer
from .report import save_drawing

FRACTIONS = (0.25, 0.35, 0.5, 0.65, 0.8, 1.0, 2.0)


def run(rounds: int, folder: Path) -> Iterator[Figure]:
    races = {}
    for title, build in (("16 layers", partial(transformer, 16, 128)), ("Unequal blocks", tower)):
        x = normal(4, 256, 128)
        plain = race(title, {"plain": _step(build, x)[0]}, 1).samples["plain"]["memory"][0]
        steps = {"plain": _step(build, x)[0], "stock": _step(build, x, stock_checkpoint)[0]}
        first = {}
        for fraction in FRACTIONS:
            name = f"a budget of {fraction:g}"
            steps[name], first[name] = _step(build, x, budget=int(fraction * plain * 2**20))
        races[title] = result = race(title, steps, 2 * rounds, 1e-3)
        for fraction, (name, peak) in zip(FRACTIONS, first.items(), strict=True):
            worst = max(peak, *result.samples[name]["memory"])
            what = f"{title}: the highest peak under {name}"
            yield Figure(what, "MiB", [worst], "the budget", [fraction * plain], 1)
            yield result.figure("time", name, "plain", 1.03 if fraction > 1 else None)
    draw(races, folder / "budget.svg")


def tower() -> nn.Module:
    """Make transformer layers of one width, with other heads and hidden sizes."""
    mx.random.seed(0)
    model = nn.Module()
    sizes = [(1, 128), (4, 1024), (2, 256), (1, 2048), (8, 128), (2, 512), (4, 64)] * 2
    model.layers = [nn.TransformerEncoderLayer(128, heads, hidden) for heads, hidden in sizes]
    mx.eval(model.parameters())
    return model


def _step(
    build: Callable[[], Any], x: mx.array, wrap: Any = None, budget: int | None = None
) -> tuple[Callable[[], mx.array], float]:
    """Give a step that has run once, and that first step's peak in MiB."""

    def loss(model: Any, x: mx.array) -> mx.array:
        return layers_loss([wrap(layer) if wrap else layer for layer in model.layers], x)

    model, optimizer = build(), Adam(1e-4)
    optimizer.init(model.trainable_parameters())
    mx.eval(leaves(optimizer.state))
    step = make_train_step(model, loss, optimizer, memory_budget=budget)
    step(x)
    first = (step.plan.measured or 0) if step.plan else 0
    return lambda: step(x).loss, first / 2**20


def draw(races: dict[str, Race], path: Path) -> None:
    """Draw the budgets as a line, and the peers as points."""
    canvas = Canvas((8, 3.4), layout="constrained")
    for axes, (title, result) in zip(canvas.subplots(1, len(races)), races.items(), strict=True):
        points = {
            name: (max(each["memory"]), statistics.median(each["time"]))
            for name, each in result.samples.items()
        }
        axes.plot(*points.pop("plain"), "s", color="grey", label="plain")
        axes.plot(*points.pop("stock"), "^", color="C1", label="stock checkpointing")
        axes.plot(*zip(*points.values(), strict=True), "o-", color="C0", label="memory_budget")
        axes.set(title=title, xlabel="Peak memory (MiB)", ylabel="Time of a step (ms)")
        axes.set_xlim(left=0)
        axes.set_ylim(0, 1.15 * axes.get_ylim()[1])
    axes.legend(frameon=False, loc="lower right")
    save_drawing(canvas, path)
