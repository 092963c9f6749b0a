"""Reading the options of a config from flags and from a YAML file."""

import argparse
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import yaml

from ..finetune.config import YAML_ONLY, Config, InvalidOption, flag, nearest_option, overridden
from ..finetune.errors import Error, refusing
from ..finetune.events import warn


def add_flags(parser: argparse.ArgumentParser, names: Iterable[str], with_defaults: bool) -> None:
    """Give ``parser`` a flag for each of these options that has one."""
    for name in (name for name in names if name not in YAML_ONLY):
        field = Config.model_fields[name]
        default = f" (default: {field.default})" if with_defaults and field.default else ""
        how: dict[str, Any] = {"action": "store_true"} if field.annotation is bool else {}
        if get_origin(field.annotation) is Literal:
            how["metavar"] = "|".join(get_args(field.annotation))
        if name in ("reward_funcs", "reward_weights"):
            how = {"nargs": "+", "action": "extend"}
        summary = (field.description or "").replace("`", "").removesuffix(".")
        parser.add_argument(flag(name), default=None, help=summary + default, **how)


def given_flags(parser: argparse.ArgumentParser, words: list[str]) -> dict[str, Any]:
    """Give the flags that are among ``words``."""
    return {name: x for name, x in vars(parser.parse_args(words)).items() if x is not None}


def with_file(flags: dict[str, Any], path: str | None, verbs: Iterable[str]) -> dict[str, Any]:
    """Give the options of the YAML file at ``path``, if any, with ``flags`` overriding them."""
    if path is None:
        return flags
    with refusing(f"Cannot read --config {path}", OSError, ValueError, yaml.YAMLError):
        loaded = yaml.safe_load(Path(path).read_bytes()) or {}
    if not isinstance(loaded, dict):
        raise Error(f"{path} must hold lines such as 'iters: 100', but holds no such mapping.")
    written = {str(key).replace("-", "_"): x for key, x in loaded.items() if x is not None}
    known = [*Config.model_fields, *verbs]
    for key in written.keys() - {*known, "config"}:
        if near := nearest_option(key):
            raise Error(f"{path}: {key} is no option. Did you mean {near}?")
        warn(f"{path}: {key} is no option of this command, and is ignored.")
    try:
        Config(**{key: x for key, x in written.items() if key in Config.model_fields})
    except InvalidOption as error:  # It is a mistake, even if a flag overrides it.
        raise Error(f"{path}: {error}") from None
    except Error:  # A flag may settle a contradiction.
        pass
    if written.get("trust_remote_code") and "trust_remote_code" not in flags:
        warn(f"{path} sets trust_remote_code, so the model's own code is run.")
    return overridden({key: x for key, x in written.items() if key in known}, flags)


@contextmanager
def naming_flags() -> Iterator[None]:
    """Name a bad option by its flag."""
    try:
        yield
    except InvalidOption as error:
        raise Error(flag(error.name) + error.fault) from None
