"""Saving what training changes, and putting it back. docs/saving.md describes the format."""

import json
import warnings
import zlib
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.optimizers import Optimizer

from .. import trees
from .._mlx.handles import random_key, set_random_key
from ..distributed.agreement import checksum, from_first_rank, gather, gather_text, layout
from ..modules.slots import OUTSIDE, Slot, array_slots, is_hidden, slots_for
from ..precision import eval_arrays, float64_safe
from ..state.boundary import Opaque
from ..state.entries import modules_among
from ..state.scope import Scope
from ..state.snapshot import snapshot_of_call, snapshot_of_data
from . import storage
from .changes import changes_of
from .norm import sharded_layers
from .optimizers import fresh_state, optimizers_in, weight_of
from .replicas import Replicas
from .storage import Arrays
from .transaction import Transaction


class SavedRuns(Opaque):
    """Saves and loads the state of one step function."""

    def __init__(
        self, model: nn.Module, loss_fn: Any, optimizer: Optimizer, replicas: Replicas
    ) -> None:
        self._model, self._loss_fn = model, loss_fn
        self._optimizer, self._replicas = optimizer, replicas
        self._changes = changes_of(model)

    def note_start(self) -> None:
        """At a model's first step, note its arrays. Those that never change are not saved."""
        if not self._changes.has_started:
            self._changes.start(self._slots())

    def save(self, folder: str | PathLike[str], extra: Any, before: Callable[[], None]) -> None:
        """Call ``before``, and replace the save in ``folder``."""
        with self._replicas.together("save"):
            before()
            _require_json(extra)
        key = random_key()[None]
        keys = gather(key, self._replicas.group) if self._replicas.are_several else key
        with self._replicas.together("save"):
            if self._replicas.rank == 0:
                model, weights = self._describe_model()
                state: Arrays = {}
                outline = _outline(self._optimizer.state, "", state)
                fields = {
                    "extra": extra,
                    "random_keys": keys.tolist(),
                    "model": model,
                    "optimizer": {"classes": self._classes(), "state": outline},
                }
                storage.write(self._own(folder), fields, {"weights": weights, "optimizer": state})

    def load(self, folder: str | PathLike[str]) -> Any:
        """Put the save in ``folder`` in place, and give its ``extra``."""
        folder = self._own(folder)
        try:
            index, arrays = self._read(folder)
            with Transaction() as transaction:
                with self._replicas.together("load"):
                    self._install(index, arrays, folder, transaction)
                    extra = index["extra"]
                transaction.commit()
        except (KeyError, TypeError, AttributeError, IndexError) as error:
            raise storage.damaged(folder / storage.INDEX, f"is malformed ({error!r})") from error
        stored = {name for name, entry in index["model"].items() if "stored_as" in entry}
        self._changes.start(self._slots(), stored)
        return extra

    # Saving.

    def _describe_model(self) -> tuple[dict[str, Any], Arrays]:
        model: dict[str, Any] = {}
        stored: dict[int, tuple[str, mx.array]] = {}
        trainable = self._trainable()
        for name, slot in self._slots().items():
            array = slot.get()
            if _place(slot) in trainable or self._changes.include(name, slot):
                stored_as = stored.setdefault(id(array), (name, array))[0]
                model[name] = {"layout": layout(array), "stored_as": stored_as}
            elif _belongs_to_model(name, slot):
                model[name] = {"layout": layout(array), "sample": _sample(array)}
        return model, dict(stored.values())

    # Loading.

    def _read(self, folder: Path) -> tuple[dict[str, Any], dict[str, Arrays]]:
        """Read on the first rank and send to the others, which need not see its disk."""
        replicas = self._replicas
        index: dict[str, Any] = {}
        arrays: dict[str, Arrays] = {}
        problem: Exception | None = None
        with replicas.together("load"):
            try:
                if replicas.rank == 0:
                    index = storage.read_index(folder)
                    arrays = {k: storage.read_arrays(folder, f) for k, f in index["files"].items()}
            except (FileNotFoundError, ValueError) as error:
                problem = error
        if replicas.are_several:
            message = [isinstance(problem, FileNotFoundError), problem and str(problem), index]
            is_missing, text, index = json.loads(
                gather_text(json.dumps(message), replicas.group)[0]
            )
            problem = text and (FileNotFoundError if is_missing else ValueError)(text)
        if problem:
            raise problem
        for kind, file in index["files"].items() if replicas.are_several else ():
            own = arrays.get(kind) or storage.blank_arrays(file)
            arrays[kind] = {name: from_first_rank(x, replicas.group) for name, x in own.items()}
        return index, arrays

    def _install(
        self, index: dict[str, Any], arrays: dict[str, Arrays], folder: Path, undo: Transaction
    ) -> None:
        slots, saved = self._slots(), index["model"]
        state = _filled(index["optimizer"]["state"], arrays["optimizer"])
        mismatch = self._model_mismatch(slots, saved) or self._optimizer_mismatch(index, state)
        if mismatch:
            raise ValueError(
                f"[load] {folder} is from another model or optimizer: {mismatch}. Build and freeze "
                "them as they were when it was saved."
            )
        _warn_of_other_frozen(slots, saved, folder)
        undo.protect(snapshot_of_data([slot.owner for slot in slots.values()]).restore)
        undo.protect(snapshot_of_call(self._optimizer).restore)
        for name, entry in saved.items():
            if "stored_as" in entry:
                slots[name].set(arrays["weights"][entry["stored_as"]])
        self._optimizer.state = state
        set_random_key(_key_for(self._replicas.rank, index["random_keys"]))
        eval_arrays(arrays)

    def _model_mismatch(self, slots: dict[str, Slot], saved: dict[str, Any]) -> str | None:
        trainable = self._trainable()
        for name, slot in slots.items():
            entry, own = saved.get(name), layout(slot.get())
            if entry is None:
                if _belongs_to_model(name, slot):
                    return f"{name} is not in the save"
            elif _place(slot) in trainable and "stored_as" not in entry:
                return f"{name} is trainable here, and was frozen in the save"
            elif own != entry["layout"]:
                is_buffer = "stored_as" in entry and _place(slot) not in trainable
                # Training may have widened a buffer's dtype.
                if not is_buffer or own.partition(" ")[2] != entry["layout"].partition(" ")[2]:
                    return f"{name} is {own} here, and {entry['layout']} in the save"
        return next((f"{name} is only in the save" for name in saved if name not in slots), None)

    def _optimizer_mismatch(self, index: dict[str, Any], state: Any) -> str | None:
        own, saved = self._classes(), index["optimizer"]["classes"]
        if own != saved:
            return f"the optimizer is {', '.join(own)} here, and {', '.join(saved)} in the save"
        stored = dict(trees.named_leaves(state))
        has_state = {weight_of(path, index["model"]) for path in stored}
        for path, leaf in fresh_state(self._optimizer, self._model).items():
            shape = getattr(leaf, "shape", None)
            is_expected = shape is not None and weight_of(path, index["model"]) in has_state
            if is_expected and shape != getattr(stored.get(path), "shape", None):
                return f"the optimizer's {path} of shape {shape} is not in the save"
        return None

    # Both.

    def _slots(self) -> dict[str, Slot]:
        return array_slots(self._model, modules_among(Scope([self._model, self._loss_fn]).entries))

    def _trainable(self) -> set[tuple[int, Any]]:
        return set(map(_place, slots_for(self._model, self._model.trainable_parameters())))

    def _classes(self) -> list[str]:
        return [type(optimizer).__name__ for optimizer in optimizers_in(self._optimizer)]

    def _own(self, folder: str | PathLike[str]) -> Path:
        """Give each rank of a sharded model a folder of its own, since each holds other weights."""
        if sharded := sharded_layers(self._model):
            group = sharded[0][1].group
            return Path(folder, f"rank-{group.rank()}-of-{group.size()}")
        return Path(folder)


