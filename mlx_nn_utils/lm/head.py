"""Finding the place in a model after which each token's logits depend on its own row alone.

Note [The cut]
The head is never written down. It is the model's own ``__call__`` on a dummy token, with one
submodule, the cut, hooked to return the given rows. So tying, scaling, capping and adapters are the
model's, and so are the weights of the moment. The trunk is that same call, stopped at the cut.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from ..engine.region import innermost
from ..modules.hooks import Level, hooked, plain_class
from ..offloading.hooks import outside_blocks
from ..offloading.readers import reader
from ..offloading.weights import reading
from ..precision import is_float
from ..state.boundary import unseen
from .probing import blocks_of, differ, probing, require_model, some_tokens

_BATCH, _LENGTH = 2, 3
_MOST_TRIES = 8


class _Reached(BaseException):
    """Carries the cut's output out of the model's call."""


@dataclass(frozen=True)
class Cut:
    """Where a model's trunk ends.

    Attributes:
        who: What the errors start with.
        model_class: The class of the model that the cut was verified on.
        path: The submodule whose output is the hidden state.
        bypassed: Submodules that run before it, and whose work the head need not even trace.
        vocabulary: The logits in a row.
    """

    who: str
    model_class: type
    path: str
    bypassed: tuple[str, ...]
    vocabulary: int

    def trunk(self, model: nn.Module, tokens: mx.array, /, *args: Any, **kwargs: Any) -> mx.array:
        """Give the hidden state of each token."""
        stop = partial(self._stop, innermost.get())
        try:
            with hooked([self.module_at(model, self.path)], Level.WATCH, stop):
                model(tokens, *args, **kwargs)
        except _Reached as reached:
            hidden: mx.array = reached.args[0]
            return hidden
        raise self._changed()

    def head(self, model: nn.Module, hidden: mx.array) -> mx.array:
        """Give the logits of each row of hidden state."""
        rows = hidden.reshape(1, -1, hidden.shape[-1])
        with (
            hooked([self.module_at(model, path) for path in self.bypassed], Level.WATCH, _bypass),
            hooked([self.module_at(model, self.path)], Level.WATCH, lambda *_, **__: rows),
        ):
            logits: mx.array = model(mx.ones((1, 1), mx.int32))
        return logits.reshape(*hidden.shape[:-1], logits.shape[-1])

    def unread(self, model: nn.Module) -> list[nn.Module]:
        """List the blocks that the head does not call."""
        trunk = [self.module_at(model, path) for path in (self.path, *self.bypassed)]
        inside = {id(module) for part in trunk for module in part.modules()}
        return [block for block in blocks_of(model) if id(block) in inside]

    @contextmanager
    def for_chunks(self, model: nn.Module, hidden: mx.array) -> Iterator[None]:
        """Have the head's calls in the block share one read from disk, and look into no block."""
        with unseen(self.unread(model)), ExitStack() as reads:
            for weight in outside_blocks(model):  # Apart, so that an unused one is never read.
                reads.enter_context(reading([weight], reader.get(), hidden))
            yield

    def _stop(self, region: int | None, call: Any, /, *args: Any, **kwargs: Any) -> None:
        if innermost.get() != region:
            raise ValueError(
                f"{self.who} A recomputed module holds both the trunk and the head, so they cannot "
                "be parted. Checkpoint the blocks in model.layers instead of the whole model."
            )
        raise _Reached(call(*args, **kwargs))

    def module_at(self, model: Any, path: str) -> nn.Module:
        """Give a submodule of the model, or of another of its kind."""
        if plain_class(model) is not self.model_class:
            raise self._changed()
        try:
            for key in path.split("."):
                model = model[int(key) if isinstance(model, (list, tuple)) else key]
        except LookupError:
            raise self._changed() from None
        module: nn.Module = model
        return module

    def _changed(self) -> ValueError:
        return ValueError(
            f"{self.who} This was made for a model whose trunk ends at {self.path}, and the model "
            "that it got is built otherwise. Make another for that model."
        )


class NoCut(Cut):
    """Stands in where no cut was found: the trunk is the whole model, and gives the logits."""

    @classmethod
    def of(cls, model: nn.Module, who: str) -> "NoCut":
        """Make the one for ``model``."""
        return cls(who, type(model), "", (), 0)

    def trunk(self, model: nn.Module, tokens: mx.array, /, *args: Any, **kwargs: Any) -> mx.array:
        logits: mx.array = model(tokens, *args, **kwargs)
        return logits

    def head(self, model: nn.Module, hidden: mx.array) -> mx.array:
        return hidden

    def unread(self, model: nn.Module) -> list[nn.Module]:
        return blocks_of(model)


def _bypass(_: Any, x: mx.array, /, *args: Any, **kwargs: Any) -> mx.array:
    return x


