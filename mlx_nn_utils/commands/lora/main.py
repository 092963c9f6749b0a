"""The order of a run: all that can be refused comes before the weights are read."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.optimizers import Optimizer
from mlx_lm.cli_ui import rprint
from mlx_lm.tuner.utils import print_trainable_parameters

from ..._mlx.limits import memory_limit, within_working_set
from ...planning.plan import BudgetError, in_mib
from ...training.masters import has_float16
from . import data, memory, models, outputs
from .loop import Loop, mean_loss
from .options import Options, Refusal, parse

_INTERRUPTED = 130
_PADDING = 32


def run(argv: Sequence[str]) -> int:
    """Train or test, and give the exit status."""
    try:
        options = parse(argv)
        has_budget = options.memory_budget is not None
        options.memory_budget = options.memory_budget if has_budget else memory.device_budget()
        with within_working_set(), memory_limit(options.memory_budget):
            return _run(options, has_budget)
    except (Refusal, BudgetError) as refusal:
        print(f"mlx-nn-utils lora: {refusal}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return _INTERRUPTED


def _run(options: Options, has_budget: bool) -> int:
    if options.batch_size % (ranks := mx.distributed.init().size()):
        raise Refusal(f"--batch-size {options.batch_size} must be a multiple of the {ranks} ranks.")
    optimizer = models.make_optimizer(options)
    files = data.read_files(options)
    rprint(f"Loading {options.model}", flush=True)
    model, tokenizer = models.load_lazily(options)
    sets = data.tokenize(files, tokenizer, options)
    (models.make_trainable if options.train else models.add_saved_adapters)(model, options)
    saver = memory.Saver(model)
    if options.train and not _train(model, optimizer, saver, sets, options):
        return _INTERRUPTED
    if not options.train:
        np.random.seed(options.seed)
        saver.apply(memory.Savings(slices=int(has_budget), chunks=1))
    if options.test:
        loss = mean_loss(model, saver.loss, sets["test"], options.test_batches, options)
        rprint(f"Test loss {loss:.3f}, Test ppl {math.exp(min(loss, 700)):.3f}.")
    return 0


def _train(
    model: Any,
    optimizer: Optimizer,
    saver: memory.Saver,
    sets: dict[str, data.Tokenized],
    options: Options,
) -> bool:
    if options.update_in_backward and options.master_weights and has_float16(model):
        raise Refusal(
            "--update-in-backward cannot go with --master-weights on a float16 model. Convert the "
            "model to bfloat16, or leave one out."
        )
    settings = outputs.settings_of(options, [sets["train"].checksum, sets["valid"].checksum])
    saved = outputs.saved_progress(model, options, settings)
    outputs.make_folder(options)
    print_trainable_parameters(model)
    longest = max(sets["train"].longest, sets["valid"].longest)
    length = min(1 + _PADDING * math.ceil(longest / _PADDING), options.max_seq_length)
    # Other slices would draw other dropout, so a resumed run keeps them with its budget.
    kept = saved.get("savings") if saved.get("budget") == options.memory_budget else None
    step, savings = memory.fitted_step(model, optimizer, saver, length, options, kept)
    rprint(f"Memory budget: {in_mib(options.memory_budget)}. {saver.describe()}", flush=True)
    if options.grad_checkpoint:
        rprint("--grad-checkpoint is not needed: the budget decides what is recomputed.")
    if saved:
        try:
            step.load(outputs.run_folder(options))
        except ValueError as error:
            raise Refusal(f"Cannot --resume: {error}") from None
        rprint(f"Going on after iteration {saved['iteration']} of {options.iters}.")
    progress = {"iteration": 0, "tokens": 0, **saved, "settings": settings}
    progress |= {"savings": savings, "budget": options.memory_budget}
    return Loop(model, optimizer, step, saver.loss, sets, options, progress).run()
