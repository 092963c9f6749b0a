"""The training loop."""

import math
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial, reduce
from operator import add
from typing import Any

import mlx.core as mx
from mlx.optimizers import Optimizer

from .._mlx.limits import short_of_the_limit
from ..lm.losses import NextTokenLoss
from ..training.evaluation import EvalResult, make_eval_step
from ..training.step import TrainStep
from .errors import Error
from .models import trained_checksum
from .objectives.base import Objective
from .options import Options
from .outputs import Outputs, Progress
from .ranks import on_any_rank
from .reports import Reports


@short_of_the_limit()
def evaluate(
    model: Any, head: NextTokenLoss, objective: Objective, split: str, count: int
) -> EvalResult:
    """Give the means over so many batches, or over all for -1."""
    step = make_eval_step(model, partial(objective.loss, head), compile=False)
    results = (step(*objective.collate(split, [each])) for each in objective.held_out(split, count))
    return reduce(add, results)


@dataclass
class Loop:
    """One run.

    Attributes:
        progress: Of its keys, ``iteration`` is that of the last update, and ``saved_at`` the one
            that the last save came after. They differ within an accumulation.
    """

    model: Any
    optimizer: Optimizer
    step: TrainStep
    head: NextTokenLoss
    objective: Objective
    options: Options
    progress: Progress

    def run(self, outputs: Outputs) -> bool:
        """Train, and save. Tell whether the run came to its end."""
        options, progress = self.options, self.progress
        self._outputs, self._ways = outputs, list[Any]()
        self._reports = Reports(options, progress["iteration"], progress["tokens"], outputs.record)
        with closing(self._reports), _stop_requests() as requests:
            outputs.begin(progress["saved_at"])
            if progress["iteration"]:  # The last run may have died before it wrote its adapters.
                self._save(progress["saved_at"], is_early=progress.get("is_early", False))
            return self._train(requests)

    def _train(self, requests: list[int]) -> bool:
        options, pending = self.options, list[Any]()
        done, seen = self.progress["iteration"], self.progress["saved_at"]
        for iteration, batch in zip(
            range(1, options.iters + 1), self.objective.batches(), strict=False
        ):
            is_due = iteration in (1, options.iters) or not iteration % options.steps_per_eval
            # To be a candidate for the best, the last update must come before its validation.
            validates_after = options.keep_best and iteration == options.iters
            if is_due and (iteration == 1 or not validates_after):
                self._validate(iteration, is_replay=iteration <= seen)
            if iteration <= done:
                continue
            if self.progress.get("misses", 0) >= (options.patience or math.inf):
                self._reports.say(f"Stopping early: no lower val loss in {options.patience} tries.")
                self._report(iteration - 1)
                self._save(iteration, is_early=True)
                return True
            pending.append(batch)
            if len(pending) == options.grad_accumulation_steps:
                self._update(iteration, pending)
                pending = []
            must_stop = iteration < options.iters and on_any_rank(bool(requests))
            is_last = must_stop or iteration == options.iters
            if is_last or not iteration % options.steps_per_report:
                self._report(iteration)
            if validates_after:
                self._validate(iteration, is_replay=False, is_final=True)
            if is_last or not iteration % options.save_every:
                self._save(iteration)
            if must_stop:
                self._reports.say("Stopped. Add --resume to the same command to go on.")
                return False
        return True

    def _validate(self, iteration: int, is_replay: bool, is_final: bool = False) -> None:
        count, progress = self.options.val_batches, self.progress
        if not (len(self.objective.sets["valid"]) and count):
            return
        if is_replay:  # mlx-lm shuffles with the generator that also orders the training data.
            next(self.objective.held_out("valid", count))
            return
        began = time.perf_counter()
        result = evaluate(self.model, self.head, self.objective, "valid", count)
        done = iteration if is_final else iteration - 1
        self._reports.validated(iteration, done, result, time.perf_counter() - began)
        if float(result.loss) < progress.get("best_loss", math.inf):
            progress |= {"best_loss": float(result.loss), "misses": 0}
            if self.options.keep_best:
                self._outputs.keep_best(self.model)
                self._reports.say(f"The best so far: the weights of iteration {done}.")
        elif progress.get("validated") != progress["iteration"]:  # The same weights miss only once.
            progress["misses"] = progress.get("misses", 0) + 1
        progress["validated"] = progress["iteration"]

    def _update(self, iteration: int, batches: list[Any]) -> None:
        began = time.perf_counter()
        result = self.step(*self.objective.collate("train", batches))
        if mx.get_cache_memory() > self.options.clear_cache_threshold > 0:
            mx.clear_cache()
        tokens = self.objective.tokens_in(result)
        self._reports.note(iteration, result, tokens, time.perf_counter() - began)
        self.progress |= {"iteration": iteration, "tokens": self._reports.tokens}
        if self.step.plan and self.step.plan.ways not in self._ways:
            self._ways.append(self.step.plan.ways)
            self._reports.say(str(self.step.plan))

    def _report(self, iteration: int) -> None:
        self._reports.trained(iteration, float(self.optimizer.learning_rate))

    @short_of_the_limit()
    def _save(self, iteration: int, is_early: bool = False) -> None:
        options, progress = self.options, self.progress
        is_final = iteration == options.iters or is_early
        if is_final and progress.get("untrained") == trained_checksum(self.model):
            raise Error(
                "No update changed a weight, so the result is not saved. Check the learning rate, "
                "and any skipped updates above. 16-bit weights may need --master-weights."
            )
        progress |= {"saved_at": iteration, "is_early": is_early}
        number = None if is_early or iteration % options.save_every else iteration
        self._outputs.save(self.step, self.model, progress, number)
        done = progress["iteration"]
        self._reports.say(f"Saved the weights of iteration {done} to {options.adapter_path}.")


@contextmanager
def _stop_requests() -> Iterator[list[int]]:
    """Note a first Ctrl-C or request to terminate. A second one acts."""
    requests: list[int] = []

    def note(number: int, _: Any) -> None:
        if requests:
            raise KeyboardInterrupt
        requests.append(number)

    with ExitStack() as undo:
        for number in (signal.SIGINT, signal.SIGTERM):
            undo.callback(signal.signal, number, signal.signal(number, note))
        yield requests
