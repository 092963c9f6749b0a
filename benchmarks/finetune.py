"""SmolLM2-135M in float32: the example's loss, beside mlx-lm's checkpointing and default loss."""

import runpy
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map_with_path
from mlx_lm import load
from mlx_lm.tuner.trainer import default_loss, grad_checkpoint
from mlx_lm.tuner.utils import linear_to_lora_layers

from mlx_nn_utils import checkpoint_inplace
from mlx_nn_utils.commands.measuring import relative_error

from .measure import Contenders, Figure, race

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ROOT = Path(__file__).parents[1]
_lm_loss = runpy.run_path(str(_ROOT / "examples" / "lm_loss.py"))["lm_loss"]


def run(rounds: int) -> Iterator[Figure]:
    for title, length, lora, compiled, memory, time in (
        ("LoRA, 512 tokens", 512, True, False, 1 / 3.5, 1.1),
        ("LoRA, 512 tokens, compiled", 512, True, True, 1 / 3.5, 1.1),
        ("LoRA, 1,024 tokens", 1024, True, False, 1 / 3, None),
        ("All weights, 512 tokens", 512, False, False, 1 / 1.3, None),
    ):
        result = race(title, contenders(length, lora=lora, compiled=compiled), rounds)
        yield result.figure("memory", "mlx_nn_utils", "mlx-lm", memory)
        yield result.figure("memory", "mlx_nn_utils", "plain")
        yield result.figure("time", "mlx_nn_utils", "mlx-lm", time)
    yield _dropout_error()


def contenders(
    length: int, lora: bool = True, compiled: bool = False, dropout: float = 0.0
) -> Contenders:
    """Make the three ways to get one batch's loss and gradients."""
    plain, tokenizer = _load(lora, dropout)
    theirs, ours = _load(lora, dropout)[0], _load(lora, dropout)[0]
    # grad_checkpoint patches a class, so mlx-lm's blocks get one of their own.
    own_class = type("Block", (type(theirs.layers[0]),), {})
    for their_block, our_block in zip(theirs.layers, ours.layers, strict=True):
        object.__setattr__(their_block, "__class__", own_class)
        checkpoint_inplace(our_block)
    grad_checkpoint(theirs.layers[0])
    text = tokenizer.encode((_ROOT / "LICENSE").read_text())
    batch = mx.array([(text * length)[: length + 1]]), mx.array([[0, length]])
    return {
        "plain": _step(plain, default_loss, batch, compiled),
        "mlx-lm": _step(theirs, default_loss, batch, compiled),
        "mlx_nn_utils": _step(ours, _lm_loss, batch, compiled),
    }


def _load(lora: bool, dropout: float) -> tuple[Any, Any]:
    model, tokenizer = load(MODEL)[:2]
    model.set_dtype(mx.float32)
    if lora:
        mx.random.seed(0)
        model.freeze()
        config = {"rank": 8, "scale": 20.0, "dropout": dropout}
        linear_to_lora_layers(model, len(model.layers), config)
        model.update(tree_map_with_path(_as_if_trained, model.trainable_parameters()))
    mx.eval(model.parameters())
    return model.train(), tokenizer


def _as_if_trained(path: str, weight: mx.array) -> mx.array:
    """Fresh adapters have lora_b at 0, which makes half of the gradients 0."""
    return 1e-3 * mx.random.normal(weight.shape) if path.endswith("lora_b") else weight


def _step(model: Any, loss: Any, batch: Any, compiled: bool) -> Callable[[], Any]:
    def step(*batch: mx.array) -> Any:
        (value, _), gradients = nn.value_and_grad(model, loss)(model, *batch)
        return value, gradients

    state = [model.state, mx.random.state]
    return partial(mx.compile(step, state, state) if compiled else step, *batch)


def _dropout_error() -> Figure:
    gradients = {}
    for name, step in contenders(512, dropout=0.05).items():
        mx.random.seed(0)
        gradients[name] = step()[1]
        mx.eval(gradients[name])
    ours, theirs = (
        relative_error(gradients[n], gradients["plain"]) for n in ("mlx_nn_utils", "mlx-lm")
    )
    return Figure(
        "LoRA, dropout 0.05: gradient error of mlx_nn_utils", "", [ours], "mlx-lm", [theirs]
    )
