"""What one rank saw while it ran a case.

An outcome is a JSON object with `result` or `error`, and the trace: `calls` and `averages`.
docs/ruby/case-format.md describes it. Its `message` is for people, and is never compared or stored.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from ruby_parity.reading import arrays
from ruby_parity.reading.documents import Json, check_fields, check_type
from ruby_parity.reading.errors import FieldError

Outcome: TypeAlias = dict[str, Json]

TRACE = {"calls": dict, "averages": list}
_FIELDS = {"result": object, "error": str, **TRACE}


def from_reply(reply: Outcome) -> Outcome:
    """Turns the raw bytes in a runner's reply into array literals."""
    if "result" not in reply:
        return reply
    return {**reply, "result": _map_arrays(_to_text, reply["result"])}


def crashed_or_hung(outcomes: Sequence[Outcome]) -> bool:
    """Tells whether a runner crashed or hung."""
    return any(outcome.get("error") in ("crash", "hang") for outcome in outcomes)


def without_messages(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Keeps the part that is compared and stored."""
    return [{key: outcome[key] for key in _FIELDS if key in outcome} for outcome in outcomes]


def check_stored(outcomes: Json, field: str) -> None:
    """Checks the outcomes that a recording or the ledger holds for one case."""
    check_type(outcomes, field, list)
    for rank, outcome in enumerate(outcomes):
        check_fields(outcome, f"{field}[{rank}]", _FIELDS)
        try:
            _map_arrays(arrays.Literal.to_bytes, outcome)
        except ValueError as error:
            raise FieldError(f"{field}[{rank}]", f"{error}; record it again") from None


def _to_text(literal: arrays.Literal) -> str:
    return literal.to_text(bytes.fromhex(literal.values))


def _map_arrays(fn: Callable[[arrays.Literal], object], tree: Json) -> Json:
    if isinstance(tree, dict):
        return {key: _map_arrays(fn, value) for key, value in tree.items()}
    if isinstance(tree, list):
        return [_map_arrays(fn, value) for value in tree]
    literal = arrays.parse(tree)
    return fn(literal) if literal else tree
