"""Showing events: plain lines, and on a terminal a progress bar below them."""

import re
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from math import exp
from typing import TextIO

from ..finetune import Error, events
from ..finetune.ranks import is_first_rank
from ..planning.plan import in_mib
from .progress import Bar

_REFUSED, _INTERRUPTED = 2, 130
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def run_command(name: str, command: Callable[[list[str]], None], words: list[str]) -> int:
    """Run a command while its events are shown, and give the exit status."""
    try:
        with closing(Console()) as console, events.listening([console] * is_first_rank()):
            command(words)
    except Error as error:
        _print(" ".join([f"mlx-nn-utils {name}:", *str(error).split("\n")]), sys.stderr)
        return _REFUSED
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 0


class Console:
    """A callback that prints."""

    def __init__(self) -> None:
        self._bar = Bar() if sys.stdout.isatty() and is_first_rank() else None

    def __call__(self, event: events.Event) -> None:
        text = format_event(event)
        with suppress(OSError):  # A closed terminal must not keep the run from saving.
            if self._bar:
                self._bar.show(event, text and _as_text(text, sys.stdout))
            elif text is not None:
                _print(text, sys.stdout)

    def close(self) -> None:
        """Take the bar away."""
        if self._bar:
            with suppress(OSError):
                self._bar.close()


def format_event(event: events.Event) -> str | None:
    """Give the line of an event, if it has one."""
    match event:
        case events.Noted(text, is_warning):
            return "Warning: " * is_warning + text
        case events.Planned(text, budget):
            return f"Memory budget: {in_mib(budget)}. {text}"
        case events.Trained(iteration, metrics, skipped):
            return (
                f"Iter {iteration}: train {format_metrics(metrics, 'train')}, learning rate "
                f"{metrics['learning_rate']:.3g}, {metrics['tokens_per_second']:,.1f} tokens/s, "
                f"peak memory {metrics['peak_memory']:.3f} GB"
            ) + f", {skipped} update(s) skipped" * bool(skipped)
        case events.Validated(iteration, metrics):
            seconds = metrics["val_time"]
            return f"Iter {iteration}: val {format_metrics(metrics, 'val')}, in {seconds:.1f} s"
        case events.Tested(_, metrics):
            perplexity = f", Test ppl {exp(min(metrics.get('test_loss', 0), 700)):.3f}"
            return f"Test {format_metrics(metrics, 'test')}{perplexity * (len(metrics) == 1)}."
        case events.Saved(iteration, _, True):
            return f"The best so far: the weights of iteration {iteration}."
        case events.Saved(iteration, folder):
            return f"Saved the weights of iteration {iteration} to {folder}."
    return None


def format_metrics(metrics: dict[str, float], split: str) -> str:
    """Word the loss and the other means of a split."""
    named = ((key.partition("_"), value) for key, value in metrics.items())
    own = [(name, x) for (prefix, _, name), x in named if prefix == split and name != "time"]
    return ", ".join(f"{name.replace('_', ' ')} {value:.3f}" for name, value in own)


def _as_text(text: str, stream: TextIO) -> str:
    """Spell out what a terminal would obey, and what the stream cannot encode."""
    encoding = stream.encoding or "utf-8"
    text = _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _print(text: str, stream: TextIO) -> None:
    print(_as_text(text, stream), file=stream, flush=True)
