"""Why an update is left out, and when that is a fault of the run and not of one batch."""

from typing import NamedTuple

import mlx.core as mx

from ...errors import ErrorWithReason


class StalledError(ErrorWithReason, ValueError):
    """Training cannot go on as it is set up. The reason names the cause and the cure."""

    wording = "[make_train_step] {}"


class Skip(NamedTuple):
    """The reason for leaving out an update, or a part of it."""

    text: str
    is_fault: bool = False
    """Whether the gradients were good, so that the next batch would fare no better."""


NO_WEIGHT = Skip("the weight, loss_fn's second value, was 0. Check the masks.")

_MANY = 10
_MANY_EMPTY = 100
"""Once a run has trained, its masks work, and sparse data may well have ten empty batches."""


def not_finite(what: str, loss: mx.array) -> Skip:
    """Blame the batch."""
    return Skip(
        f"{what} was not finite, at a loss of {float(loss):.4g}. Check the batches for NaN, lower "
        "the learning rate, or train in bfloat16 or float32."
    )


def bad_update(label: str, is_float16: bool = False) -> Skip:
    """Blame the optimizer."""
    cure = "Check the learning rate and the optimizer's other settings."
    if is_float16:
        cure += " It is float16, which ends at 65504; bfloat16 and float32 go further."
    return Skip(f"it would make {label} not finite, although the gradients are. {cure}", True)


def require_progress(skip: Skip, in_a_row: int, has_trained: bool, is_partial: bool) -> None:
    """Raise if a skip is a fault, or one too many."""
    if skip.is_fault:
        what = "A part of the update" if is_partial else "The update"
        raise StalledError(f"{what} was not made, since {skip.text}")
    if in_a_row >= (_MANY_EMPTY if skip == NO_WEIGHT and has_trained else _MANY):
        what = "left some weights out" if is_partial else "were skipped"
        raise StalledError(f"{in_a_row} steps in a row {what}: {skip.text}")
