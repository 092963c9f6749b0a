"""A pretrained model's files: downloading them, and reading the tokenizer, shapes and weights."""

import json
import re
import zlib
from collections.abc import Callable
from fnmatch import fnmatch
from functools import cache, partial
from pathlib import Path
from typing import Any

from mlx.utils import tree_flatten
from mlx_lm import utils

from ..._mlx.reads import finished, on_read_stream
from ...modules.slots import array_slots
from ...modules.ties import Weights
from ...offloading.inplace import offload_inplace
from ...offloading.weights import as_float32, checksum_of
from ...precision import eval_arrays, is_half
from .. import events
from ..errors import Error, refusing
from . import shapes

_READING = "Reading the weights"
_WEIGHTS = "model*.safetensors"
_PAGES, _PAGE = 256, 4096
_SHARD = re.compile(r"(.*-)(\d+)(-of-(\d+)\.safetensors)")


def folder_of(name: str, with_weights: bool = True) -> Path:
    """Give the folder of a model, which is downloaded if ``name`` is no folder here."""
    return Path(name) if Path(name).exists() else _downloaded(name, with_weights)


@cache  # A run loads its model several times, and must find the same revision.
def _downloaded(name: str, with_weights: bool) -> Path:
    events.emit(events.Downloading(name))
    patterns = [p for p in utils.DEFAULT_ALLOW_PATTERNS if with_weights or "safetensors" not in p]
    cure = (
        "Name a folder or a model on the Hugging Face Hub. If the name is right, check the "
        "connection and the free disk space, and run again: finished files are kept."
    )
    # The errors of the hub's HTTP client share no other base.
    with refusing(f"Cannot load --model {name}, which is no folder here", Exception, cure=cure):
        return utils._download(name, allow_patterns=patterns)


