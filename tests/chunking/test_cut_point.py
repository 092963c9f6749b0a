import functools
import random

import mlx.core as mx
import mlx.nn as nn
import pytest
from support import Block, assert_close, assert_unchanged_by, count_operations, loss_and_state

from mlx_nn_utils import CutPoint, nonzero_mean


def cut_total(hidden, losses):
    cut = CutPoint(hidden)
    for loss in losses:
        cut.backward(loss)
    return cut.continue_backward()


def plain_total(hidden, losses):
    return sum(loss(hidden) for loss in losses)


@pytest.mark.parametrize("seed", range(12))
def test_equals_the_summed_losses(seed):
    def scenario(total):
        rng = random.Random(seed)
        model = nn.Module()
        model.embed, model.trunk = nn.Embedding(6, 8), Block()
        model.heads = [Block(batch_norm=rng.random() < 0.5) for _ in range(3)]
        notes = []

        def noted(head, h):
            notes.append(head(h).mean())
            return notes[0] * notes[-1]

        def loss(tokens):
            hidden = model.trunk(model.embed(tokens))
            choices = [
                *(lambda h, head=head: head(h).square().mean() for head in model.heads),
                functools.partial(noted, model.heads[0]),
                lambda h: nn.losses.cross_entropy(model.embed.as_linear(h), tokens).mean(),
                lambda h: (h * hidden).mean(),
                lambda h: model.embed.weight.sum(),
            ]
            losses = rng.choices(choices, k=rng.randint(1, 6))
            return 0.5 * total(hidden, losses) + hidden.mean() + sum(notes)

        return loss_and_state(model, loss, mx.array([0, 2, 5, 2]), compiled=seed < 3)

    assert_unchanged_by(cut_total, scenario, 1e-4, plain=plain_total)


def test_a_tree_at_the_cut_and_second_order():
    def scenario(total):
        def loss(w):
            trunk = {"a": mx.sin(w), "b": [w * w]}
            return total(trunk, [lambda t: (t["a"] * t["b"][0] * w).sum(), lambda t: t["a"].prod()])

        return mx.grad(lambda w: mx.grad(loss)(w).square().sum())(mx.array([0.3, 0.7]))

    assert_unchanged_by(cut_total, scenario, plain=plain_total)


def test_backward_returns_each_gradient_and_the_trunk_runs_once():
    def loss(w):
        cut = CutPoint(mx.tanh(w))
        gradients = [cut.backward(lambda h: h.square().sum()), cut.backward(mx.sum)]
        return cut.continue_backward(), gradients

    w = mx.array([0.5, 1.0])
    result = mx.value_and_grad(loss)(w)
    assert count_operations(result, "Tanh") == 1
    assert_close(result[0][1], [2 * mx.tanh(w), mx.ones(2)])


@pytest.mark.parametrize("transform", [lambda fn: fn, mx.compile])
def test_given_gradients_reach_the_trunk_and_heads_keep_their_own(transform):
    def loss(w, head):
        cut = CutPoint(3 * w)
        first = cut.backward(lambda h: (h * head).sum())
        second = cut.backward(lambda h: 4 * h[0], params=[head])
        return 2 * cut.continue_backward(nonzero_mean([first, second]))

    value, gradients = transform(mx.value_and_grad(loss, (0, 1)))(mx.ones(2), mx.array([2.0, 5.0]))
    assert_close([value, *gradients], [66.0, mx.array([18.0, 30.0]), mx.array([6.0, 6.0])])


def test_tensor_is_cut_off_and_zero_grad_starts_again():
    def loss(w):
        cut = CutPoint(2 * w)
        cut.backward(lambda h: 100 * h)
        cut.zero_grad()
        with pytest.raises(RuntimeError, match=r"Call backward\(loss_fn\) first"):
            cut.continue_backward()
        cut.backward(lambda h: h)
        return cut.continue_backward() + cut.tensor()

    assert_close(mx.value_and_grad(loss)(mx.array(1.0)), [4.0, 2.0])


def test_bad_input_leaves_the_sum_as_it_was():
    with pytest.raises(TypeError, match="floating-point"):
        CutPoint(mx.arange(3))
    cut = CutPoint(mx.ones(2))
    gradient = cut.backward(mx.sum)
    with pytest.raises(ValueError, match="scalar"):
        cut.backward(mx.sin)
    with pytest.raises(ValueError, match=r"shape \(2,\).* but is \(3,\)"):
        cut.continue_backward(mx.ones(3))
    with pytest.raises(ValueError, match="nonzero_mean"):
        cut.continue_backward([gradient, gradient])
    assert cut.continue_backward().item() == 2
