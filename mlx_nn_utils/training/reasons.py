"""Why an update is left out."""

from typing import NamedTuple

import mlx.core as mx

from ..modules.ties import Weights


class Reason(NamedTuple):
    """A topic to warn of once, and what to say."""

    topic: str
    text: str


NO_WEIGHT = Reason("no weight", "the weight, loss_fn's second value, was 0. Check the masks.")
OVERFLOW = Reason("overflow", "the scaled float16 gradients overflowed. The scale is falling.")
BAD_ELSEWHERE = Reason("bad update", "the update would not be finite on another rank.")


def not_finite(what: str, loss: mx.array) -> Reason:
    """Explain that the loss or the gradient is not finite."""
    return Reason(
        "not finite",
        f"{what} was not finite, at a loss of {float(loss):.4g}. Check the batches for NaN, lower "
        "the learning rate, or train in bfloat16 or float32.",
    )


def bad_update(old: Weights, new: Weights) -> Reason | None:
    """Name a value that has stopped being finite. This empties ``new``, to free each in turn."""
    for name in list(new):
        if not _is_finite(new.pop(name)) and (name not in old or _is_finite(old[name])):
            cause = "Check the learning rate and the optimizer's other settings."
            if name in old and old[name].dtype == mx.float16:
                cause = (
                    "It is float16, in which a small eps such as 1e-8 is 0, and squares overflow. "
                    "Pass master_weights=True, train in bfloat16 or float32, or raise eps to 1e-4."
                )
            text = f"the update would make {name} not finite, although the gradients are. {cause}"
            return Reason("bad update", text)
    return None


def _is_finite(array: mx.array) -> bool:
    return bool(mx.isfinite(array).all())
