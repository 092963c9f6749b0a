"""Sampling completions, and their gradient in micro-batches, against plain whole rows."""

from collections import Counter
from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from language_models import KINDS, VOCABULARY, assert_agree, tiny, with_lora

from mlx_nn_utils import lm, opaque
from mlx_nn_utils.lm.prefixes.completions import Scorer
from mlx_nn_utils.lm.sampling import Sampler
from mlx_nn_utils.modules.hooks import Level, hooked

make_cache = pytest.importorskip("mlx_lm.models.cache").make_prompt_cache

PROMPTS, STOPS = [[5, 9, 2, 7, 1, 3, 8, 4, 6, 2, 2], [4], [7, 3, 9]], range(0, VOCABULARY, 4)
SEEDS = [[(i, 2**32 - 1 - j * 2**20) for j in range(3)] for i in range(3)]
USUAL = ("windowed", "gated delta")


def sampler_of(model, temperature=0.7, rows=4):
    loss = replace(lm.make_loss(model), temperature=temperature)
    return Sampler(loss, make_cache, STOPS, rows, prefill=4)


def plain(model, prompt, tokens):
    row = mx.array([[*prompt, *tokens, 0]])
    return -nn.losses.cross_entropy(model(row[:, :-1]) / 0.7, row[:, 1:])[0, len(prompt) - 1 : -1]


@pytest.mark.parametrize(
    "kind", [k if k in USUAL else pytest.param(k, marks=pytest.mark.exhaustive) for k in KINDS]
)
def test_the_sampler_the_scorer_and_whole_rows_agree(kind):
    model = with_lora(tiny(kind))
    sampler = sampler_of(model)
    groups = sampler(model, PROMPTS, SEEDS, [5, 1, 3])
    assert len({len(each.tokens) for group in groups for each in group}) > 2
    assert all(module.training for module in model.modules())
    scorer = Scorer(sampler.loss, make_cache, rows=2).verified(model, pytest.fail)
    for prompt, group in zip(PROMPTS, groups, strict=True):
        tokens = [each.tokens for each in group]
        truth = [plain(model, prompt, each) for each in tokens]
        assert_agree([mx.array(each.log_probs) for each in group], truth)
        assert_agree(scorer.log_probs(model, prompt, tokens), truth)
    slopes, tokens = [1.0, -2.0, 0.5], [each.tokens for each in groups[0]]

    def term(numbers, log_probs):
        return (mx.array([slopes[i] for i in numbers]) * log_probs.sum(1)).sum()

    def whole():
        return sum(
            s * plain(model, PROMPTS[0], t).sum() for s, t in zip(slopes, tokens, strict=True)
        )

    ours = nn.value_and_grad(model, scorer.zero_with_gradient)(model, PROMPTS[0], tokens, term)
    assert_agree(ours[1], nn.value_and_grad(model, whole)()[1])


def test_a_completion_does_not_depend_on_those_beside_it():
    model = tiny()
    alone, together = (sampler_of(model, rows=n)(model, PROMPTS, SEEDS, [6] * 3) for n in (1, 9))
    tokens = [[each.tokens for group in groups for each in group] for groups in (alone, together)]
    assert tokens[0] == tokens[1]
    assert len(set(map(tuple, tokens[0]))) > 6


def test_tokens_are_drawn_as_often_as_their_probability_says():
    model = tiny(vocab_size=8)
    seeds = [[(i, 0) for i in range(2000)]]
    (group,) = sampler_of(model, rows=2000)(model, [[1, 2]], seeds, [1])
    expected = 2000 * np.array(mx.softmax(model(mx.array([[1, 2]]))[0, -1] / 0.7))
    counts = np.bincount([each.tokens[0] for each in group], minlength=8)
    assert ((counts - expected) ** 2 / expected).sum() < 24  # The 99.9th percentile of chi squared.


def test_the_prompt_runs_once_and_finished_completions_leave():
    model, shapes = with_lora(tiny()), opaque([])

    def note(call, x, /, *args, **kwargs):
        shapes.append(x.shape[:2])
        return call(x, *args, **kwargs)

    sampler, seeds = replace(sampler_of(model), prefill=99), [[(i, 0) for i in range(12)]]
    scorer = Scorer(sampler.loss, make_cache, rows=4)
    with hooked([model.layers[0].mlp], Level.WATCH, note):
        (group,) = sampler(model, PROMPTS[:1], seeds, [5])
        tokens = [each.tokens for each in group]
        assert sum(map(np.prod, shapes)) == 11 + sum(len(each) - 1 for each in tokens)
        shapes.clear()
        gradient = nn.value_and_grad(model, scorer.zero_with_gradient)
        gradient(model, PROMPTS[0], tokens, lambda _, log_probs: log_probs.sum())
    long = Counter(shape for shape in shapes if shape[1] > 5)
    assert long == {(1, 10): 2}  # Forward, and again within its backward pass.


def test_a_cache_that_cannot_be_repeated_gives_whole_rows_and_a_warning():
    class Forgetful(type(make_cache(tiny())[0])):
        def update_and_fetch(self, keys, values):
            return keys, values

    model, warnings = tiny(), []
    scorer = Scorer(sampler_of(model).loss, lambda _: [Forgetful(), Forgetful()], rows=2)
    scores = scorer.verified(model, warnings.append).log_probs(model, PROMPTS[0], [[3, 4], [5]])
    assert "runs again for each completion" in warnings[0]
    assert_agree(scores, [plain(model, PROMPTS[0], each) for each in ([3, 4], [5])])
