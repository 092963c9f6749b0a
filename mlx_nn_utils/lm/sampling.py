"""Sampling several completions of each prompt, from one pass over the prompt."""

import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from .. import trees
from ..precision import widen
from .caches import parts_of
from .losses import NextTokenLoss

Seed = tuple[int, int]
"""Two numbers of 32 bits, from which all of one completion's draws follow."""

CACHE_STEP = 32
"""A cache grows by so many tokens. mlx-lm's 256 would double that of a short row."""


class Completion(NamedTuple):
    """The sampled ids, with the stop token if one came, and the log-probability of each."""

    tokens: list[int]
    log_probs: list[float]


class _Row(NamedTuple):
    """A completion to come, with what its prompt has left: a cache, and the first logits."""

    cache: list[Any]
    logits: mx.array
    seed: Seed
    limit: int


@dataclass(frozen=True)
class Sampler:
    """Draws from a model's logits over the temperature of ``loss``. At 0 it takes the likeliest.

    Each completion has its own seed, so it does not depend on which others run beside it.

    Attributes:
        make_cache: Gives the model's empty caches.
        stops: The tokens that end a completion.
        rows: The most completions that go side by side.
        prefill: The most tokens of a prompt in one pass.
    """

    loss: NextTokenLoss
    make_cache: Callable[[Any], list[Any]]
    stops: Collection[int]
    rows: int
    prefill: int

    def __call__(
        self,
        model: nn.Module,
        prompts: Sequence[list[int]],
        seeds: Sequence[Sequence[Seed]],
        limits: Sequence[int],
    ) -> list[list[Completion]]:
        """Give each prompt one completion for each of its seeds, of up to its limit of tokens."""
        can_batch = all(hasattr(cache, "merge") for cache in parts_of(self.make_cache(model)))
        rows, found = self._rows(model, prompts, seeds, limits), list[Completion]()
        with _in_eval_mode(model):
            while wave := list(islice(rows, self.rows if can_batch else 1)):
                found += self._complete(model, wave)
        each = iter(found)
        return [list(islice(each, len(own))) for own in seeds]

    def _rows(
        self,
        model: nn.Module,
        prompts: Sequence[list[int]],
        seeds: Sequence[Sequence[Seed]],
        limits: Sequence[int],
    ) -> Iterator[_Row]:
        for prompt, own, limit in zip(prompts, seeds, limits, strict=True):
            cache = _growing_slowly(self.make_cache(model))
            for start in range(0, len(prompt), self.prefill):
                tokens = mx.array([prompt[start : start + self.prefill]])
                last = self.loss.cut.trunk(model, tokens, cache=cache)[:, -1]
                mx.eval(last, _arrays(cache))
            mx.eval(logits := self.loss.cut.head(model, last))
            yield from (_Row(cache, logits, seed, limit) for seed in own)

    def _complete(self, model: nn.Module, wave: list[_Row]) -> list[Completion]:
        """Run some rows side by side, until all have ended. This empties ``wave``."""
        cache, logits = _joined([row.cache for row in wave]), [row.logits for row in wave]
        found = [Completion([], []) for _ in wave]
        live = [(each, row.seed, row.limit) for each, row in zip(found, wave, strict=True)]
        latest = mx.concatenate(logits)
        wave.clear()  # The prompts' own caches have served.
        while True:
            keys = [(a, (b + len(each.tokens)) % 2**32) for each, (a, b), _ in live]
            tokens, log_probs = self._draw(widen(latest), mx.array(keys, mx.uint32))
            mx.eval(tokens, log_probs, _arrays(cache))
            drawn: Any = tokens.tolist(), log_probs.tolist()
            going = []
            for i, ((each, _, limit), token, log_prob) in enumerate(zip(live, *drawn, strict=True)):
                each.tokens.append(token)
                each.log_probs.append(log_prob)
                if token not in self.stops and len(each.tokens) < limit:
                    going.append(i)
            if not going:
                return found
            if len(going) < len(live):
                live, tokens = [live[i] for i in going], tokens[mx.array(going)]
                for each_cache in cache:
                    each_cache.filter(going)
                    mx.eval(_arrays(each_cache))
            latest = model(tokens[:, None], cache=cache)[:, -1]

    def _draw(self, logits: mx.array, keys: mx.array) -> tuple[mx.array, mx.array]:
        """Gumbel's noise picks the same token from logits that differ only by rounding."""
        scores = logits = logits / (self.loss.temperature or 1)
        if self.loss.temperature:
            scores = logits + mx.stack([mx.random.gumbel(logits.shape[1:], key=k) for k in keys])
        tokens = scores.argmax(-1)
        return tokens, -nn.losses.cross_entropy(logits, tokens)


def _joined(caches: list[list[Any]]) -> list[Any]:
    """Give one cache for all these rows, a block at a time, and leave theirs as they are."""
    if len(caches) == 1:
        return copy.deepcopy(caches[0])
    joined = []
    for each in zip(*caches, strict=True):
        joined.append(each[0].merge(each))
        mx.eval(_arrays(joined[-1]))
    return _growing_slowly(joined)


def _growing_slowly(cache: list[Any]) -> list[Any]:
    for part in parts_of(cache):
        if hasattr(part, "step"):
            part.step = CACHE_STEP
    return cache


def _arrays(cache: Any) -> list[mx.array]:
    leaves = trees.leaves([dict(vars(part)) for part in parts_of(cache)])
    return [leaf for leaf in leaves if isinstance(leaf, mx.array)]


@contextmanager
def _in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Recurrent models then take their fast kernels, which have no gradient."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        for module, is_training in modes:  # Each comes before those in it.
            if module.training != is_training:
                module.train(is_training)
