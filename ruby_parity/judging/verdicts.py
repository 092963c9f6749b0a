"""Decides what a pair of outcomes means."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum

from ruby_parity.judging import metal
from ruby_parity.judging.differences import Difference, differences
from ruby_parity.judging.ledger import Entry
from ruby_parity.reading.cases import Case
from ruby_parity.running.outcomes import Outcome, crashed_or_hung

_ATOMICS = "not held to every bit, since Metal sums the gradient of a lookup in no fixed order"
_UNLISTED = "the ledger does not list gem {}, so it was held to the results of those that it lists"


class Verdict(Enum):
    """How a case ended. Only a failure fails the run."""

    IDENTICAL = "identical"
    TOLERATED = "within tolerance"
    DIVERGENCE = "known divergence"
    FAILURE = "failure"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Result:
    """A case's verdict and the grounds for it.

    Attributes:
        labels: Whose values the differences show, as (expected, actual).
        notes: What was allowed for in reaching the verdict.
    """

    case: Case
    verdict: Verdict
    reason: str = ""
    differences: Sequence[Difference] = ()
    labels: tuple[str, str] = ("gem", "python")
    gem: Sequence[Outcome] = ()
    python: Sequence[Outcome] = ()
    notes: Sequence[str] = ()


def judge(
    case: Case,
    gem: Sequence[Outcome],
    python: Sequence[Outcome],
    entry: Entry | None,
    version: str,
    *,
    on_metal: bool = False,
) -> Result:
    """Judges a case, given its ledger entry, if it has one, and the gem's version."""
    unrepeatable = case.exact and on_metal and metal.sums_with_atomics(case)
    found = differences(gem, python, exact=case.exact and not unrepeatable)
    notes = [_ATOMICS] if unrepeatable else []
    failure = Result(
        case, Verdict.FAILURE, "", _not_tolerated(found), gem=gem, python=python, notes=notes
    )
    if entry:
        if version not in entry.gem_versions:
            failure = replace(failure, notes=[*notes, _UNLISTED.format(version)])
        # The ledger's results come from the CPU, so Metal's may differ by rounding.
        return _judge_listed(failure, entry, exact=case.exact and not on_metal)
    if reason := _reason_to_fail(failure):
        return replace(failure, reason=reason)
    verdict = Verdict.TOLERATED if found else Verdict.IDENTICAL
    return replace(failure, verdict=verdict, differences=found)


def _reason_to_fail(failure: Result) -> str | None:
    if crashed_or_hung([*failure.gem, *failure.python]):
        return "a runner crashed or hung"
    if failure.differences:
        return "Python differs from the gem"
    # Without this, a mistake in a case would pass by raising in both languages.
    raised = any("error" in outcome for outcome in failure.gem)
    if raised and not failure.case.raises:
        return 'both sides raised; if that is the point of the case, add "raises": true'
    if failure.case.raises and not raised:
        return 'the case says "raises": true, but neither side raised'
    return None


def _judge_listed(failure: Result, entry: Entry, exact: bool) -> Result:
    if not failure.differences:
        reason = "the listed divergence has gone; pin this gem and take the case out of the ledger"
        return replace(failure, reason=reason)
    if not entry.is_pinned:
        reason = "the ledger holds no results for it yet; run --record with --device cpu"
        return replace(failure, reason=reason)
    sides = (("gem", entry.gem, failure.gem), ("python", entry.python, failure.python))
    for side, listed, seen in sides:
        if moved := _not_tolerated(differences(listed, seen, exact=exact)):
            reason = f"the {side} side does not give the result in the ledger"
            return replace(failure, reason=reason, differences=moved, labels=("ledger", side))
    return replace(failure, verdict=Verdict.DIVERGENCE, reason=entry.reason)


def _not_tolerated(found: Sequence[Difference]) -> list[Difference]:
    return [difference for difference in found if not difference.tolerated]
