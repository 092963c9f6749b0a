"""Any combination of the step's options gives the weights of a plain loop."""

import random
import sys
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.optimizers import SGD, Adam, clip_grad_norm
from mlx.utils import tree_flatten, tree_map
from ranks import on_ranks
from support import Block, TokenModel, assert_close, token_batch, token_loss

from mlx_nn_utils import make_train_step, norms, policies

CHOICES = {
    "plan": [None, policies.nothing_saveable, policies.dots_saveable, "least", "roomy"],
    "micro_batches": [1, 2, 3],
    "max_grad_norm": [None, 0.3],
    "compile": [False, True],
    "tied": [False, True],
    "update_in_backward": [False, True, True],
    "master_weights": [False, True],
    "shard_state": [False, True],
    "dtype": [mx.float32, mx.float32, mx.bfloat16, mx.float16],
    "optimizer": [lambda: SGD(0.2, momentum=0.5), lambda: Adam(0.02, eps=1e-2)],
    "frozen": ["embed", "blocks.1", None],
}


def build(dtype, frozen):
    mx.random.seed(0)
    model = TokenModel(dropout=0.2)
    model.blocks.append(Block())
    model.set_dtype(dtype)
    model.blocks[2].norm.weight = model.blocks[0].norm.weight
    if frozen:
        dict(model.named_modules())[frozen].freeze()
    return model


def loss(model, tokens, mask):
    value, count, _ = token_loss(model, tokens, mask)
    return value, count


def plain_loop(model, optimizer, batches, options):
    """Train with stock MLX alone."""
    wide = tree_map(lambda x: x.astype(mx.float32), model.trainable_parameters())
    dtype, count, results = model.embed.weight.dtype, options["micro_batches"], []
    for batch in batches:
        sums, total, mean = tree_map(mx.zeros_like, wide), 0, 0
        for i in range(count):
            part = [x[i * len(x) // count : (i + 1) * len(x) // count] for x in batch]
            (value, weight), own = nn.value_and_grad(model, loss)(model, *part)
            sums = tree_map(lambda s, g, w=weight: s + g.astype(mx.float32) * w, sums, own)
            total, mean = total + weight, mean + value.astype(mx.float32) * weight
        total, mean = (mx.distributed.all_sum(x) for x in (total, mean))
        mx.eval(total, mean)
        gradients = tree_map(lambda x, n=total: summed(x) / n, sums)
        first, last = (gradients["blocks"][i]["norm"] for i in (0, 2))
        if options["tied"]:
            first["weight"], last["weight"] = first["weight"] + last["weight"], mx.zeros(8)
        gradients, norm = clip_grad_norm(gradients, options["max_grad_norm"] or float("inf"))
        if options["tied"]:
            gradients["blocks"][2]["norm"]["weight"] = gradients["blocks"][0]["norm"]["weight"]
        wide = optimizer.apply_gradients(gradients, wide)
        model.update(tree_map(lambda x: x.astype(dtype), wide))
        if not options["master_weights"]:
            wide = tree_map(lambda x: x.astype(mx.float32), model.trainable_parameters())
        results.append([mean / total, norm])
        mx.eval(results, model.parameters())
    return results


def summed(x):
    mx.eval(x := mx.distributed.all_sum(x))
    return x


def compare(seed, rank=0):
    draw = random.Random(seed).choice
    drawn = {name: draw(values) for name, values in CHOICES.items()}
    options = dict(drawn)
    plan, dtype, make_optimizer, frozen = map(options.pop, ("plan", "dtype", "optimizer", "frozen"))
    batches = [token_batch(10 * i + rank, rows=5) for i in range(3)]
    model, plain = build(dtype, frozen), build(dtype, frozen)
    if isinstance(plan, str):
        probe = make_train_step(model, loss, make_optimizer(), memory_budget=1, **options)
        budget = 2**30 if plan == "roomy" else probe.least_budget(*batches[0])
        step = make_train_step(model, loss, make_optimizer(), memory_budget=budget, **options)
    else:
        step = make_train_step(model, loss, make_optimizer(), remat_policy=plan, **options)
    mx.random.seed(rank)
    results = []
    for batch in batches:
        result = step(*batch)
        assert not result.skipped
        results.append([result.loss.astype(mx.float32), result.grad_norm])
    mx.random.seed(rank)
    expected = plain_loop(plain, make_optimizer(), batches, options)
    tolerance = {mx.float32: 1e-4, mx.float16: 1e-2, mx.bfloat16: 8e-2}[dtype]
    try:
        assert_close([results, model.parameters()], [expected, plain.parameters()], tolerance)
    except AssertionError as error:
        raise AssertionError(f"Seed {seed} drew {drawn}.") from error
    return dict(tree_flatten(model.parameters()))


@pytest.mark.parametrize("seed", range(60))
def test_on_one_process(seed, monkeypatch):
    monkeypatch.setattr(norms, "_LEAST_PART", 1)
    compare(seed)


def on_a_rank(group, seeds):
    norms._LEAST_PART = 1
    return [compare(seed, group.rank()) for seed in seeds]


@pytest.mark.slow
@pytest.mark.parametrize(
    "seeds", [range(100, 108), pytest.param(range(108, 140), marks=pytest.mark.exhaustive)], ids=str
)
def test_on_two_ranks(seeds):
    assert_close(*on_ranks(2, on_a_rank, seeds), 0)


def test_clipping_in_backward_gives_the_very_bits_of_the_ordinary_step(make, monkeypatch):
    def train(in_backward):
        model = build(mx.float32, None)
        options = {"max_grad_norm": 0.1, "micro_batches": 2, "update_in_backward": in_backward}
        step = make(model, loss, Adam(0.01), remat_policy=policies.nothing_saveable, **options)
        return [step(*token_batch(i)).grad_norm for i in range(3)], model.parameters()

    monkeypatch.setattr(norms, "_LEAST_PART", 1)
    assert_close(train(True), train(False), 0 if mx.default_device() == mx.cpu else 1e-5)


def test_a_plain_step_runs_in_at_most_eight_files_of_training():
    step, files = make_train_step(TokenModel(), loss, Adam(0.1), compile=False), set()
    step(*token_batch(0))
    sys.setprofile(lambda frame, *_: files.add(Path(frame.f_code.co_filename)))
    try:
        step(*token_batch(0))
    finally:
        sys.setprofile(None)
    training = Path(sys.modules["mlx_nn_utils.training"].__file__).parent
    assert 0 < sum(training in file.parents for file in files) <= 8
