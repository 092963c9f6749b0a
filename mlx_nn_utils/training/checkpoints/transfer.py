"""Moving a save's arrays between the first rank, which has the disk, and the others."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...distributed.agreement import from_rank
from ...distributed.replicas import Replicas
from ..update.shards import deal
from ..update.state import weight_of
from . import storage
from .errors import LoadError, NoCheckpointError
from .storage import Arrays, Index

MASTERS = "(masters)"
"""The path under which master copies stand beside the optimizer's arrays."""


def shards_in_turn(
    outline: Any, arrays: Arrays, replicas: Replicas
) -> Iterator[tuple[Any, Arrays]]:
    """Give each rank's outline; and on the first rank, its arrays that no earlier one had."""
    sent: set[str] = set()
    for rank, (theirs, listed) in enumerate(replicas.gathered([outline, storage.listing(arrays)])):
        shard: Arrays = {}
        for name, blank in storage.blank_arrays(listed).items():
            if name not in sent:
                own = arrays[name] if rank == replicas.rank else blank
                array = from_rank(rank, own, replicas.group) if rank else own
                shard |= {name: array} if replicas.rank == 0 else {}
        sent.update(listed)
        yield theirs, shard
        shard.clear()


def read(folder: Path, replicas: Replicas) -> tuple[Index, dict[str, Arrays]]:
    """Give the index to all ranks, with the unevaluated files on the first and zeros elsewhere."""
    index: Index = {}
    files: dict[str, Arrays] = {}
    problem: LoadError | NoCheckpointError | None = None
    with replicas.sync("load"):
        try:
            if replicas.rank == 0:
                index = storage.read_index(folder)
                files = {k: storage.read_arrays(folder, f) for k, f in index["files"].items()}
        except (LoadError, NoCheckpointError) as error:
            problem = error
    if replicas.are_several:
        message = [isinstance(problem, NoCheckpointError), problem and problem.reason, index]
        is_missing, text, index = replicas.gathered(message)[0]
        problem = text and (NoCheckpointError if is_missing else LoadError)(text)
    if problem:
        raise problem
    return index, files or {k: storage.blank_arrays(f["arrays"]) for k, f in index["files"].items()}


def weight_in_save(path: str, index: Index) -> str:
    """Give the weight that an array in an optimizer's file belongs to, or ""."""
    if path.startswith(MASTERS):
        return path.removeprefix(f"{MASTERS}.")
    return weight_of(path, index["model"])


def foreign_weights(index: Index, state: Arrays, replicas: Replicas) -> set[str]:
    """Deal a saved state out anew, and name the weights that other ranks get."""
    stored_as = {name: entry.get("stored_as", name) for name, entry in index["model"].items()}
    sizes: Counter[str] = Counter()
    for path, array in state.items():
        if name := stored_as.get(weight_in_save(path, index)):
            sizes[name] += array.nbytes
    owners = deal(sizes, replicas.size, {})
    return {n for n, key in stored_as.items() if key in owners and owners[key] != replicas.rank}


def spread(arrays: Arrays, unwanted: set[str], replicas: Replicas) -> None:
    """Give all ranks the first one's ``arrays``. For the ``unwanted``, keep unevaluated zeros."""
    blanks = storage.blank_arrays(storage.listing(arrays))
    for name in arrays if replicas.are_several else ():
        array = from_rank(0, arrays[name], replicas.group)
        arrays[name] = blanks[name] if name in unwanted else array