def _place(slot: Slot) -> tuple[int, Any]:
    return id(slot.owner), slot.key


def _belongs_to_model(name: str, slot: Slot) -> bool:
    return not is_hidden(*slot) and not name.startswith(OUTSIDE)


@float64_safe
def _sample(array: mx.array) -> str:
    """Know a frozen array again by its first row and column, without reading all of it."""
    edges = [array.reshape(-1)]
    if array.ndim > 1 and array.size:
        rows = array.reshape(-1, array.shape[-1])
        edges = [rows[0], rows[:, 0]]
    return checksum(mx.concatenate(edges)).rpartition(" ")[2]


def _warn_of_other_frozen(slots: dict[str, Slot], saved: dict[str, Any], folder: Path) -> None:
    for name, entry in saved.items():
        if "sample" in entry and _sample(slots[name].get()) != entry["sample"]:
            warnings.warn(
                f"[load] The frozen {name} has other values than when {folder} was saved. A save "
                "holds no frozen weights, so load the same base model, or build it from one seed.",
                stacklevel=1,
            )
            return


def _require_json(extra: Any) -> None:
    try:
        json.dumps(extra)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"[save] extra must be something that JSON holds: {error}. Use tolist() on arrays."
        ) from None


def _key_for(rank: int, keys: list[Any]) -> mx.array:
    """Give a rank its own key, or to a rank that the run did not have, one like no other."""
    if rank < len(keys):
        return mx.array(keys[rank], mx.uint32).reshape(2)
    return mx.random.key(zlib.crc32(json.dumps(keys).encode()) << 32 | rank)


def _outline(node: Any, path: str, arrays: Arrays) -> Any:
    """Turn a tree into JSON, and move its arrays to ``arrays``."""
    if isinstance(node, mx.array):
        arrays[path] = node
        return {"array": path}
    if not trees.is_branch(node):
        return node
    pairs = [[k, _outline(x, trees.join(path, k), arrays)] for k, x in trees.children(node)]
    if isinstance(node, dict):
        return {"dict": pairs}
    return {"list" if isinstance(node, list) else "tuple": [child for _, child in pairs]}


def _filled(outline: Any, arrays: Arrays) -> Any:
    if not isinstance(outline, dict):
        return outline
    ((kind, content),) = outline.items()
    if kind == "array":
        return arrays[content]
    if kind == "dict":
        return {key: _filled(child, arrays) for key, child in content}
    return {"list": list, "tuple": tuple}[kind](_filled(child, arrays) for child in content)