def fingerprint(name: str) -> str:
    """Tell a model's files of weights from others, by their sizes and some pages of each."""
    crc = 0
    for path in sorted(folder_of(name).glob(_WEIGHTS)):
        size = path.stat().st_size
        with path.open("rb") as file:
            for page in range(_PAGES):
                file.seek(size * page // _PAGES)
                crc = zlib.crc32(b"%d" % size + file.read(_PAGE), crc)
    return f"{crc:08x}"


def load_tokenizer(name: str, trust_remote_code: bool) -> Any:
    """Give the model's tokenizer, and download no weights."""
    folder, settings = folder_of(name, with_weights=False), {"trust_remote_code": trust_remote_code}
    with refusing(f"Cannot load --model {name}", OSError, RuntimeError, ValueError):
        return utils.load_tokenizer(folder, settings, utils.load_config(folder).get("eos_token_id"))


def load_lazily(name: str, trust_remote_code: bool) -> Any:
    """Give the model, with its weights not yet read."""
    return _load_lazily(name, folder_of(name), trust_remote_code)


def load_shapes(name: str, trust_remote_code: bool) -> Any:
    """Give the model as :func:`load_lazily` would, from its configuration if it lacks files."""
    folder = folder_of(name, with_weights=False)
    if any(folder.glob(_WEIGHTS)) and not _missing_files(name, folder):
        return _load_lazily(name, folder, trust_remote_code)
    stored, published = _index(name, folder).keys(), dict[str, Any]()

    def without_weights(model: Any, config: dict[str, Any], _: Weights) -> Weights:
        published.update(config)
        sanitize = getattr(type(model), "sanitize", None)
        if sanitize:
            sanitize(model, shapes.own_weights(model, config, stored))
        return {}

    model, config = _load(name, folder, without_weights, False, trust_remote_code)
    shapes.shape_as_stored(model, config, published or config, stored)
    return model


def read_weights(model: Any, name: str, dtype: str, is_on_disk: bool) -> int:
    """Read the weights one at a time, and give a checksum of the frozen ones as they are stored.

    ``dtype`` is "float32" or "stored". With ``is_on_disk``, the frozen ones stay in their files.
    """
    trainable, facts = dict(tree_flatten(model.trainable_parameters())).keys(), []
    events.emit(events.Working(_READING))
    try:
        if is_on_disk:
            with refusing("Cannot leave the weights on disk. Raise --memory-budget", ValueError):
                offload_inplace(model, folder_of(name))
        slots = sorted(array_slots(model).items())
        for done, (path, slot) in enumerate(slots, 1):
            facts += [] if path in trainable else [(path, checksum_of(slot.get()))]
            if dtype == "float32" and is_half(slot.get()):
                slot.set(as_float32(slot.get()))
            eval_arrays(slot.get())
            events.emit(events.Working(_READING, done, len(slots)))
    except RuntimeError as error:
        raise _unreadable(name, error) from None
    return zlib.crc32(repr(facts).encode())


def _unreadable(name: str, error: Exception) -> Error:
    is_damaged = isinstance(error, RuntimeError)
    cure = " A file of weights is damaged or cut short: get it again." if is_damaged else ""
    return Error(f"Cannot load --model {name}: {error}{cure}")


def _load_lazily(name: str, folder: Path, trust_remote_code: bool) -> Any:
    if missing := _missing_files(name, folder):
        others = f" and {len(missing) - 1} more" if missing[1:] else ""
        raise Error(
            f"Cannot load --model {name}: {folder} lacks {missing[0]}{others}. Finish its download."
        )

    def off_the_gpu(model: Any, _: dict[str, Any], weights: Weights) -> Weights:
        """See Note [Finished reads]."""
        sanitize = getattr(type(model), "sanitize", None)
        with on_read_stream():
            weights = sanitize(model, weights) if sanitize else weights
        ready = {id(x): finished([x])[0] for x in weights.values()}  # So that ties stay.
        return {key: ready[id(x)] for key, x in weights.items()}

    return _load(name, folder, off_the_gpu, True, trust_remote_code)[0]


def _load(
    name: str, folder: Path, sanitize: Callable[..., Weights], strict: bool, trust_remote_code: bool
) -> tuple[Any, dict[str, Any]]:
    """Have mlx-lm load lazily, with ``sanitize(model, config, weights)`` in place of the model's.

    It builds a model whose code lies in the folder by itself, and so calls that one's own.
    """

    def classes(config: dict[str, Any]) -> Any:
        model_class, arguments_class = utils._get_classes(config)

        def build(arguments: Any) -> Any:
            model = model_class(arguments)
            vars(model)["sanitize"] = partial(sanitize, model, config)
            return model

        return build, arguments_class

    try:
        model, config = utils.load_model(
            folder, True, strict, get_model_classes=classes, trust_remote_code=trust_remote_code
        )
    except (OSError, RuntimeError, ValueError, LookupError, TypeError) as error:
        raise _unreadable(name, error) from None
    vars(model).pop("sanitize", None)
    return model, config


def _index(name: str, folder: Path) -> dict[str, str]:
    """Give the file of each weight, if the model has such a list."""
    file = folder / "model.safetensors.index.json"
    with refusing(
        f"Cannot load --model {name}, whose {file.name} is damaged",
        *(OSError, ValueError, LookupError, TypeError),
        cure="Get it again.",
    ):
        return dict(json.loads(file.read_bytes())["weight_map"]) if file.exists() else {}


def _missing_files(name: str, folder: Path) -> list[str]:
    """List the files of weights that belong with those that are there."""
    present = {file.name for file in folder.glob(_WEIGHTS) if file.exists()}
    expected = {file for file in _index(name, folder).values() if fnmatch(file, _WEIGHTS)}
    if present and present.isdisjoint(expected):  # A converted model may have its original's index.
        expected = {
            f"{shard[1]}{i:0{len(shard[2])}}{shard[3]}"
            for shard in filter(None, map(_SHARD.fullmatch, present))
            for i in range(1, int(shard[4]) + 1)
        }
    return sorted(expected - present)
