"""One trunk, many losses."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx

from .. import trees
from .._mlx.handles import alias, node_id
from .._mlx.nodes import Arrays, own_node, pull_back
from .._mlx.order import after, memory_barrier
from ..engine.region import Region
from ..engine.rules import Call, connect
from ..engine.tape import Tape
from ..precision import as_scalar, float64_safe, is_float, stop_gradient, total, zeros_like


class CutPoint:
    """Splits a loss function at ``x``, so that heads are differentiated one at a time.

    The trunk that made ``x`` runs once forward and once backward. Use it inside the function that
    ``value_and_grad`` differentiates.

    Args:
        x: The trunk's output: a floating-point array, or a tree of them.

    Example:
        >>> def loss(w):
        ...     cut = CutPoint(3 * w)
        ...     cut.backward(lambda h: h**2)
        ...     cut.backward(lambda h: 5 * h)
        ...     return cut.continue_backward()
        >>> mx.grad(loss)(mx.array(1.0)).item()
        33.0
    """

    def __init__(self, x: Any) -> None:
        leaves = trees.leaves(x)
        if not leaves or not all(map(is_float, leaves)):
            found = [getattr(leaf, "dtype", type(leaf).__name__) for leaf in leaves]
            raise TypeError(f"[CutPoint] x must be a floating-point array, but holds {found}.")
        # A node of its own tells the cut from other uses of x.
        self._x = trees.map_leaves(own_node, x)
        self.zero_grad()

    def tensor(self) -> Any:
        """Give ``x``, cut off from the trunk."""
        return trees.map_leaves(stop_gradient, self._x)

    def zero_grad(self) -> None:
        """Forget the losses and gradients so far."""
        self._heads: list[Call] = []
        self._last_gradient: Arrays = []

    def backward(self, loss_fn: Callable[[Any], mx.array], params: Any = None) -> Any:
        """Differentiate one loss at the cut, and add that gradient to the running sum.

        Args:
            loss_fn: Takes the value at the cut and gives a scalar.
            params: As for :func:`remat`.

        Returns:
            This loss's gradient with respect to ``x``. It costs nothing unless it is used.
        """
        args = (trees.map_leaves(alias, self._x),)
        with Tape(after=self._heads[-1].outputs if self._heads else None) as tape:
            tape.record(Region(partial(_scalar_loss, loss_fn), args, params=params))
        (head,) = tape.calls
        wait_for = memory_barrier([head.outputs[0], *self._last_gradient])
        self._last_gradient = self._gradient_at_cut(head, wait_for)
        self._heads.append(head)
        return trees.with_leaves(self._x, map(alias, self._last_gradient))

    def continue_backward(self, gradients: Any = None) -> mx.array:
        """Give the total loss, as a scalar to return, scale or add to other terms.

        Its gradient sends the running sum through the trunk, and gives the heads' parameters their
        own gradients.

        Args:
            gradients: What to send through the trunk instead of the sum, shaped like ``x``.
        """
        if not self._heads:
            raise RuntimeError("[CutPoint] There is no loss yet. Call backward(loss_fn) first.")
        calls = self._heads
        if gradients is not None:
            calls = [head._replace(inputs=self._cut_off(head.inputs)) for head in calls]
            calls.append(self._gradient_term(gradients))
        outputs = iter(connect(calls))
        by_call = [[next(outputs) for _ in call.outputs] for call in calls]
        return total([made[0] for made in by_call])

    def _cut_off(self, arrays: Arrays) -> Arrays:
        cut = set(map(node_id, trees.leaves(self._x)))
        return [stop_gradient(a) if node_id(a) in cut else a for a in arrays]

    def _gradient_at_cut(self, head: Call, wait_for: mx.array) -> Arrays:
        cut = {node_id(x): zeros_like(x) for x in trees.leaves(self._x)}
        targets = [k for k, array in enumerate(head.inputs) if node_id(array) in cut]
        if targets:
            inputs = [after(array, wait_for) for array in self._cut_off(head.inputs)]
            gradients = pull_back(head.fn, inputs, targets, {0: mx.array(1.0)})
            cut.update(zip((node_id(head.inputs[k]) for k in targets), gradients, strict=True))
        return list(cut.values())

    def _gradient_term(self, gradients: Any) -> Call:
        """Make a term whose value is 0 and whose gradient at the cut is ``gradients``."""
        who = f"[CutPoint] x and gradients{_HINT}"
        matched = trees.zip_map(_matching_gradient, [self._x, gradients], who)
        zero = zeros_like(self._heads[0].outputs[0])
        inputs = trees.leaves(self._x) + trees.leaves(matched)
        return Call(_inner_product, inputs, [zero])


_HINT = " (combine a list of them first, with sum or nonzero_mean)"


def _scalar_loss(loss_fn: Callable[[Any], Any], x: Any) -> mx.array:
    loss = loss_fn(x)
    if not is_float(loss) or loss.size != 1:
        found = f"{loss.dtype} {loss.shape}" if isinstance(loss, mx.array) else type(loss).__name__
        raise ValueError(
            f"[CutPoint] loss_fn must return a floating-point scalar array, but gave {found}. "
            "Reduce it with sum() or mean()."
        )
    return own_node(as_scalar(loss))


@float64_safe
def _matching_gradient(path: str, pair: list[Any]) -> mx.array:
    x, gradient = pair
    if not isinstance(gradient, mx.array) or gradient.shape != x.shape:
        found = gradient.shape if isinstance(gradient, mx.array) else type(gradient).__name__
        raise ValueError(
            f"[CutPoint] {trees.join('gradients', path).rstrip('.')} must be an array of shape "
            f"{x.shape}{_HINT}, but is {found}."
        )
    return stop_gradient(gradient.astype(x.dtype))


@float64_safe
def _inner_product(arrays: Arrays) -> Arrays:
    half = len(arrays) // 2
    return [total([(x * g).sum() for x, g in zip(arrays[:half], arrays[half:], strict=True)])]
