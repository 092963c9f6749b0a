"""Calling reward functions with what TRL passes them, and checking what they give."""

import asyncio
import copy
import inspect
import math
import threading
import traceback
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..config import Config
from ..errors import Error, ResumableError
from ..option_types import reward_name
from .built_in import BUILT_IN
from .loading import Function, load


class Completed(NamedTuple):
    """A row's prompt, as text or messages, and its other columns, with one completion."""

    prompt: Any
    columns: dict[str, Any]
    text: str
    tokens: list[int]


class Progress(NamedTuple):
    """What a function gets as ``trainer_state``, under the names that TRL has for it."""

    global_step: int = 0
    max_steps: int = 1
    epoch: float = 0.0


class Scores(NamedTuple):
    """What the functions gave. NaN stands for None.

    Attributes:
        each: A row for each completion, and a column for each function.
        totals: Each completion's weighted sum; NaN if no function had a reward for it.
        metrics: What they passed to ``log_metric``.
        extras: What they passed to ``log_extra``: columns with a value for each completion.
    """

    each: NDArray[np.float64]
    totals: NDArray[np.float64]
    metrics: list[tuple[str, float]]
    extras: dict[str, list[Any]]


class Rewards:
    """The reward functions of a run.

    Attributes:
        names: One for each function, and no two alike.
    """

    def __init__(self, config: Config) -> None:
        entries = config.reward_funcs
        if not entries:
            raise Error(
                "--train-mode grpo needs --reward-funcs: exact or number, which compare with the "
                "column 'answer', or your own as file.py:function."
            )
        self._weights = np.array(config.reward_weights or [1.0] * len(entries))
        if len(self._weights) != len(entries):
            raise Error(
                f"--reward-weights has {len(self._weights)} weight(s) for {len(entries)} reward "
                "function(s). Give each function one."
            )
        self._functions = load(entries)
        names = list(map(reward_name, entries))
        self.names = [f"{n}_{i + 1}" if names.count(n) > 1 else n for i, n in enumerate(names)]

    def try_out(self, split: str, group: list[Completed], rows: list[Completed]) -> None:
        """Call each function on the first of a split's ``rows``, and a built-in one on all.

        One that fails may compare completions with each other, so it gets to try a ``group``.
        """
        for name, function in zip(self.names, self._functions, strict=True):
            is_built_in = function in BUILT_IN.values()
            given = _arguments(rows if is_built_in else rows[:1], Progress(), [], {})
            where = f"on a made-up completion of a {split} row"
            try:
                values = _called(name, function, given, where)
            except ResumableError:
                if is_built_in or not _takes(function, group):
                    raise
                continue
            if np.isnan(values).all() and is_built_in:
                raise Error(f"The reward function {name} needs an 'answer' in the {split} rows.")

    def __call__(self, rows: list[Completed], progress: Progress) -> Scores:
        """Have each function score all of ``rows`` in one call."""
        metrics, extras = list[tuple[str, float]](), dict[str, list[Any]]()
        each = np.empty((len(rows), len(self.names)))
        for i, (name, function) in enumerate(zip(self.names, self._functions, strict=True)):
            given = _arguments(rows, progress, metrics, extras)
            each[:, i] = _called(name, function, given, f"after {progress.global_step} update(s)")
        totals = np.where(np.isnan(each).all(1), np.nan, np.nansum(each * self._weights, 1))
        return Scores(each, totals, metrics, extras)


def _takes(function: Function, rows: list[Completed]) -> bool:
    try:
        _called("", function, _arguments(rows, Progress(), [], {}), "")
    except ResumableError:
        return False
    return True


def _arguments(
    rows: list[Completed], progress: Progress, metrics: list[Any], extras: dict[str, Any]
) -> dict[str, Any]:
    """Give lists with an entry for each completion. They are copies, which a function may edit."""
    given = {name: [_copied(row.columns[name]) for row in rows] for name in rows[0].columns}
    return given | {
        "prompts": [_copied(row.prompt) for row in rows],
        "completions": [
            row.text
            if isinstance(row.prompt, str)
            else [{"role": "assistant", "content": row.text}]
            for row in rows
        ],
        "completion_ids": [list(row.tokens) for row in rows],
        "trainer_state": progress,
        "log_metric": lambda name, value: metrics.append((str(name), float(value))),
        "log_extra": lambda column, values: extras.update({str(column): list(values)}),
    }


def _copied(value: Any) -> Any:
    return copy.deepcopy(value) if isinstance(value, (list, dict)) else value


def _called(name: str, function: Function, given: dict[str, Any], where: str) -> list[float]:
    who, count = f"The reward function {name}", len(given["prompts"])
    arguments = _named_by(function, given, who)
    try:
        result = function(**arguments)
        if inspect.iscoroutine(result):
            result = asyncio.run_coroutine_threadsafe(result, _event_loop()).result()
        result = result.tolist() if hasattr(result, "tolist") else result
        is_list = isinstance(result, Iterable) and not isinstance(result, (str, dict))
        values = list(result) if is_list else None
    except (Exception, SystemExit) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f" in {frame.filename}, line {frame.lineno}," * (function not in BUILT_IN.values())
        are_texts = isinstance(given["completions"][0], str) and "string indices" in str(error)
        hint = " The prompts are texts, so the completions are too, and not messages." * are_texts
        raise ResumableError(f"{who} raised {error!r}{place} {where}.{hint}") from error
    if values is None or len(values) != count:
        found = f"{result!r:.80}" if values is None else f"{len(values)} reward(s)"
        raise ResumableError(
            f"{who} gave {found} for {count} completion(s), {where}. It must give a list with a "
            "number or None for each."
        )
    return [_reward(value, who, where) for value in values]


def _named_by(function: Function, given: dict[str, Any], who: str) -> dict[str, Any]:
    """Pass a function without ``**kwargs`` only what it names."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return given
    for each in parameters:
        is_needed = each.default is each.empty and each.kind not in (
            each.VAR_KEYWORD,
            each.VAR_POSITIONAL,
        )
        if is_needed and each.name not in given:
            raise ResumableError(
                f"{who} needs {each.name!r}, which is no column of the rows. It can take "
                f"{', '.join(given)}."
            )
    if any(each.kind is each.VAR_KEYWORD for each in parameters):
        return given
    return {each.name: given[each.name] for each in parameters if each.name in given}


def _reward(value: Any, who: str, where: str) -> float:
    if value is None:
        return math.nan
    try:
        number = math.nan if isinstance(value, (str, bytes)) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        number = math.nan
    if not math.isfinite(number):
        shown = "NaN" if repr(value) == "nan" else f"{value!r:.80}"
        raise ResumableError(
            f"{who} gave {shown}, {where}. It must give a finite number, or None where it does "
            "not apply."
        )
    return number


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Give one loop for all calls, since a function's client may be bound to its first."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
