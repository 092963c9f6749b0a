"""The loss and the train step that the options describe."""

from typing import Any

from mlx.optimizers import Optimizer

from ...lm.chunking import Chunker
from ...lm.head import NoCut
from ...lm.losses import NextTokenLoss, make_loss
from ...training.step import TrainStep, make_train_step, trust_loss
from ..config import Config
from ..events import warn
from .choosing import Fit, rows_on_a_rank

_BATCH_COPIES = 16
"""Room for the tokens of a batch, in its several forms."""


def chunker_of(model: Any) -> Chunker:
    """Give what sets the sizes of a model's slices and chunks, and holds its loss."""
    try:
        return Chunker(model, make_loss(model))
    except ValueError as error:
        warn(f"The head is computed whole. {error}")
        return Chunker(model, NextTokenLoss(NoCut.of(model, "[finetune]"), 2**10))


def make_step(
    model: Any,
    loss_fn: Any,
    optimizer: Optimizer,
    config: Config,
    fit: Fit,
    room: int,
    may_compile: bool = True,
) -> TrainStep:
    """Make the step that runs as ``fit`` says, in ``room`` bytes."""
    step = make_train_step(
        model,
        loss_fn,
        optimizer,
        micro_batches=config.grad_accumulation_steps,
        max_grad_norm=config.max_grad_norm,
        compile=may_compile and not fit.chunking[0],  # So many slices are too slow to compile.
        tied=True,
        update_in_backward=fit.in_backward,
        master_weights=config.master_weights,
        shard_state=config.shard_state,
        memory_budget=room,
    )
    return trust_loss(step)


def bytes_between_steps(model: Any, optimizer: Optimizer, config: Config, length: int) -> int:
    """Count what a run holds between steps, other than the weights."""
    rows = rows_on_a_rank(config)
    state = make_step(model, len, optimizer, config, Fit((0, 1), rows), 1).state_bytes()
    return state + _BATCH_COPIES * rows * config.grad_accumulation_steps * length