def split_head(model: nn.Module) -> tuple[Callable[..., mx.array], Callable[[mx.array], mx.array]]:
    """Part a language model in two, so that ``head(trunk(tokens))`` is ``model(tokens)``.

    Both run the model's own code, on the weights that it has at the time. The cut is verified on a
    few rows, which evaluates no block and changes no state or random key.

    Returns:
        ``trunk``, from tokens to ``(batch, length, width)``; and ``head``, from any array of rows
        of that width to their logits.

    Raises:
        ValueError: If no submodule's output is all that the logits depend on, row by row.
    """
    cut = find_cut(model, "[split_head]")
    return partial(cut.trunk, model), partial(cut.head, model)


class _Call(NamedTuple):
    """One call of a submodule."""

    path: str
    output: Any
    keeps_shape: bool


def find_cut(model: nn.Module, who: str) -> Cut:
    """Try the submodules from the outermost in."""
    require_model(model, who)
    with probing(model, unread=blocks_of(model)):
        calls, logits = _watch(model, who)
        counts = Counter(seen.path for seen in calls)
        candidates = [s for s in reversed(calls) if counts[s.path] == 1 and _has_rows(s.output)]
        candidates.sort(key=lambda s: (s.output.shape == logits.shape, s.path.count(".")))
        faults = []
        for seen in candidates[:_MOST_TRIES]:
            bypassed = _bypassed(calls, seen, counts)
            cut = Cut(who, plain_class(model), seen.path, bypassed, logits.shape[-1])
            with reading(outside_blocks(model)):
                fault = _fault(cut, model, seen.output)
            if not fault:
                return cut
            faults.append(f"after {seen.path}, {fault}")
    reasons = faults[:3] or ["no submodule is called once and gives (batch, length, width)"]
    raise ValueError(
        f"{who} Found no head in {type(model).__name__}: {'; '.join(reasons)}. Write the head "
        "yourself, and give it to chunked_loss or chunked_map."
    )


def _watch(model: nn.Module, who: str) -> tuple[list[_Call], mx.array]:
    """List the calls outside the blocks, in the order of their ends. Nothing is evaluated."""
    calls: list[_Call] = []

    def note(path: str, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        shapes = [getattr(x, "shape", None) for x in (output, *args[:1])]
        calls.append(_Call(path, output, shapes[0] is not None and shapes[1:] == shapes[:1]))
        return output

    inner = {id(m) for block in blocks_of(model) for m in block.modules() if m is not block}
    with ExitStack() as hooks:
        for path, module in model.named_modules():
            if path and callable(module) and id(module) not in inner:
                hooks.enter_context(hooked([module], Level.WATCH, partial(note, path)))
        try:
            logits = model(some_tokens(_BATCH, _LENGTH))
        except Exception as error:
            raise ValueError(
                f"{who} model(tokens) must give logits, but raised {error!r}. Pass the part of the "
                "model that takes tokens alone."
            ) from error
    if not _has_rows(logits):
        found = logits.shape if isinstance(logits, mx.array) else type(logits).__name__
        raise ValueError(
            f"{who} model(tokens) must give logits of the shape (batch, length, vocabulary), but "
            f"gave {found} for tokens of the shape {(_BATCH, _LENGTH)}."
        )
    seen, calls[:] = calls[:], []  # A recomputed block holds this list, and it the block's result.
    return seen, logits


def _has_rows(output: Any) -> bool:
    return is_float(output) and output.shape[:-1] == (_BATCH, _LENGTH)


def _bypassed(calls: list[_Call], cut: _Call, counts: Counter[str]) -> tuple[str, ...]:
    earlier = calls[: [seen.path for seen in calls].index(cut.path)]
    return tuple(
        seen.path
        for seen in earlier
        if seen.keeps_shape and counts[seen.path] == 1 and not seen.path.startswith(f"{cut.path}.")
    )


def _fault(cut: Cut, model: nn.Module, like: mx.array) -> str | None:
    """Say why the cut does not hold. The rows are made up, so the trunk is not evaluated."""
    rows = mx.random.normal(like.shape).astype(like.dtype)

    def swap(call: Any, /, *args: Any, **kwargs: Any) -> mx.array:
        call(*args, **kwargs)
        return rows

    with hooked([cut.module_at(model, cut.path)], Level.WATCH, swap):
        expected = model(some_tokens(_BATCH, _LENGTH)).flatten(0, 1)
    flat, order = rows.flatten(0, 1), mx.array([4, 2, 5, 0, 3, 1])
    try:
        logits = mx.concatenate([cut.head(model, flat[part]) for part in mx.split(order, [4])])
        nudged = cut.head(model, flat.at[:, 0].add(4))
    except Exception as error:
        return f"the model raises {error!r} on rows alone"
    if differ(logits, expected[order]):
        return "a token's logits depend on more than its own row"
    if not (nudged != cut.head(model, flat))[:, 1:].any():
        return "no layer is left to make the logits"
    return None
