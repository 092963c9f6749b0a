"""The total peak and time of steps that train all weights, beside stock loops; sharded state."""

import gc
import json
import statistics
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.optimizers import Adam, AdamW, clip_grad_norm
from mlx.utils import tree_map
from mlx_lm.tuner.trainer import default_loss

from mlx_nn_utils import lm, make_train_step
from mlx_nn_utils.optimizers import AdamW8bit
from mlx_nn_utils.trees import leaves, nbytes

from .language_models import checkpointed, random_llama, smol_lm, stock_checkpointed, text_batch
from .measure import UNITS, Figure, Race, race
from .ranks import run_ring

Maker = Callable[[Any], Callable[[], Any]]
"""Gives a function that trains a model for one step."""

_OURS, _STOCK = "update_in_backward", ("stock", "stock, compiled")


def run(rounds: int) -> Iterator[Figure]:
    yield from _bytes_a_weight()
    yield from _times("bfloat16 products", _llama, 0)
    yield from _times("float32 products", _llama_with_fast_products, rounds)
    yield from _in_float32("The blocks, 512 tokens", 512, False, 1 / 4, 1.1)
    yield from _in_float32("The blocks, 128 tokens", 128, False, 1 / 1.7)
    yield from _in_float32("All weights, 128 tokens", 128, True, 1)
    for size in (2, 4):
        shares = run_ring([sys.executable, "-m", __name__], size)
        what = f"The blocks, {size} ranks: the largest state under shard_state"
        yield Figure(what, "MiB", [max(shares)], "an even shard", [sum(shares) / size], 1.2)


def _bytes_a_weight() -> Iterator[Figure]:
    """On 32 tokens, whose activations are as little beside the weights as in a large model."""
    count = sum(x.size for x in leaves(_llama().parameters()))
    for title, clip in ("Llama, clipped", 1.0), ("Llama, not clipped", None):
        result = _race_of_adams(title, _llama, 32, clip, 0)
        for name, most in ("AdamW8bit", 5.9), ("AdamW", 6.8):
            total = _beside_the_best(result, "total peak", name)
            ours, peer = ([x * 2**20 / count for x in each] for each in (total.ours, total.peer))
            yield (total := replace(total, unit="bytes a weight", ours=ours, peer=peer))
            yield replace(total, peer_name="the target", peer=[most], at_most=1)
    optimizer = AdamW8bit(1e-4)
    optimizer.init(_llama().parameters())
    state = nbytes(optimizer.state) / count
    yield Figure("Llama: state of AdamW8bit", "bytes a weight", [state], "the target", [3.2], 1)


def _times(products: str, load: Callable[[int], Any], rounds: int) -> Iterator[Figure]:
    """On 512 tokens. The ratios hardly depend on the depth, so four blocks will do."""
    for clipping, clip, most in ("clipped", 1.0, 1.8), ("not clipped", None, 1.15):
        title = f"Llama, 512 tokens, {products}, {clipping}"
        result = _race_of_adams(title, partial(load, 4), 512, clip, rounds)
        for name in "AdamW8bit", "AdamW":
            yield _beside_the_best(result, "time", name, most)


def _race_of_adams(title: str, load: Any, tokens: int, clip: float | None, rounds: int) -> Race:
    length = tokens // 2
    rows = mx.random.randint(0, 2048, (2, length + 1), key=mx.random.key(0))
    batch = rows, mx.array([[1, length]] * 2)
    makers = _stock_loops(partial(AdamW, 1e-4), batch, clip)
    makers |= {o.__name__: partial(_ours, o(1e-4), batch, clip) for o in (AdamW8bit, AdamW)}
    return _race(title, load, makers, batch, rounds, 0.02)


def _in_float32(
    title: str, length: int, embedding: bool, memory: float, time: float | None = None
) -> Iterator[Figure]:
    batch = text_batch(length)
    makers = _stock_loops(partial(Adam, 1e-5), batch, None)
    makers[_OURS] = partial(_ours, Adam(1e-5), batch, None)
    result = _race(title, partial(_smol_lm, embedding), makers, batch, 0, 1e-3)
    for quantity, most in ("total peak", None), ("memory", memory), ("time", time):
        yield _beside_the_best(result, quantity, _OURS, most)


