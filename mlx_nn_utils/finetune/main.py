"""The order of a run: all that can be refused comes before the weights are read."""

import gc
import math
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import mlx.core as mx
from mlx_lm.cli_ui import rprint
from mlx_lm.tuner.utils import print_trainable_parameters

from .._mlx.limits import memory_limit, within_working_set
from ..offloading.files import ChangedFileError
from ..offloading.weights import bytes_on_disk
from ..planning.plan import BudgetError, in_mib
from . import dry_run, estimate, memory, models, pretrained, resuming
from .data import files
from .errors import Error
from .events import Event, Noted, listening
from .loop import Loop, evaluate
from .objectives.base import Objective
from .objectives.dpo import Preferences
from .objectives.mlx_lm_batches import MlxLmBatches
from .objectives.sft import Supervised
from .options import Options, complete, parse
from .outputs import Outputs, Progress
from .placements import placements
from .ranks import on_any_rank
from .reports import worded

_INTERRUPTED = 130


def run(argv: Sequence[str]) -> int:
    """Train or test, and give the exit status."""
    try:
        options = parse(argv)
        has_budget = options.memory_budget is not None
        options.memory_budget = options.memory_budget if has_budget else memory.device_budget()
        with listening([_print]), within_working_set(), memory_limit(options.memory_budget):
            return _run(options, has_budget)
    except (Error, BudgetError) as refusal:
        print("mlx-nn-utils lora:", *str(refusal).split("\n"), file=sys.stderr)
        return 2
    except ChangedFileError as error:
        print(f"mlx-nn-utils lora: {error.reason}. Put it back, and add --resume.", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return _INTERRUPTED


def _print(event: Event) -> None:
    if isinstance(event, Noted):
        rprint("Warning: " * event.is_warning + event.text, flush=True)


def _run(options: Options, has_budget: bool) -> int:
    if options.batch_size % (ranks := mx.distributed.init().size()):
        raise Error(f"--batch-size {options.batch_size} must be a multiple of the {ranks} ranks.")
    models.make_optimizer(options)
    saved = resuming.saved_progress(options)
    complete(options, saved.get("settings"))
    models.take_trained_scale(options, saved.get("settings"))
    objective = _objective(options)
    if options.dry_run:
        dry_run.show_data(objective, options)
        if options.train:
            estimate.show(objective, options, saved)
        return 0
    if options.train:
        progress = resuming.starting_progress(options, saved, objective.checksums())
        outputs = Outputs(options)
        loop = _loop(objective, options, progress)
        if not options.resume:
            objective.prepare(loop.model, loop.head, loop.progress)
        if not loop.run(outputs):
            return _INTERRUPTED
        model, head = loop.model, loop.head
    else:
        if objective.has_reference:
            start = {"adapter_path": "", "train": options.resume_adapter_file is not None}
            objective.prepare(*_for_testing(Options(**vars(options) | start), has_budget), {})
            gc.collect()
        model, head = _for_testing(options, has_budget)
    if options.test:
        result = evaluate(model, head, objective, "test", options.test_batches or -1)
        mean = float(result.loss)
        others = worded(result.metrics) or f", Test ppl {math.exp(min(mean, 700)):.3f}"
        rprint(f"Test loss {mean:.3f}{others}.")
    return 0


def _for_testing(options: Options, has_budget: bool) -> tuple[Any, Any]:
    """Give the model and its head."""
    model = models.load_lazily(options)
    pretrained.read_weights(model, options.model, *placements(model, options, {})[0])
    savings = memory.savings_for(model)
    savings.apply((int(has_budget), 1))
    return model, savings.loss


def _objective(options: Options) -> Objective:
    """Check the rows, then tokenize them, and count the batches of the run."""
    supervised = MlxLmBatches if options.mlx_lm_batches else Supervised
    kind = Preferences if options.train_mode == "dpo" else supervised
    sources = files.find(options)
    counts = {s: sum(1 for _ in files.each_row(sources[s], kind.parse)) for s in files.SPLITS}
    is_validated = counts["valid"] and options.val_batches
    if options.train and (options.keep_best or options.patience) and not is_validated:
        raise Error("--keep-best and --patience need validation. Put valid.jsonl into --data.")
    rprint(f"Loading {options.model}", flush=True)
    objective = kind(sources, models.load_its_tokenizer(options), options)
    if options.train:
        if options.epochs:
            updates = math.ceil(round(options.epochs * objective.updates_per_epoch, 6))
            options.iters = max(updates, 1) * options.grad_accumulation_steps
        models.check_schedule(options)
    return objective


def _loop(objective: Objective, options: Options, progress: Progress) -> Loop:
    """Set the run up in the first placement that fits on every rank."""
    model = models.load_lazily(options)
    print_trainable_parameters(model)
    *others, last = placements(model, options, progress)
    for placement in others:
        loop = None
        with suppress(BudgetError):
            loop = _fitted(model, objective, options, progress | placement._asdict())
        if not on_any_rank(loop is None) and loop:
            return loop
        del model, loop  # What does not fit must be freed.
        gc.collect()
        model = models.load_lazily(options)
    return _fitted(model, objective, options, progress | last._asdict())


def _fitted(model: Any, objective: Objective, options: Options, progress: Progress) -> Loop:
    optimizer = models.make_optimizer(options)
    base = pretrained.read_weights(model, options.model, progress["dtype"], progress["is_on_disk"])
    if not options.resume:
        progress |= {"base": base, "untrained": models.trained_checksum(model)}
        progress["needs_masters"] = models.needs_masters(model, options)
    if progress.get("needs_masters") and not options.master_weights:
        rprint("Using --master-weights: in float16, the optimizer's epsilon would vanish.")
        options.master_weights = True
    # Other slices would draw other dropout, so a resumed run keeps them with its budget.
    kept = progress.get("savings") if progress.get("budget") == options.memory_budget else None
    savings = memory.savings_for(model)
    step, saving = memory.fitted_step(model, optimizer, savings, objective, options, kept)
    if progress["is_on_disk"]:
        memory.keep_what_fits(model, step, objective, options)
        step, saving = memory.fitted_step(model, optimizer, savings, objective, options, saving)
        rprint(memory.worded_disk(bytes_on_disk(model), mx.get_active_memory()))
    if options.dtype == "auto" and progress["dtype"] == "float32":
        rprint("Computing in float32, which is faster on a CPU. --dtype stored saves memory.")
    rprint(f"Memory budget: {in_mib(options.memory_budget)}. {savings}", flush=True)
    if saving.in_backward:
        rprint("Updating each block in the backward pass, so that the gradients fit.")
    if options.grad_checkpoint:
        rprint("--grad-checkpoint is not needed: the budget decides what is recomputed.")
    if options.resume:
        if has_same_base := progress.setdefault("base", base) == base:
            objective.prepare(model, savings.loss, progress)
        resuming.load_run(step, options, has_same_base)
        rprint(f"Going on after iteration {progress['iteration']} of {options.iters}.")
    progress |= {"savings": saving, "budget": options.memory_budget}
    return Loop(model, optimizer, step, savings.loss, objective, options, progress)
