"""Showing a run's progress, and handing it to its metrics file and to mlx-lm's callbacks."""

import math
from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx_lm.tuner.callbacks import TrainingCallback, get_reporting_callbacks
from tqdm import tqdm

from ..training.evaluation import EvalResult
from ..training.step import StepResult
from .errors import refusing
from .options import Options


class Reports:
    """Adds the updates up between two reports. Only the first rank shows or sends anything.

    Attributes:
        tokens: The targets that have been trained on.
    """

    def __init__(
        self, options: Options, done: int, tokens: int, record: Callable[[dict[str, Any]], None]
    ) -> None:
        self._record = record
        self._is_first = mx.distributed.init().rank() == 0
        self._callback = _callback(options) if self._is_first else TrainingCallback()
        self._bar = tqdm(
            total=options.iters, initial=done, leave=False, disable=None if self._is_first else True
        )
        self._results: list[StepResult] = []
        self._seconds, self._peak, self._since = 0.0, 0, done
        self.tokens = self._reported_tokens = tokens

    def say(self, text: str) -> None:
        """Print a line above the bar."""
        if self._is_first:
            with tqdm.external_write_mode():
                print(text, flush=True)

    def note(self, iteration: int, result: StepResult, tokens: int, seconds: float) -> None:
        """Count one update."""
        self._results.append(result)
        self._seconds += seconds
        self._peak = max(self._peak, mx.get_peak_memory())
        self.tokens += tokens
        self._bar.set_postfix_str(f"loss {float(result.loss):.3f}", refresh=False)
        self._bar.update(iteration - self._bar.n)

    def trained(self, iteration: int, learning_rate: float) -> None:
        """Report the updates since the last report, if there are any."""
        if not self._results:
            return
        counted = [result for result in self._results if result.weight]
        names = list(_shown(counted[0].metrics)) if counted else []
        others = {name: _mean([r.metrics[name] for r in counted]) for name in names}
        info = {
            "iteration": iteration,
            "train_loss": _mean([result.loss for result in counted]),
            "learning_rate": learning_rate,
            "iterations_per_second": (iteration - self._since) / self._seconds,
            "tokens_per_second": (self.tokens - self._reported_tokens) / self._seconds,
            "trained_tokens": self.tokens,
            "peak_memory": self._peak / 1e9,
            "grad_norm": _mean([result.grad_norm for result in counted if not result.skipped]),
            **{f"train_{name}": value for name, value in others.items()},
        }
        skipped = sum(result.skipped for result in self._results)
        self.say(
            f"Iter {iteration}: train loss {info['train_loss']:.3f}{worded(others)}, learning rate "
            f"{learning_rate:.3g}, {info['tokens_per_second']:,.1f} tokens/s, peak memory "
            f"{info['peak_memory']:.3f} GB" + (f", {skipped} update(s) skipped" if skipped else "")
        )
        self._record(info)
        self._callback.on_train_loss_report(info)
        self._results, self._seconds, self._since = [], 0.0, iteration
        self._reported_tokens = self.tokens

    def validated(self, iteration: int, done: int, result: EvalResult, seconds: float) -> None:
        """Report a validation at ``iteration``, which came after ``done`` batches."""
        self._peak = max(self._peak, mx.get_peak_memory())
        loss, others = float(result.loss), _shown(result.metrics)
        self.say(f"Iter {iteration}: val loss {loss:.3f}{worded(others)}, in {seconds:.1f} s")
        info = {"iteration": iteration, "val_loss": loss, "val_time": seconds}
        info |= {f"val_{name}": value for name, value in others.items()}
        self._record(info)
        self._callback.on_val_loss_report(info | {"iteration": done})

    def close(self) -> None:
        """Take the bar away."""
        self._bar.close()


def worded(metrics: dict[str, Any]) -> str:
    """Word an objective's metrics, each after a comma."""
    return "".join(f", {name.replace('_', ' ')} {x:.3f}" for name, x in _shown(metrics).items())


def _shown(metrics: dict[str, Any]) -> dict[str, float]:
    return {name: float(value) for name, value in metrics.items() if name != "tokens"}


def _mean(values: list[mx.array]) -> float:
    return sum(map(float, values)) / len(values) if values else math.nan


def _callback(options: Options) -> Any:
    where = options.report_to, options.project_name, options.adapter_path
    config: Any = vars(options)
    with refusing(f"Cannot --report-to {options.report_to}", ImportError, ValueError):
        found = get_reporting_callbacks(*where, config)
    return found or TrainingCallback()
