"""One call of a function, recorded so that it can be run again on other arrays."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import mlx.core as mx

from .. import trees
from ..handles import alias, node_id, overwrite
from ..precision import is_float
from ..state.kinds import Opaque
from ..state.snapshot import Snapshot
from .nodes import Arrays, after, watched

_PLAIN = nullcontext()


class Recording(Opaque):
    """A call, seen as a pure function from the arrays it uses to the arrays it makes.

    The first run is the real one, with all its side effects. Its outputs are cut off from its
    inputs' gradients, until the tape connects them. An array that no snapshot can find is not cut
    off, so its gradient flows as in a plain call.

    Attributes:
        snapshot: The state before the call.
        inputs: The arrays that the call used.
        outputs: The floating-point arrays that it returned or left in the state.
    """

    def __init__(
        self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], params: Any
    ) -> None:
        self._fn, self._args, self._kwargs = fn, args, kwargs
        self._stream = mx.default_stream(mx.default_device())
        self._used: list[int] = []
        self.snapshot = Snapshot(args, kwargs, params, fn)
        self.inputs: Arrays = []
        self.outputs: Arrays = []

    def run(
        self, around: AbstractContextManager[Any] = _PLAIN, token: mx.array | None = None
    ) -> tuple[Any, Arrays]:
        """Make the real call, inside ``around``. Its arguments wait for ``token``.

        Returns:
            The result, and every handle through which the caller may see an output.
        """
        values = self.snapshot.values
        stand_ins, witnesses = zip(*map(watched, self._held_back(token)), strict=True)
        originals = dict(zip(map(node_id, stand_ins), values, strict=True))
        result = None
        try:
            self.snapshot.point(stand_ins)
            with around:
                result = self._fn(*self._args, **self._kwargs)
        finally:
            handles = self._handles(result)
            self.outputs = _outputs_among(handles, originals)
            repoint(handles, originals)
        del stand_ins
        self.snapshot.forget_idle_generators()
        self._used = [i for i, witness in enumerate(witnesses) if witness() is not None]
        self.inputs = [values[i] for i in self._used]
        return result, handles

    def replay(self, inputs: Arrays, around: AbstractContextManager[Any] = _PLAIN) -> Arrays:
        """Run the call again on ``inputs``, in the state of the first run, and leave no trace."""
        values = list(self.snapshot.values)
        for i, array in zip(self._used, inputs, strict=True):
            values[i] = array
        with self.snapshot.rewound(values), mx.stream(self._stream):
            with around:
                result = self._fn(*self._args, **self._kwargs)
            outputs = _outputs_among(self._handles(result), dict.fromkeys(map(node_id, values)))
        require_alike(self.outputs, outputs)
        return outputs

    def _held_back(self, token: mx.array | None) -> Arrays:
        if token is None:
            return self.snapshot.values
        passed = set(map(id, trees.leaves(self._args)))
        pairs = zip(self.snapshot.arrays, self.snapshot.values, strict=True)
        return [after(value, token) if id(array) in passed else value for array, value in pairs]

    def _handles(self, result: Any) -> Arrays:
        return self.snapshot.new_arrays(result) + self.snapshot.arrays


def _outputs_among(handles: Arrays, inputs: dict[int, Any]) -> Arrays:
    """Pick the floating-point nodes that are not ``inputs``, each once."""
    made = {node: h for h in handles if (node := node_id(h)) not in inputs and is_float(h)}
    return [alias(handle) for handle in made.values()]


def repoint(handles: Arrays, replacements: dict[int, mx.array]) -> None:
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
