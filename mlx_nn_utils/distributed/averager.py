"""The tuned way to average gradients."""

from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

import mlx.core as mx

from .. import trees
from .._mlx.bits import layout
from .._mlx.handles import is_tracing_error
from ..precision import is_float
from ..rows import require_count
from ..state.boundary import Opaque
from . import streams
from .agreement import agree
from .buckets import Bucket, fill_buckets, reduce_buckets
from .scaling import Weight, checked_weight, equal_mean, weighted_mean

_WIRES = (None, mx.float16, mx.bfloat16, mx.float32)
_MAX_PLANS = 64
_MIB = 1024**2


class Deferred(dict[str, mx.array]):
    """A step's gradients, yet to be computed.

    An averager takes them out, to reduce them in place, and leaves its reductions to ``wait``.
    """

    def __init__(self, gradients: dict[str, mx.array]) -> None:
        super().__init__(gradients)
        self.reductions: list[Callable[[], None]] = []

    def wait(self) -> None:
        """Run the reductions."""
        while self.reductions:
            self.reductions.pop(0)()


class GradientAverager(Opaque):
    """Averages a tree of gradients over ranks, while the backward pass is still running.

    The first call with a tree plans its buckets, and checks that all ranks hold the same names,
    shapes and dtypes. It never falls back to the local gradients.

    Outside ``mx.compile``, a call evaluates the gradients and returns when the sums have arrived.
    No GPU work is queued behind the network, so a slow peer cannot trip Metal's watchdog.

    Args:
        group: The ranks to average over; all of them by default.
        bucket_size: The bytes on the wire at which a bucket of small leaves closes. By default
            64 MiB, and 16 MiB in a train step, where smaller buckets leave sooner. A leaf of a
            quarter of this or more travels alone, and is not copied into a bucket.
        communication_type: ``mx.float16``, ``mx.bfloat16`` or ``mx.float32`` for the wire; by
            default each leaf's own dtype.
        communication_stream: The stream for the reductions; by default one of their own.

    Example:
        >>> averager = GradientAverager(communication_type=mx.bfloat16)
        >>> averager({"w": mx.ones(2)}, weight=32)["w"].tolist()  # one process
        [1.0, 1.0]
    """

    def __init__(
        self,
        group: mx.distributed.Group | None = None,
        *,
        bucket_size: int | None = None,
        communication_type: mx.Dtype | None = None,
        communication_stream: mx.Stream | mx.Device | None = None,
    ) -> None:
        if bucket_size is not None:
            require_count(bucket_size, "[GradientAverager] bucket_size")
        if not isinstance(group, (mx.distributed.Group, type(None))):
            raise TypeError(
                f"[GradientAverager] group must come from mx.distributed.init(), but is {group!r}."
            )
        if str(communication_type) not in map(str, _WIRES):
            raise ValueError(
                "[GradientAverager] communication_type must be mx.float16, mx.bfloat16, "
                f"mx.float32 or None, but is {communication_type!r}."
            )
        self.group = mx.distributed.init() if group is None else group
        self._bucket_size = bucket_size
        self._wire = communication_type
        self._stream = communication_stream
        self._plans: dict[Hashable, list[Bucket]] = {}

    def __call__(self, gradients: Any, weight: Weight | None = None) -> Any:
        """Give the mean of ``gradients`` over the ranks, in the same structure.

        Args:
            gradients: A tree of arrays. Integers come back as float32.
            weight: What this rank counts for, such as its number of tokens. Give it on all ranks
                or on none. A rank of weight 0 adds nothing, not even a NaN.
        """
        if weight is not None:
            weight = checked_weight(weight)
        if self.group.size() == 1:
            return gradients
        sums = _Sums(self.group, self._stream or streams.communication_stream())
        means = trees.with_leaves(gradients, self._means(gradients, weight, sums))
        if isinstance(gradients, Deferred):
            gradients.clear()
            gradients.reductions.append(sums.run)
        else:
            sums.run()
        return means

    def _means(self, gradients: Any, weight: Weight | None, sums: "_Sums") -> list[mx.array]:
        named = list(trees.named_leaves(gradients))
        limit = self._bucket_size or (16 if isinstance(gradients, Deferred) else 64) * _MIB
        buckets = self._plan(named, weight is not None, limit)
        if weight is not None:
            total = sums.add(mx.array(weight))
            share = weight / mx.where(total == 0, 1, total)
            sums.run()

        def mean(x: mx.array) -> mx.array:
            wire = x.dtype if self._wire is None or x.dtype == mx.complex64 else self._wire
            if weight is None:
                return equal_mean(x, wire, sums.add, self.group.size())
            return weighted_mean(x, wire, sums.add, weight, share)

        leaves = [x if is_float(x) else x.astype(mx.float32) for _, x in named]
        return reduce_buckets(leaves, buckets, mean)

    def _plan(self, named: list[tuple[str, Any]], weighted: bool, limit: int) -> list[Bucket]:
        layouts = [(p, x.shape, x.dtype) if isinstance(x, mx.array) else p for p, x in named]
        key = (weighted, limit, *layouts)
        plan = self._plans.get(key)
        if plan is None:
            order = self._agreed_order(named, weighted, limit)
            plan = self._fill([x for _, x in named], order, limit)
            if len(self._plans) == _MAX_PLANS:
                del self._plans[next(iter(self._plans))]
            self._plans[key] = plan
        return plan

    def _agreed_order(self, named: list[tuple[str, Any]], weighted: bool, limit: int) -> list[int]:
        facts = [(p, layout(x) if isinstance(x, mx.array) else type(x).__name__) for p, x in named]
        settings = [
            ("the weight argument", "given" if weighted else "not given"),
            ("bucket_size", str(limit)),
            ("communication_type", str(self._wire)),
        ]
        order = agree(
            facts + settings,
            self.group,
            "[GradientAverager] The ranks differ",
            "Build and freeze the same model, and pass the same arguments, on every rank.",
        )[: len(facts)]
        for position in order:
            path, leaf = named[position]
            if not isinstance(leaf, mx.array):
                raise TypeError(
                    f"[GradientAverager] {path or 'The root'} is {type(leaf).__name__}, but only "
                    "MLX arrays can be averaged. Leave it out of the tree."
                )
        return order

    def _fill(self, leaves: list[mx.array], order: list[int], limit: int) -> list[Bucket]:
        """Plan buckets in the order in which a backward pass completes them: last leaf first."""
        turns = {position: turn for turn, position in enumerate(reversed(order))}
        buckets: list[Bucket] = []
        small: dict[mx.Dtype, list[tuple[int, int]]] = {}
        for position in turns:
            dtype = leaves[position].dtype if is_float(leaves[position]) else mx.float32
            size = leaves[position].size * (self._wire or dtype).size
            if 4 * size >= limit:
                buckets.append([position])
            elif size:
                small.setdefault(dtype, []).append((position, size))
        for sizes in small.values():
            buckets += fill_buckets(sizes, limit)
        return sorted(buckets, key=lambda bucket: turns[bucket[-1]])


class _Sums:
    """Reductions that run in one order on every rank, each as soon as its input is ready."""

    def __init__(self, group: mx.distributed.Group, stream: Any) -> None:
        self._group, self._stream = group, stream
        self._pending: list[mx.array] = []
        self._inputs: deque[mx.array] = deque()

    def add(self, x: mx.array) -> mx.array:
        self._inputs.append(x)
        if self._pending:
            # mx.depends runs on its input's stream, which must not be the computing one.
            (x,) = mx.depends([mx.stop_gradient(x, stream=self._stream)], self._pending[-1:])
        self._pending.append(mx.distributed.all_sum(x, group=self._group, stream=self._stream))
        return self._pending[-1]

    def run(self) -> None:
        """Evaluate the sums, unless a transform is tracing them."""
        try:
            # The next input is computed while a sum is on the wire. Its own sum starts only once
            # that one has arrived: queued behind a failed one, it would hang.
            for i, total in enumerate(self._pending):
                mx.eval(self._inputs.popleft())
                mx.eval(self._pending[i - 1] if i else [])
                mx.async_eval(total)
            mx.eval(self._pending[-1:])
        except ValueError as error:
            if not is_tracing_error(error):
                raise
        else:
            self._pending.clear()
