"""Adam and AdamW on quantized moments. See Note [8-bit state] and Note [Pieces]."""

from typing import Any

import mlx.core as mx
from mlx.optimizers import Adam, AdamW
from mlx.utils import tree_map_with_path

from ..precision import float64_safe, is_float, is_half, widen
from . import quantization as q
from .pieces import cut, join, piece_shapes, together

Arrays = dict[str, mx.array]


class Adam8bit(Adam):
    """MLX's ``Adam``, with the same arguments, and state of 8 bits for each moment.

    State takes 2.125 bytes a weight. A 16-bit weight has one more byte, which carries what rounding
    lost, so that small updates add up without master weights. Weights keep their dtype.
    """

    def init_single(self, parameter: mx.array, state: dict[str, Any]) -> None:
        state["pieces"] = [_zeros(s, is_half(parameter)) for s in piece_shapes(parameter.shape)]

    def apply_gradients(self, gradients: dict[str, Any], parameters: dict[str, Any]) -> Any:
        if not self._initialized:
            self.init(gradients)
        tree_map_with_path(self._check, gradients, parameters, self.state)
        return super().apply_gradients(gradients, parameters)

    @float64_safe
    def apply_single(self, gradient: mx.array, parameter: mx.array, state: dict[str, Any]) -> Any:
        if not parameter.size:
            return parameter
        settings, weights, pieces = self._settings(), [], []
        for g, weight, old in zip(cut(gradient), cut(parameter), state["pieces"], strict=True):
            new = together(_update(g, weight, old, settings))
            weights.append(new.pop("weight"))
            pieces.append(new)
        for old, new in zip(state["pieces"], pieces, strict=True):
            old.update(new)  # New containers would have a step search for its state again.
        return join(weights, parameter.shape)

    def _settings(self) -> Arrays:
        """Give this step's numbers as arrays, so that a change of them compiles nothing."""
        (b1, b2), rate = self.betas, self.learning_rate.astype(mx.float32)
        numbers = {"b1": b1, "b2": b2, "1-b1": 1 - b1, "1-b2": 1 - b2, "eps": self.eps}
        return {name: mx.array(x, mx.float32) for name, x in numbers.items()} | {
            "rate": rate / (1 - b1**self.step) if self.bias_correction else rate,
            "correction": mx.rsqrt(1 - b2**self.step) if self.bias_correction else mx.array(1.0),
            "decay": rate * getattr(self, "weight_decay", 0.0),
            "dither": q.dither_at(self.step),
        }

    def _check(self, path: str, gradient: mx.array, weight: mx.array, state: Any) -> None:
        """Refuse a weight before any state has changed."""
        start = f"[{type(self).__name__}] {path}"
        if not is_float(weight) or weight.dtype == mx.complex64:
            raise TypeError(
                f"{start} is {weight.dtype}, but only real floating-point weights can be updated. "
                "Freeze it, or give it to another optimizer with MultiOptimizer."
            )
        if gradient.shape != weight.shape:
            raise ValueError(
                f"{start} has the shape {weight.shape}, but its gradient has {gradient.shape}. "
                "Pass the gradients of this model."
            )
        if [piece["m"].shape for piece in state.get("pieces", [])] != piece_shapes(weight.shape):
            raise ValueError(
                f"{start} has state that another optimizer made, or that is not for the shape "
                f"{weight.shape}. Make a new optimizer, or load state that this kind saved."
            )


class AdamW8bit(Adam8bit, AdamW):
    """MLX's ``AdamW``, with the same arguments, and the state of :class:`Adam8bit`.

    Example:
        >>> import mlx.nn as nn
        >>> from mlx.utils import tree_flatten
        >>> model = nn.Linear(256, 256, bias=False)
        >>> model.set_dtype(mx.bfloat16)
        >>> optimizer = AdamW8bit(1e-5, weight_decay=0.1)
        >>> optimizer.init(model.trainable_parameters())
        >>> sum(x.nbytes for _, x in tree_flatten(optimizer.state["weight"])) / model.weight.size
        3.125
    """


def _zeros(shape: tuple[int, int], has_carry: bool) -> Arrays:
    levels = {"m": mx.int8, "v": mx.uint8} | ({"carry": mx.int8} if has_carry else {})
    scales = {name: mx.zeros((shape[0], 1)) for name in ("m_scale", "v_scale")}
    return {name: mx.zeros(shape, dtype) for name, dtype in levels.items()} | scales


@mx.compile
def _update(gradient: mx.array, weight: mx.array, old: Arrays, s: Arrays) -> Arrays:
    """Give the new weight and state of one piece."""
    g, new = gradient.astype(mx.float32), {}
    root = q.dequantize_positive(old["v"], old["v_scale"])
    m = q.dequantize_signed(old["m"], old["m_scale"]) * (root + s["eps"])
    m = s["b1"] * m + s["1-b1"] * g
    root = mx.sqrt(s["b2"] * mx.square(root) + s["1-b2"] * mx.square(g))
    new["m"], new["m_scale"] = q.quantize_signed(m / (root + s["eps"]), s["dither"])
    new["v"], new["v_scale"] = q.quantize_positive(root, s["dither"])
    exact = (
        q.add_carry(weight, old["carry"]) if is_half(weight) and "carry" in old else widen(weight)
    )
    exact = exact - (s["decay"] * exact + s["rate"] * m / (root * s["correction"] + s["eps"]))
    if is_half(weight):
        exact, new["carry"] = q.split_carry(exact, weight.dtype, s["dither"])
    return new | {"weight": exact}
