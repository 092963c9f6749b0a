"""Adding a run's updates up into events."""

import math

import mlx.core as mx

from ..training.step import StepResult
from .events import Sampled, Trained, Updated, Validated, emit, note
from .fit import Training
from .objectives import Objective
from .run import TrainState


class Reports:
    """Keeps the results since the last report, and the peak memory."""

    def __init__(self, training: Training, objective: Objective, state: TrainState) -> None:
        self._training, self._objective, self._state = training, objective, state
        self._results: list[StepResult] = []
        self._plans: list[dict[str, str]] = []
        self._seconds, self._tokens, self._peak, self._since = 0.0, 0, 0, max(state.iteration, 0)

    def note_peak(self) -> None:
        """Keep the peak so far, since a step may reset MLX's."""
        self._peak = max(self._peak, mx.get_peak_memory())

    def updated(self, iteration: int, result: StepResult, seconds: float) -> None:
        """Count one update, and show its plan if that is new."""
        tokens, plan = self._objective.tokens_in(result), self._training.step.plan
        self._results.append(result)
        self._seconds, self._tokens = self._seconds + seconds, self._tokens + tokens
        self._state.tokens += tokens
        self.note_peak()
        epoch = self._state.updates / self._objective.updates_per_epoch
        emit(Updated(iteration, epoch, float(result.loss), tokens, seconds))
        if plan and plan.ways and plan.ways not in self._plans:
            self._plans.append(plan.ways)
            note(str(plan))

    def trained(self, iteration: int) -> None:
        """Report the updates since the last report, if there are any."""
        if not self._results:
            return
        counted = [result for result in self._results if result.weight]
        names = counted[0].metrics if counted else {}
        means = {name: _mean([result.metrics[name] for result in counted]) for name in names}
        shown = self._objective.shown(means) if counted else {}
        further, samples = self._objective.report()
        metrics = {
            "train_loss": _mean([result.loss for result in counted]),
            "learning_rate": float(self._training.optimizer.learning_rate),
            "iterations_per_second": (iteration - self._since) / self._seconds,
            "tokens_per_second": self._tokens / self._seconds,
            "trained_tokens": self._state.tokens,
            "peak_memory": self._peak / 1e9,
            "grad_norm": _mean([result.grad_norm for result in counted if not result.skipped]),
            **{f"train_{name}": value for name, value in (shown | further).items()},
        }
        skipped = sum(result.skipped for result in self._results)
        self._results, self._seconds, self._tokens, self._since = [], 0.0, 0, iteration
        emit(Trained(iteration, metrics, skipped))
        if samples:
            emit(Sampled(iteration, samples))

    def validated(self, iteration: int, means: dict[str, float], seconds: float) -> None:
        """Report a validation."""
        self.note_peak()
        metrics = {f"val_{name}": value for name, value in means.items()}
        emit(Validated(iteration, metrics | {"val_time": seconds}))


def _mean(values: list[mx.array]) -> float:
    return sum(map(float, values)) / len(values) if values else math.nan