def _race(
    title: str, load: Any, makers: dict[str, Maker], batch: Any, rounds: int, tolerance: float
) -> Race:
    """Race steps that have made their state, and add that and the weights to their peaks."""
    models, steps, resident = {}, {}, {}
    for name, make in makers.items():
        before = _active_mib()
        models[name] = load()
        steps[name] = make(models[name])
        steps[name]()
        resident[name] = _active_mib() - before
    result = race(title, steps, rounds, None)
    losses = {name: float(default_loss(model, *batch)[0]) for name, model in models.items()}
    if not all(abs(loss / losses[_STOCK[0]] - 1) <= tolerance for loss in losses.values()):
        raise AssertionError(f"{title}: the trained models have the losses {losses}.")
    for name, samples in result.samples.items():
        samples["total peak"] = [resident[name] + peak for peak in samples["memory"]]
    return result


def _active_mib() -> float:
    gc.collect()
    mx.synchronize()
    return mx.get_active_memory() / 2**20


def _beside_the_best(result: Race, quantity: str, ours: str, most: float | None = None) -> Figure:
    best = min(_STOCK, key=lambda name: statistics.median(result.samples[name][quantity]))
    mine, theirs = (result.samples[name][quantity] for name in (ours, best))
    what = f"{result.title}: {quantity} of {ours}"
    return Figure(what, UNITS.get(quantity, "MiB"), mine, best, theirs, most)


def _llama(blocks: int = 12) -> Any:
    model = random_llama(blocks, width=256, inner=768, vocabulary=2048)
    model.set_dtype(mx.bfloat16)
    mx.eval(model.parameters())
    return model


def _llama_with_fast_products(blocks: int) -> Any:
    """Keep the matrices in bfloat16, but have float32 norms take the activations to float32.

    A CPU multiplies bfloat16 over ten times more slowly, which would hide any cost of the update.
    """
    model = _llama(blocks)
    model.update(tree_map(lambda x: x if x.ndim > 1 else x.astype(mx.float32), model.parameters()))
    mx.eval(model.parameters())
    return model


def _smol_lm(embedding: bool) -> Any:
    model = smol_lm()
    if not embedding:
        model.freeze()
        for block in model.layers:
            block.unfreeze()
    return model


def _ours(optimizer: Any, batch: Any, clip: float | None, model: Any) -> Callable[[], Any]:
    options: Any = {"micro_batches": len(batch[0]), "max_grad_norm": clip, _OURS: True}
    step = make_train_step(model, lm.make_loss(checkpointed(model)), optimizer, **options)
    return lambda: step(*batch).loss


def _stock_loops(optimizer: Any, batch: Any, clip: float | None) -> dict[str, Maker]:
    return {name: partial(_stock, optimizer(), batch, clip, i) for i, name in enumerate(_STOCK)}


def _stock(
    optimizer: Any, batch: Any, clip: float | None, compiled: int, model: Any
) -> Callable[[], Any]:
    """Accumulate row by row, and hold neither the loss nor the gradients while evaluating."""
    state, count = [stock_checkpointed(model).state, optimizer.state], len(batch[0])

    def advance(sums: Any, row: Any, is_last: bool) -> Any:
        gradients = nn.value_and_grad(model, default_loss)(model, *row)[1]
        if count > 1:
            gradients = tree_map(lambda g: g / count, gradients)
            gradients = tree_map(mx.add, sums, gradients) if sums else gradients
        if not is_last:
            return gradients
        optimizer.update(model, clip_grad_norm(gradients, clip)[0] if clip else gradients)
        return None

    call = mx.compile(advance, inputs=state, outputs=state) if compiled else advance

    def step() -> Any:
        sums = None
        for i in range(count):
            sums = call(sums, [x[i : i + 1] for x in batch], i == count - 1)
            mx.eval(sums, state)
        return []

    return step


def _shares() -> Any:
    model, optimizer = _smol_lm(embedding=False), Adam(1e-5)
    step = make_train_step(model, default_loss, optimizer, shard_state=True, compile=False)
    step(*text_batch(8))
    own = nbytes(optimizer.state) / 2**20
    return mx.distributed.all_gather(mx.array([own])).tolist()


if __name__ == "__main__":
    print(json.dumps(_shares()))
