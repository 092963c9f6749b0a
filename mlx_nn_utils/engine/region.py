"""One call of a function, recorded so that it can be run again on other arrays."""

import warnings
from collections.abc import Callable, Iterable
from contextvars import ContextVar, copy_context
from typing import Any

import mlx.core as mx

from .. import trees
from .._mlx.handles import alias, is_tracing_error, node_id, overwrite
from .._mlx.nodes import Arrays, track_use
from .._mlx.order import after
from .._mlx.probes import require_known_mlx
from ..precision import float64_safe, is_float, is_half, widen
from ..state.boundary import Opaque
from ..state.clocks import watching
from ..state.snapshot import snapshot_of_call
from .rules import Call

innermost: ContextVar[int | None] = ContextVar("innermost", default=None)
"""The id of the region whose function is running."""


class Region(Opaque):
    """A call, seen as a pure function from the arrays it uses to the arrays it makes.

    Note [Stand-ins]
    The first run is the real one, with all its side effects. During it, each handle of the
    snapshot points at a stand-in that passes no gradient, so the backward pass needs none of this
    run's activations. An array that no snapshot finds has no stand-in, so its gradient flows
    through the first run as in a plain call: right, but with no saving.

    Attributes:
        snapshot: The state before the call.
        inputs: The arrays that the call used.
        outputs: The floating-point arrays that it returned or left in the state.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any] | None = None,
        params: Any = None,
    ) -> None:
        require_known_mlx()
        self._fn, self._args, self._kwargs = fn, args, kwargs or {}
        self._stream = mx.default_stream(mx.default_device())
        self._context = copy_context()
        self._used: list[int] = []
        self.snapshot = snapshot_of_call(args, self._kwargs, params, fn)
        self._clocks = list(dict.fromkeys(self.snapshot.unrepeatable))
        self.inputs: Arrays = []
        self.outputs: Arrays = []

    def run(self, wait_for: mx.array | None = None) -> tuple[Any, Arrays]:
        """Make the real call. Its arguments wait for ``wait_for``.

        Returns:
            The result, and every handle through which the caller may see an output.
        """
        values = self.snapshot.values
        stand_ins, witnesses = zip(*map(track_use, self._held_back(wait_for)), strict=True)
        originals = dict(zip(map(node_id, stand_ins), values, strict=True))
        result = None
        try:
            self.snapshot.point(stand_ins)
            with watching(self._clocks):
                result = self._call()
        finally:
            handles = self._handles(result)
            self.outputs = _outputs_among(handles, originals)
            repoint(handles, originals)
        del stand_ins
        self.snapshot.forget_idle_generators()
        self._used = [i for i, witness in enumerate(witnesses) if witness() is not None]
        self.inputs = [values[i] for i in self._used]
        return result, handles

    def as_call(self) -> Call:
        """Give the pure function that the first run has shown."""
        return Call(self.replay, self.inputs, self.outputs)

    def replay(self, inputs: Arrays) -> Arrays:
        """Run the call again on ``inputs``, in the state of the first run, and leave no trace."""
        return self._context.copy().run(self._replay, inputs)

    def _replay(self, inputs: Arrays) -> Arrays:
        values = list(self.snapshot.values)
        for i, array in zip(self._used, inputs, strict=True):
            values[i] = array
        with self.snapshot.rewound(values), mx.stream(self._stream):
            result = self._call()
            outputs = _outputs_among(self._handles(result), dict.fromkeys(map(node_id, values)))
        require_alike(self.outputs, outputs)
        if self._clocks:
            self._require_repeated(inputs, outputs)
        return outputs

    def _require_repeated(self, inputs: Arrays, outputs: Arrays) -> None:
        """The first run read a clock or the like. Only the values show whether that matters."""
        try:
            is_same_call = all(map(_are_close, self.inputs, inputs))
            is_repeated = not is_same_call or all(map(_are_close, self.outputs, outputs))
        except ValueError as error:
            if not is_tracing_error(error):
                raise
            is_repeated = False
        if not is_repeated:
            raise self._clock_error()
        warnings.warn(
            f"[remat] A recomputed function calls {self._clocks[0]}, so each recomputation is "
            "compared with the first run, which is slow and saves no memory. Call it from a "
            "function that is marked with mlx_nn_utils.opaque.",
            stacklevel=1,
        )

    def _clock_error(self) -> RuntimeError:
        return RuntimeError(
            f"[remat] A recomputed function calls {', '.join(self._clocks)}, whose result cannot "
            "be repeated for the backward pass. Get the value outside the function and pass it in. "
            "If it is only logged, call it from a function that is marked with mlx_nn_utils.opaque."
        )

    def _call(self) -> Any:
        outer = innermost.set(id(self))
        try:
            return self._fn(*self._args, **self._kwargs)
        finally:
            innermost.reset(outer)

    def _held_back(self, wait_for: mx.array | None) -> Arrays:
        if wait_for is None:
            return self.snapshot.values
        passed = set(map(id, trees.leaves(self._args)))
        pairs = zip(self.snapshot.arrays, self.snapshot.values, strict=True)
        return [after(value, wait_for) if id(array) in passed else value for array, value in pairs]

    def _handles(self, result: Any) -> Arrays:
        return self.snapshot.new_arrays(result) + self.snapshot.arrays


def _outputs_among(handles: Arrays, inputs: dict[int, Any]) -> Arrays:
    """Pick the floating-point nodes that are not ``inputs``, each once."""
    made = {node: h for h in handles if (node := node_id(h)) not in inputs and is_float(h)}
    return [alias(handle) for handle in made.values()]


@float64_safe
def _are_close(one: mx.array, other: mx.array) -> bool:
    """Under a gradient, a GPU may take another kernel, which rounds otherwise."""
    if not is_float(one) or not one.size:
        return bool(mx.array_equal(one, other))
    size: Any = mx.where(mx.isfinite(one), mx.abs(one), 0).max().item()
    tolerance = (0.02 if is_half(one) else 1e-5) * size
    return bool(mx.allclose(widen(one), widen(other), rtol=0, atol=tolerance, equal_nan=True))


def repoint(handles: Iterable[mx.array], replacements: dict[int, mx.array]) -> None:
    """Point each handle whose node has a replacement at that replacement."""
    for handle in handles:
        if (replacement := replacements.get(node_id(handle))) is not None:
            overwrite(handle, replacement)


def require_alike(first: Arrays, second: Arrays) -> None:
    """Raise unless a recomputation gave arrays of the first run's shapes and dtypes."""
    before, now = ([(a.shape, a.dtype) for a in arrays] for arrays in (first, second))
    if before != now:
        raise replay_error(f"gave the shapes and dtypes {now}, but the first run gave {before}")


def replay_error(symptom: str) -> RuntimeError:
    """Explain a recomputation that went another way than the first run."""
    return RuntimeError(
        f"[remat] The recomputation {symptom}. The function depends on state that cannot be "
        "captured, such as an iterator, a file or the clock. Read that state outside the "
        "function and pass the value in."
    )
