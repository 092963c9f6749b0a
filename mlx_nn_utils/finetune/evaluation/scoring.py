"""The loss and the metrics of a run's weights on held-out rows."""

import gc
import math
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import Error
from ..events import note, warn
from ..fit import Inference, RowSizes, fit_inference
from ..model.vocabulary import require_known_tokens
from ..objectives import Objective, Rollouts
from ..objectives.rollouts import Passes
from ..ranks import rank_count

if TYPE_CHECKING:
    from ..run import Run


def score(run: "Run", objective: Objective, split: str) -> dict[str, float]:
    """Give the mean loss and metrics of ``run``."""
    prepare(run, objective, split)
    return measure(fitted(run, objective, split), objective, split)


def prepare(run: "Run", objective: Objective, split: str) -> None:
    """Show the objective the model that the run started from, if its loss refers to that."""
    if run.has_other_base:
        warn(f"{run.config.model} has other weights than the run was trained on.")
    if not objective.has_reference:
        return
    if (file := run.config.resume_adapter_file) and not Path(file).exists():
        note(f"The reference is the base model, since {file}, where the run started, is gone.")
        file = None
    start = fitted(run.with_weights(file), objective, split)
    objective.prepare(start.model, start.loss, is_start=True)


def fitted(run: "Run", objective: Objective, split: str, generated: int = 0) -> Inference:
    """Read a run's model, with room for rows that generate up to ``generated`` tokens in all."""
    gc.collect()  # The model before must be gone.
    require_known_tokens(run.load_lazily(), objective.tokenizer, [objective.sets[split]])
    inference = fit_inference(run.load_lazily, row_sizes(objective, split, generated), run.config)
    objective.rows_at_once = inference.rows * rank_count()
    if isinstance(objective, Rollouts):
        objective.passes = Passes(inference.generating, inference.prefill)
    return inference


def row_sizes(objective: Objective, split: str, generated: int = 0) -> RowSizes:
    """Give the sizes of a split's rows."""
    if isinstance(objective, Rollouts):
        generated = objective.longest(split)
    return RowSizes(objective.sets[split].sequences, objective.longest(split), generated)


def measure(inference: Inference, objective: Objective, split: str) -> dict[str, float]:
    """Give the means, or raise if they mean nothing."""
    means = objective.measure(inference.model, inference.loss, split)
    if not math.isfinite(means[objective.criterion.name]):
        raise Error(
            f"The loss on the {split} rows is {means['loss']}. The weights have diverged, or "
            "overflow in float16. Train with a lower --learning-rate, or pass --dtype float32."
        )
    return means
