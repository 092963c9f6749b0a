"""Fine-tune a language model within a memory budget, with the flags and YAML of mlx_lm.lora."""

import argparse
from typing import Any

from pydantic import TypeAdapter, ValidationError

from .. import finetune
from ..finetune import Config, Error, dry_run, trainer
from ..finetune.evaluation import testing
from ..finetune.runtime import running
from .options import add_flags, given_flags, naming_flags, with_file

VERBS = {
    "train": "Train",
    "test": "Give the loss on the test set",
    "dry_run": "Show the data, the plan and the peak, without the weights",
}


def make_parser() -> argparse.ArgumentParser:
    """Make the flags from the fields of the config."""
    parser = argparse.ArgumentParser(
        "mlx-nn-utils lora", usage="%(prog)s [--train] [--test] [options]", description=__doc__
    )
    parser.add_argument("-c", "--config", help="A YAML file of options. Flags override it")
    for verb, summary in VERBS.items():
        spelling = f"--{verb.replace('_', '-')}"
        parser.add_argument(spelling, action="store_true", default=None, help=summary)
    add_flags(parser, Config.model_fields, with_defaults=True)
    return parser


def run(words: list[str]) -> None:
    """Train, test or preview."""
    flags = given_flags(make_parser(), words)
    path = flags.pop("config", None)
    options = with_file(flags, path, VERBS)
    trains, tests, is_dry = (_take_switch(options, verb, path) for verb in VERBS)
    with naming_flags():
        if trains or (is_dry and not tests):
            _train(Config(**options), tests, is_dry)
        elif tests:
            _test(testing.run_to_test(options), is_dry)
        else:
            raise Error("Pass --train, --test or both.")


def _train(config: Config, tests: bool, is_dry: bool) -> None:
    rows = testing.rows_before_training(config) if tests else None
    if is_dry:
        dry_run.preview(config, trainer.prepare(config, {}), rows)
        return
    trained = finetune.train(config)
    if rows:
        with running(config, ()):
            testing.test(trained, rows)


def _test(trained: finetune.Run, is_dry: bool) -> None:
    with running(trained.config, ()):
        rows = testing.rows_of_run(trained)
        if is_dry:
            dry_run.preview(trained.config, None, rows)
        else:
            testing.test(trained, rows)


def _take_switch(options: dict[str, Any], name: str, path: str | None) -> bool:
    value = options.pop(name, False)
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise Error(f"{path}: {name} cannot be {value!r}: it must be true or false.") from None
