"""Saving what training changes, and putting it back."""

import json
import zlib
from collections.abc import Iterable
from functools import reduce
from os import PathLike
from pathlib import Path
from typing import Any

import mlx.core as mx

from ... import trees
from ..._mlx.bits import checksum, layout
from ..._mlx.handles import random_key, set_random_key
from ...distributed.replicas import Replicas
from ...modules.changes import changes_of
from ...modules.slots import OUTSIDE, Slot, array_slots, is_hidden, slots_for
from ...modules.ties import Ties
from ...offloading.weights import readable, source_of
from ...precision import eval_arrays, float64_safe
from ...state.boundary import Opaque
from ...state.entries import modules_among
from ...state.scope import Scope
from ...state.snapshot import snapshot_of_call, snapshot_of_data
from ..transaction import Transaction
from ..update.chain import Chain, states_of
from ..update.state import fresh_state, optimizers_in, weight_of
from . import storage, transfer
from .errors import LoadError, OtherBaseError
from .outlines import filled, merged, outline_of
from .storage import Arrays, Index

_TREES = {"state": "", "masters": transfer.MASTERS, "writes": ""}
"""The fields that hold trees, and the paths that their arrays stand under."""


class Checkpoints(Opaque):
    """Saves and loads the state of one step function."""

    def __init__(self, chain: Chain, loss_fn: Any, replicas: Replicas, ties: Ties | None) -> None:
        self._model, self._optimizer, self._loss_fn = chain.model, chain.optimizer, loss_fn
        self._chain, self._sharded, self._ties = chain, replicas.sharded, ties
        self._replicas = Replicas(self._model, False, "[save]") if self._sharded else replicas
        self.changes = changes_of(self._model)

    def note_start(self) -> None:
        """At a model's first step, note its arrays. Those that never change are not saved."""
        self.changes.start(self._slots())

    def save(self, folder: str | PathLike[str], extra: Any) -> None:
        """Replace the save in ``folder``."""
        with self._replicas.sync("save"):
            if self._ties:
                self._ties.retie()
            _require_json(extra)
        keys = self._replicas.gathered(random_key().tolist())
        is_first, outlines = self._replicas.rank == 0, []
        own: Any = {"state": self._optimizer.state, "masters": {}, "writes": {}, "loss_scale": None}
        for stage in self._chain.stages:
            own |= stage.saved()
        with storage.Draft(self._own(folder)) as draft:
            for rank, (outline, arrays) in enumerate(self._shards(own)):
                outlines.append(outline)
                with self._replicas.sync("save"):
                    if is_first:
                        draft.add(f"optimizer{rank or ''}", arrays)
            with self._replicas.sync("save"):
                if is_first:
                    model, weights = self._describe_model()
                    draft.add("weights", weights)
                    own |= {k: reduce(merged, [each[k] for each in outlines]) for k in _TREES}
                    fields = {"extra": extra, "random_keys": keys, "model": model}
                    draft.publish(fields | {"optimizer": {"classes": self._classes(), **own}})

    def load(self, folder: str | PathLike[str]) -> Any:
        """Put the save in ``folder`` in place, and give its ``extra``."""
        folder = self._own(folder)
        try:
            index, weights, arrays, foreign = self._read(folder)
            with Transaction() as undo:
                with self._replicas.sync("load"):
                    state = filled(index["optimizer"]["state"], arrays)
                    self._require_match(index, state, folder)
                    self._install(index, weights, state, undo)
                    self._keep_own(index, arrays, foreign, undo)
                    extra = index["extra"]
                undo.commit()
        except (KeyError, TypeError, AttributeError, IndexError) as error:
            raise storage.damaged(folder / storage.INDEX, f"is malformed ({error!r})") from error
        stored = {name for name, entry in index["model"].items() if "stored_as" in entry}
        self.changes.start(self._slots(), stored)
        self._chain.forget()
        if self._ties:
            self._ties.note()
        return extra

    # Saving.

    def _shards(self, fields: dict[str, Any]) -> Iterable[tuple[Any, Arrays]]:
        """Give the outlines of the trees in ``fields``, with their arrays."""
        arrays: Arrays = {}
        outlines = {name: outline_of(fields[name], path, arrays) for name, path in _TREES.items()}
        if self._chain.is_sharded:
            return transfer.shards_in_turn(outlines, arrays, self._replicas)
        return [(outlines, arrays)]

    def _describe_model(self) -> tuple[dict[str, Any], Arrays]:
        model: dict[str, Any] = {}
        stored: dict[int, tuple[str, mx.array]] = {}
        trainable = self._trainable()
        for name, slot in self._slots().items():
            array = slot.get()
            if _place(slot) in trainable or (
                self.changes.include(name, slot) and not source_of(array)
            ):
                stored_as = stored.setdefault(id(array), (name, array))[0]
                model[name] = {"layout": layout(array), "stored_as": stored_as}
            elif _belongs_to_model(name, slot):
                model[name] = {"layout": layout(array), "sample": _sample(array)}
        return model, dict(stored.values())

    # Loading.

    def _read(self, folder: Path) -> tuple[Index, Arrays, Arrays, set[str]]:
        """Give the index, the weights, the state, and the weights whose state is another rank's."""
        replicas = self._replicas
        index, files = transfer.read(folder, replicas)
        weights = files.pop("weights")
        state = {path: x for kind in list(files) for path, x in files.pop(kind).items()}
        is_sharded = self._chain.is_sharded
        foreign = transfer.foreign_weights(index, state, replicas) if is_sharded else set()
        transfer.spread(weights, set(), replicas)
        unwanted = {path for path in state if transfer.weight_in_save(path, index) in foreign}
        transfer.spread(state, unwanted, replicas)
        return index, weights, state, foreign

    def _require_match(self, index: Index, state: Any, folder: Path) -> None:
        """Raise if the save is from another model or optimizer, or other frozen weights."""
        slots, saved = self._slots(), index["model"]
        if mismatch := self._model_mismatch(slots, saved) or self._optimizer_mismatch(index, state):
            raise LoadError(
                f"{folder} is from another model or optimizer: {mismatch}. Build and freeze "
                "them as they were when it was saved."
            )
        for name, entry in saved.items():
            if "sample" in entry and _sample(slots[name].get()) != entry["sample"]:
                raise OtherBaseError(
                    f"The frozen {name} has other values than when {folder} was saved. A save "
                    "holds no frozen weights, so load the same base model, or build it from the "
                    "same seed.",
                    name,
                )

    def _install(self, index: Index, weights: Arrays, state: Any, undo: Transaction) -> None:
        slots = self._slots()
        undo.protect(snapshot_of_data([slot.owner for slot in slots.values()]).restore)
        undo.protect(snapshot_of_call(self._optimizer).restore)
        for name, entry in index["model"].items():
            if "stored_as" in entry:
                slots[name].set(weights[entry["stored_as"]])
        self._optimizer.state = state
        set_random_key(_key_for(self._replicas.rank, index["random_keys"]))
        eval_arrays(weights)

    def _keep_own(self, index: Index, arrays: Arrays, foreign: set[str], undo: Transaction) -> None:
        """Give the stages their fields, and keep only this rank's shard."""
        fields = dict(index["optimizer"])
        for name in ("masters", "writes"):
            fields[name] = filled(fields.get(name, {"dict": []}), arrays)
        for stage in self._chain.stages:
            stage.load(fields, undo)
        if fields.get("masters"):
            raise LoadError(
                "This run was saved with master_weights=True, and its float32 copies would "
                "be lost. Pass master_weights=True again."
            )
        for name, own in states_of(self._chain.stages, {}).items():
            if name in foreign:
                own.drop()
            else:
                eval_arrays(own.arrays())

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

    def _optimizer_mismatch(self, index: Index, state: Any) -> str | None:
        own, saved = self._classes(), index["optimizer"]["classes"]
        if own != saved:
            return f"the optimizer is {', '.join(own)} here, and {', '.join(saved)} in the save"
        stored = dict(trees.named_leaves(state))
        has_state = {weight_of(path, index["model"]) for path in stored}
        for path, x in fresh_state(self._optimizer, self._model).items():
            is_expected = weight_of(path, index["model"]) in has_state
            if is_expected and x.shape != getattr(stored.get(path), "shape", None):
                return f"the optimizer's {path} of shape {x.shape} is not in the save"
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
        if self._sharded:
            group = self._sharded.group
            return Path(folder, f"rank-{group.rank()}-of-{group.size()}")
        return Path(folder)


def _place(slot: Slot) -> tuple[int, Any]:
    return id(slot.owner), slot.key


def _belongs_to_model(name: str, slot: Slot) -> bool:
    return not is_hidden(*slot) and not name.startswith(OUTSIDE)


@float64_safe
def _sample(array: mx.array) -> str:
    """Know a frozen array again by its first row and column, without reading all of it."""
    array = readable(array)
    if array.ndim > 1 and array.size:  # A dimension is an int32, so a large one cannot be flat.
        edges = [array[(0,) * (array.ndim - 1)], array[..., 0].reshape(-1)]
    else:
        edges = [array.reshape(-1)]
    return checksum(mx.concatenate(edges)).rpartition(" ")[2]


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
