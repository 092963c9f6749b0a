"""A step with a budget stays within it, and gives the plain step's results."""

import itertools
import random
import re

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.optimizers import SGD, Adam
from ranks import on_ranks
from support import Block, assert_close, frozen_copy
from towers import MIB, Wide, first_steps, mean_square, rows, tower

from mlx_nn_utils import make_train_step, policies
from mlx_nn_utils.commands.measuring import measure
from mlx_nn_utils.planning import choosing, measuring, strategies
from mlx_nn_utils.planning.costs import BlockCost, Costs, Option, Overhead
from mlx_nn_utils.planning.strategies import (
    ENDS_SEGMENT,
    IN_SEGMENT,
    KEEP,
    MATMULS,
    RECOMPUTE,
    following,
)


@pytest.mark.parametrize(
    ("sizes", "compiled"),
    [
        ((64, 512, 128, 256) * 4, False),
        ((256,) * 16, True),
        pytest.param((256,) * 16, False, marks=pytest.mark.exhaustive),
        pytest.param((64, 512, 128, 256) * 4, True, marks=pytest.mark.exhaustive),
    ],
)
def test_the_peak_fills_the_budget_and_the_weights_are_the_plain_ones(sizes, compiled):
    plain = tower(sizes)
    _, whole = first_steps(plain, rows(512), compile=compiled)
    recomputed = []
    for fraction in (0.3, 0.6, 2):
        model, budget = tower(sizes), int(fraction * whole)
        step, peak = first_steps(model, rows(512), memory_budget=budget, compile=compiled)
        assert max(peak, step.plan.measured, step.plan.predicted) <= budget
        assert fraction > 1 or peak > 0.6 * budget
        assert_close(model.parameters(), plain.parameters())
        recomputed.append(sum(way != KEEP for way in step.plan.ways.values()))
    assert recomputed[0] > recomputed[1] > recomputed[2] == 0


def test_with_room_for_everything_a_step_has_no_barriers_and_keeps_to_its_budget(monkeypatch):
    _, whole = first_steps(tower(), rows(512))
    calls, order, has_barriers = [], strategies.in_order, []
    monkeypatch.setattr(strategies, "in_order", lambda *args: calls.append(1) or order(*args))
    for fraction in (1.1, 1.6, 2, 4):
        calls.clear()
        step, peak = first_steps(tower(), rows(512), memory_budget=int(fraction * whole))
        assert max(peak, step.plan.measured) <= fraction * whole
        has_barriers.append(bool(calls))
    assert has_barriers[0]
    assert not has_barriers[-1]


@pytest.mark.parametrize(
    "options", [{}, {"micro_batches": 2}, {"update_in_backward": True}], ids=str
)
def test_a_budget_that_is_too_small_names_one_that_does(options):
    model, optimizer = tower(), Adam(0.1)
    before = frozen_copy(model.parameters(), optimizer.state, mx.random.state[0])
    step = make_train_step(
        model, mean_square, optimizer, memory_budget=MIB, compile=False, **options
    )
    least = step.least_budget(rows())
    with pytest.raises(ValueError, match=r"at least memory_budget=\d+ .* micro_batches") as error:
        step(rows())
    assert error.value.least == pytest.approx(least, rel=0.5)
    assert_close((model.parameters(), optimizer.state, mx.random.state[0]), before, 0)
    budget = error.value.least
    assert first_steps(model, rows(), memory_budget=budget, **options)[1] <= budget


def test_segments_fit_where_single_blocks_do_not():
    plain = tower((8,) * 144)
    _, single = first_steps(plain, rows(4096), remat_policy=policies.nothing_saveable)
    model = tower((8,) * 144)
    step, peak = first_steps(model, rows(4096), memory_budget=int(0.5 * single))
    assert peak <= 0.5 * single
    assert "recompute in segment 2" in str(step.plan)
    assert_close(model.parameters(), plain.parameters())


class Stacking(nn.Sequential):
    def __call__(self, x):
        return mx.stack([x := layer(x) for layer in self.layers])


class SideBySide(nn.Sequential):
    def __call__(self, x):
        for layer in self.layers:
            x = layer(x) / 2 + layer(x[::-1]) / 2
        return x


@pytest.mark.parametrize(("shape", "sizes"), [(Stacking, [8] * 32), (SideBySide, [256] * 6)])
def test_blocks_that_are_no_plain_chain(shape, sizes):
    model = shape(*map(Wide, sizes))
    step = make_train_step(model, mean_square, SGD(0.1), memory_budget=1, compile=False)
    budget = step.least_budget(rows(2048))
    step, peak = first_steps(model, rows(2048), memory_budget=budget)
    assert peak <= budget
    assert ENDS_SEGMENT not in step.plan.ways.values()


class Tangled(nn.Module):
    """Has batch statistics, a skip connection, and a block that is called twice."""

    def __init__(self):
        super().__init__()
        self.blocks = [Block(batch_norm=True) for _ in range(4)]

    def __call__(self, x):
        first = self.blocks[0](x)
        x = self.blocks[2](2 * self.blocks[1](first), scale=0.5)
        return self.blocks[0](self.blocks[3](x)) + first


