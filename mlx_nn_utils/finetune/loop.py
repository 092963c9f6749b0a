"""The training loop. It knows no objective by name.

Note [The last update]
Batches that are left after the last whole accumulation make a smaller update. A longer run would
not make that one, so the checkpoint is saved before it and only the adapters after it. A run that
is resumed, with more iterations or not, then ends on the bits of one that never stopped.
"""

import math
import time
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import mlx.core as mx

from .._mlx.limits import short_of_the_limit
from .config import Config
from .data import Indices
from .errors import Error, ResumableError
from .events import Saved, Working, emit, note
from .fit import Training
from .model import adapters
from .objectives import Key, Objective
from .ranks import on_any_rank
from .reports import Reports
from .run import RunWriter, TrainState, files
from .runtime import stop_requests


@dataclass
class Loop:
    """One run, from where its ``state`` stands."""

    config: Config
    objective: Objective
    state: TrainState
    training: Training
    writer: RunWriter

    def run(self) -> None:
        """Train to the end, or until the patience runs out or a signal comes, and save."""
        try:
            self._run()
        except ResumableError as error:
            state, size = self.state, self.config.grad_accumulation_steps
            if not state.updates:
                raise
            self._reports.trained(state.iteration)
            # See Note [The last update].
            self._save(is_final=False, with_checkpoint=state.updates * size <= state.iteration)
            error.args = (f"{error} The run is saved: mend the function, and add --resume.",)
            raise

    def _run(self) -> None:
        config, state, last = self.config, self.state, self.objective.iterations
        updates = islice(self.objective.updates(), state.updates, None)
        self._begin()
        with stop_requests() as requests:
            while state.iteration < last and not self._is_out_of_patience:
                iteration = state.iteration + 1
                is_whole = not iteration % config.grad_accumulation_steps
                if iteration == last and not is_whole:  # See Note [The last update].
                    self._save_checkpoint()
                if iteration == last or is_whole:
                    self._update(iteration, next(updates))
                state.iteration = iteration
                if iteration == last or not iteration % config.steps_per_report:
                    self._reports.trained(iteration)
                if iteration == last or not iteration % config.steps_per_eval:
                    self._validate()
                is_final = iteration == last or self._is_out_of_patience
                must_stop = not is_final and state.updates and on_any_rank(bool(requests))
                if is_final or must_stop:
                    self._reports.trained(iteration)
                if is_final or must_stop or not iteration % config.save_every:
                    self._save(is_final, with_checkpoint=is_whole or iteration < last)
                if must_stop:
                    note("Stopped. Add --resume to the same command to go on.")
                    raise KeyboardInterrupt
        if state.iteration < last:
            name, is_higher_better = self.objective.criterion
            note(
                f"Stopping early: no {'higher' if is_higher_better else 'lower'} val {name} in "
                f"{config.patience} tries. To go on, raise --patience and add --resume."
            )

    def _begin(self) -> None:
        config, state, start = self.config, self.state, self.config.resume_adapter_file
        self._reports = Reports(self.training, self.objective, state)
        self._loaded = list(adapters.read_trained(Path(start))) if start else []
        self._options = adapters.options_to_save(self.training.model, config)
        self._options |= {"run_date": str(state.date), "resume_adapter_file": state.start_file}
        self.writer.begin(state.iteration)
        if state.updates:  # The last run may have died before it wrote its adapters.
            note(f"Going on after iteration {state.iteration} of {self.objective.iterations}.")
            self._save(is_final=False, with_checkpoint=False)
            is_last = state.iteration == self.objective.iterations
            if state.validated is not None and (
                is_last or not state.iteration % config.steps_per_eval
            ):
                self._validate()  # It has failed, if it is still due.
        elif state.iteration < 0:
            state.iteration = 0
            self._validate()
        emit(Working("Compiling the first step"))

    def _update(self, iteration: int, rows: Indices) -> None:
        began, key = time.perf_counter(), Key("train", self.state.updates)
        batch = self.objective.batch(self.training.model, rows, key)
        self._reports.note_peak()
        result = self.training.step(*batch)
        if mx.get_cache_memory() > self.config.clear_cache_threshold > 0:
            mx.clear_cache()
        self.state.updates += 1
        self._reports.updated(iteration, result, time.perf_counter() - began)

    def _validate(self) -> None:
        state, began = self.state, time.perf_counter()
        if state.validated == state.updates or not self.objective.held_out("valid"):
            return
        means = self.objective.measure(self.training.model, self.training.loss, "valid")
        self._reports.validated(state.iteration, means, time.perf_counter() - began)
        name, is_higher_better = self.objective.criterion
        loss = -means[name] if is_higher_better else means[name]
        if not math.isfinite(loss):
            raise _diverged(loss, state)
        state.validated, state.misses = state.updates, state.misses + 1
        if state.best_loss is None or loss < state.best_loss:
            state.best_loss, state.misses = loss, 0
            if self.config.keep_best:
                self.writer.save_best(self._weights, self._options)
                emit(Saved(self._trained, self.writer.folder / files.BEST, is_best=True))

    @short_of_the_limit()
    def _save(self, is_final: bool, with_checkpoint: bool) -> None:
        state, iteration = self.state, self.state.iteration
        if is_final:
            self.objective.check_result()
        if is_final and state.untrained == adapters.trained_checksum(self.training.model):
            raise Error(
                "No update changed a weight, so the result is not saved. Check the learning rate, "
                "and any skipped updates above."
            )
        if with_checkpoint:
            self._save_checkpoint()
        number = None if iteration % self.config.save_every else iteration
        self.writer.save_adapters(self._weights, self._options, number)
        emit(Saved(self._trained, self.writer.folder))

    @short_of_the_limit()
    def _save_checkpoint(self) -> None:
        self.writer.save_checkpoint(self.training.step, self.state)

    @property
    def _is_out_of_patience(self) -> bool:
        return self.state.misses >= (self.config.patience or math.inf)

    @property
    def _trained(self) -> int:
        """The batches that the weights have learnt from."""
        return min(self.state.updates * self.config.grad_accumulation_steps, self.state.iteration)

    @property
    def _weights(self) -> dict[str, Any]:
        return adapters.weights_to_save(self.training.model, self._loaded)


def _diverged(loss: float, state: TrainState) -> Error:
    if not state.updates:
        return Error(
            f"The val loss is {loss} before any training. The weights are damaged, or overflow in "
            "float16. Get them again, or pass --dtype float32."
        )
    return Error(
        f"The val loss is {loss} after iteration {state.iteration}, so these weights are not "
        "saved; any earlier save stays. Start again with a lower --learning-rate, or with "
        "--max-grad-norm 1."
    )
