"""The last MLP and the head on targets only, against the plain model."""

import random
from contextlib import contextmanager

import mlx.core as mx
import mlx.nn as nn
import pytest
from language_models import KINDS, assert_agree, default_loss, padded_batch, tiny, with_lora
from mlx.optimizers import SGD

from mlx_nn_utils import checkpoint_inplace, lm, make_train_step, opaque
from mlx_nn_utils.modules.hooks import Level, hooked

TOKENS = padded_batch(32)[0]


def spans(count):
    return mx.array([[33 - count, 32], [4, 3 + count]])


@contextmanager
def rows_through(*layers):
    """Give a set for each layer, with the rows of each of its calls that is traced."""
    seen = [opaque(set()) for _ in layers]

    def noting(call, x):
        seen[[id(each) for each in layers].index(id(call.__self__))].add(x.size // x.shape[-1])
        return call(x)

    with hooked(layers, Level.WATCH, opaque(noting)):
        yield seen


@pytest.mark.parametrize("kind", KINDS)
def test_the_last_mlp_is_found_where_there_is_one(kind):
    found = lm.make_loss(tiny(kind)).last_mlp
    expected = {"experts": "block_sparse_moe", "state space": None}.get(kind, "mlp")
    assert (found and found.name) == expected


@pytest.mark.parametrize("saving", ["plain", "checkpointed", "trunk checkpointed", "budget"])
def test_a_compiled_step_computes_few_more_rows_than_the_targets(saving):
    model, twin = tiny("untied"), tiny("untied")
    parts = {"checkpointed": model.layers, "trunk checkpointed": [model.model]}
    for part in parts.get(saving, ()):
        checkpoint_inplace(part)
    loss, budget = lm.make_loss(model), 2**30 if saving == "budget" else None
    step = make_train_step(model, lambda *args: loss(*args), SGD(0.5), memory_budget=budget)
    plain = make_train_step(twin, default_loss, SGD(0.5), compile=False)
    for i, (count, bound) in enumerate([(29, 64), (3, 8), (7, 16), (4, 8), (29, 64)]):
        with rows_through(model.layers[-1].mlp.up_proj, model.lm_head) as (mlp, head):
            result = step(TOKENS, spans(count))
        assert_agree(result.loss, plain(TOKENS, spans(count)).loss)
        if i == 0:  # The step checks and measures its loss.
            continue
        assert head == {bound}
        assert mlp == ({64} if saving == "trunk checkpointed" else {bound})
    assert_agree(model.parameters(), twin.parameters())


def test_a_mask_that_python_draws_is_counted_as_it_is_drawn():
    def run(loss, compile):
        model, draws = tiny(), random.Random(0)
        fn = loss(model)

        def drawing(model, tokens, lengths):
            return fn(model, tokens, lengths + mx.array([draws.choice([0, -12]), 0]))

        step = make_train_step(model, drawing, SGD(0.1), compile=compile)
        return [step(TOKENS, spans(1)).loss for _ in range(5)]

    assert_agree(run(lm.make_loss, True), run(lambda _: default_loss, False))


def test_within_a_compiled_function_of_the_users_own():
    model = with_lora(tiny())
    loss, truth = lm.make_loss(model), default_loss(model, TOKENS, spans(9))[0]
    frozen = tiny().freeze()
    inner = mx.compile(lambda tokens, lengths: loss(frozen, tokens, lengths)[0])

    def outer(model, *batch):
        return loss(model, *batch)[0] + inner(*batch)

    step = make_train_step(model, outer, SGD(0.0))
    step(TOKENS, spans(1))
    assert_agree(step(TOKENS, spans(9)).loss, truth + default_loss(frozen, TOKENS, spans(9))[0])


class Shifting(nn.Module):
    """Adds the position before to each, as RWKV's MLP does."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def __call__(self, x):
        return self.inner(x + mx.pad(x, [(0, 0), (1, 0), (0, 0)])[:, :-1])


class Counting(Shifting):
    def __call__(self, x):
        self.rows = vars(self).get("rows", 0) + x.size // x.shape[-1]
        return self.inner(x)


class Drawing(Shifting):
    def __call__(self, x):
        return self.inner(x) + 0 * mx.random.normal(x.shape)


@pytest.mark.parametrize("kind", [Shifting, Counting, Drawing, "after the block"])
def test_an_mlp_that_would_differ_runs_on_all_positions(kind):
    model = tiny("untied")
    if isinstance(kind, str):
        model.model.norm = Shifting(model.model.norm)
    else:
        model.layers[-1].mlp = kind(model.layers[-1].mlp)
    loss = lm.make_loss(model)
    assert loss.last_mlp is None
    assert_agree(loss(model, TOKENS, spans(3))[0], default_loss(model, TOKENS, spans(3))[0])