@pytest.mark.parametrize("seed", range(8))
def test_any_ways_give_the_plain_gradients_and_state(seed):
    names = [*(f"blocks.{i}" for i in range(4)), "blocks.0 (call 2)"]
    chosen = random.Random(seed).choices([KEEP, MATMULS, RECOMPUTE, IN_SEGMENT, ENDS_SEGMENT], k=5)
    ways = dict(zip(names, chosen if seed else [*[IN_SEGMENT] * 4, ENDS_SEGMENT], strict=True))

    def run(loss):
        mx.random.seed(0)
        model = Tangled()
        result = nn.value_and_grad(model, loss)(model, mx.random.normal((6, 8)))
        return result, model.parameters(), mx.random.uniform()

    def planned(model, x):
        with following(model, ways, seed % 2, [].append):
            return mean_square(model, x)

    assert_close(run(planned), run(mean_square))


def test_planning_changes_no_state_or_draw(make):
    def run(**options):
        mx.random.seed(0)
        model, generator, log = Tangled(), np.random.default_rng(0), []

        def loss(model, x):
            log.append(generator.random())
            return log[-1] * mean_square(model, x)

        make(model, loss, SGD(0.1), **options)(mx.random.normal((6, 8)))
        return model.parameters(), log, mx.random.uniform()

    assert_close(run(memory_budget=2**30), run())


def test_it_measures_each_kind_once_and_few_of_many_lengths(monkeypatch):
    measured, original = [], measuring.Profiler._block
    monkeypatch.setattr(
        measuring.Profiler, "_block", lambda *args: measured.append(1) or original(*args)
    )
    step, _ = first_steps(tower((256, 64) * 4), rows(512), memory_budget=12 * MIB)
    assert len(measured) == 3  # The first block's input needs no gradient.
    for count in range(512, 768, 16):
        assert measure(lambda x=rows(count): step(x).loss).memory <= 12  # noqa: B008
    assert len(measured) <= 12


def test_it_plans_again_when_weights_are_unfrozen():
    model = tower()
    model.freeze()
    model.layers[-1].unfreeze()
    step, _ = first_steps(model, rows(), memory_budget=24 * MIB)
    assert set(step.plan.ways.values()) == {KEEP}
    model.unfreeze()
    assert measure(lambda: step(rows()).loss).memory <= 24
    assert re.search(r"layers.\d+ to layers.\d+ +recompute", str(step.plan))


def test_the_budget_is_the_limit_only_during_the_step():
    seen = []

    def loss(model, x):
        seen.append(mx.set_memory_limit(1))
        mx.set_memory_limit(seen[-1])
        return mean_square(model, x)

    loss(tower(), rows())
    model = tower()
    make_train_step(model, loss, SGD(0.1), memory_budget=64 * MIB, compile=False)(rows())
    loss(model, rows())
    assert seen[0] == seen[2]
    assert 32 * MIB < seen[1] <= 64 * MIB + mx.get_active_memory()


@pytest.mark.parametrize("seed", range(20))
def test_the_search_finds_the_fastest_of_all_ways(seed, monkeypatch):
    monkeypatch.setattr(choosing, "_SLACKS", (0,))
    draw = random.Random(seed).randint
    blocks = [
        BlockCost(
            str(i),
            {KEEP: Option(draw(40, 90), 0), MATMULS: Option(draw(10, 40), draw(1, 9))}
            | {RECOMPUTE: Option(draw(1, 9), draw(5, 20))},
            *(draw(90, 120), draw(0, 20), False),
        )
        for i in range(5)
    ]
    costs, overhead = Costs(blocks, 50, 5), Overhead(3, 40, True)

    def cost_of(ways):
        kept = [block.options[way].kept for block, way in zip(blocks, ways, strict=True)]
        later = [sum(block.gradients for block in blocks[i + 1 :]) for i in range(5)]
        peaks = [5 + sum(kept[:i]) + later[i] + block.work for i, block in enumerate(blocks)]
        time = sum(block.options[way].time for block, way in zip(blocks, ways, strict=True))
        return time, (3 + max(50 + sum(kept), *peaks)) * choosing._MARGIN

    every = list(map(cost_of, itertools.product([KEEP, MATMULS, RECOMPUTE], repeat=5)))
    least = choosing.least_budget(costs, overhead)
    assert least == pytest.approx(min(peak for _, peak in every), abs=1)
    assert choosing.choose(costs, overhead, least - 1) is None
    budget = least + draw(0, 200)
    ways, _ = choosing.choose(costs, overhead, budget)
    assert cost_of(list(ways.values()))[0] == min(time for time, peak in every if peak <= budget)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory_budget": "6GB"}, "number of bytes"),
        ({"memory_budget": 0}, "number of bytes"),
        ({"memory_budget": MIB, "remat_policy": policies.dots_saveable}, "Leave remat_policy out"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        make_train_step(tower(), mean_square, SGD(0.1), **options)


def with_own_budget(group, budgets):
    model = tower()
    step, _ = first_steps(model, rows(512 + group.rank()), memory_budget=budgets[group.rank()])
    return model.parameters(), step.plan and step.plan.ways


@pytest.mark.slow
def test_ranks_with_different_plans_agree():
    (first, its_ways), (second, other_ways) = on_ranks(2, with_own_budget, [12 * MIB, 2**30])
    assert its_ways != other_ways
    assert_close(first, second, 0)
    assert_close(first, on_ranks(2, with_own_budget, [None, None])[0][0])
