"""The command line."""

import argparse
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from ruby_parity.judging import comparison, formats
from ruby_parity.judging.ledger import Ledger
from ruby_parity.judging.report import Report, progress
from ruby_parity.judging.verdicts import Verdict
from ruby_parity.reading import cases, documents, fuzz
from ruby_parity.reading.cases import Case
from ruby_parity.reading.errors import HarnessError
from ruby_parity.running import gem


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the harness. Returns 0 for parity, 1 for a difference, 2 if it could not run."""
    options = _parse(argv)
    stops = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    handlers = {stop: signal.signal(stop, signal.default_int_handler) for stop in stops}
    try:
        return _run(options)
    except (HarnessError, OSError) as error:
        print(f"ruby_parity: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        print("\nruby_parity: interrupted", file=sys.stderr)
    finally:
        for stop, handler in handlers.items():
            signal.signal(stop, handler)
    return 2


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m ruby_parity",
        description="Compare mlx_nn_utils with the Ruby gem mlx.",
        epilog="Exit status: 0 parity, 1 a difference, 2 could not run.",
    )
    add = parser.add_argument
    add("files", nargs="*", type=Path, metavar="CASE_FILE", help="default: the built-in cases")
    add(
        "--gem",
        choices=("auto", "live", "recorded"),
        default="auto",
        help="auto, the default, is live where the gem is present and recorded elsewhere",
    )
    add("--device", choices=("cpu", "gpu"), default="cpu", help="gpu needs both sides on Metal")
    add("-k", "--filter", metavar="TEXT", help="the case with this name, or all that contain it")
    add("--list", action="store_true", help="check the cases, print their names and stop")
    add("--record", action="store_true", help="store the live gem's outcomes beside the cases")
    add("--fuzz", type=int, metavar="N", help="run N random cases against the live gem")
    add("--seed", type=int, default=0, help="the seed of --fuzz (default: 0)")
    add("--ledger", type=Path, metavar="FILE", help="use this ledger of known divergences")
    add("--timeout", type=float, default=60, metavar="SECONDS", help="a case's limit (default: 60)")
    for name in formats.FORMATS:
        add(f"--{name}", type=Path, metavar="FILE", help=f"also write the report as {name}")
    options = parser.parse_intermixed_args(argv)
    if problem := _conflict(options):
        parser.error(problem)
    if options.record or options.fuzz:
        options.gem = "live"
    return options


def _conflict(options: argparse.Namespace) -> str | None:
    if not options.timeout > 0 or (options.fuzz is not None and options.fuzz < 1):
        return "--timeout and --fuzz take a number above 0"
    if options.gem == "recorded" and (options.record or options.fuzz):
        return "--record and --fuzz need the live gem; leave out --gem recorded"
    if options.fuzz and (options.files or options.record):
        return "--fuzz draws its own cases; leave out the case files and --record"
    if options.record and options.filter is not None:
        return "--record replaces whole recordings; name a case file in place of --filter"
    for name in formats.FORMATS:
        if (path := getattr(options, name)) and (path in options.files or _is_user_data(path)):
            return f"--{name} would overwrite {path}; give the report another name"
    return None


def _is_user_data(path: Path) -> bool:
    """Spots a case file, recording or ledger, as `--json cases.json` would name by mistake."""
    if not path.is_file():
        return False
    try:
        with documents.reading(path) as document:
            return "counts" not in document
    except HarnessError:
        return False


def _run(options: argparse.Namespace) -> int:
    ledger = Ledger(options.ledger) if options.ledger else Ledger()
    chosen = _choose(options, ledger)
    if options.list:
        print("\n".join(case.name for case in chosen))
        return 0
    report = _compare(options, chosen, ledger)
    print(f"\n{report.text()}", flush=True)
    for name, render in formats.FORMATS.items():
        if path := getattr(options, name):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(render(report), encoding="utf-8")
    return report.status


def _choose(options: argparse.Namespace, ledger: Ledger) -> list[Case]:
    if options.fuzz:
        chosen = fuzz.draw(options.fuzz, options.seed)
    else:
        chosen = cases.load(options.files or cases.BUILT_IN)
    orphans = ledger.entries.keys() - {case.name for case in chosen}
    if orphans and not (options.files or options.fuzz):
        raise HarnessError(f"{ledger.path} lists {min(orphans)!r}, which is no case; take it out")
    return chosen if options.filter is None else cases.select(chosen, options.filter)


def _compare(options: argparse.Namespace, chosen: list[Case], ledger: Ledger) -> Report:
    started = time.monotonic()
    ruby = gem.find(options.gem)
    rerun = ["--device", options.device, *([f"--ledger={ledger.path}"] if options.ledger else [])]
    with comparison.start(chosen, ruby, ledger, options.device, options.timeout) as sides:
        gems = list({str(found): found for found in sides.provenance.values()}.values())
        report = Report("live" if ruby else "recorded", gems, sides.python_versions, rerun)
        print(report.headline(), flush=True)
        for result in sides.run(chosen):
            report.results.append(result)
            print(progress(result, len(report.results), len(chosen)), end="", flush=True)
            if options.fuzz and result.verdict is Verdict.FAILURE:
                fuzz.save(result.case)
        if options.record:
            report.results = sides.record(report.results)
            print(f"recorded the gem's outcomes for {len(sides.provenance)} case files")
    report.seconds = time.monotonic() - started
    return report
