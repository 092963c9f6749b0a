"""Checks a case's expressions and lowers them to the tagged nodes that the runners execute.

All parsing happens here, once, so that the two runners cannot read a case differently.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from ruby_parity.reading import arrays
from ruby_parity.reading.documents import Json, brief, check_type, suggest
from ruby_parity.reading.errors import FieldError
from ruby_parity.reading.vocabulary import WORDS

MAX_VALUES = 100_000
MAX_FILLED_VALUES = 2**25
MAX_SIZE = 512
_FORMS = ("fn", "let", "by_rank")
_SIZED_HELPERS = ("uniform", "causal_mask", "repeat")

Scope = frozenset[str]


def lower(let: Mapping[str, Json], result: Json, *, seed: int, rank: int, ranks: int) -> Json:
    """Returns the program of one rank.

    Raises:
        FieldError: An expression is malformed or too large.
    """
    return _Lowering(seed, rank, ranks).program(let, result)


def words_used(let: Mapping[str, Json], result: Json, *, ranks: int) -> frozenset[str]:
    """Returns the vocabulary's words in any rank's program, with the dtypes of its arrays."""
    lowerings = [_Lowering(0, rank, ranks) for rank in range(ranks)]
    for lowering in lowerings:
        lowering.program(let, result)
    return frozenset(word for lowering in lowerings for word in lowering.words)


@dataclass
class _Lowering:
    seed: int
    rank: int
    ranks: int
    values: int = 0
    filled_values: int = 0
    words: frozenset[str] = frozenset()

    def program(self, let: Mapping[str, Json], result: Json) -> Json:
        return self.bindings(let, "let", result, "result", frozenset())

    def expression(self, value: Json, field: str, scope: Scope) -> Json:
        if isinstance(value, str):
            return self.string(value, field, scope)
        if isinstance(value, list):
            return self.form(value, field, scope)
        if isinstance(value, dict):
            items = {k: self.expression(v, f"{field}.{k}", scope) for k, v in value.items()}
            return ["dict", items]
        if isinstance(value, float) and not math.isfinite(value):
            raise FieldError(field, 'not a finite number; write an array: "float32[] inf"')
        return ["constant", value]

    def string(self, text: str, field: str, scope: Scope) -> Json:
        if text in scope:
            return ["variable", text]
        if text in WORDS:
            self.words |= {text}
            return ["word", WORDS[text], text]
        if len(text) > 1 and text[0] == text[-1] == "'":
            return ["constant", text[1:-1]]
        try:
            if literal := arrays.parse(text):
                return self.array(literal, field)
        except ValueError as error:
            raise FieldError(field, str(error)) from None
        known = [*sorted(scope), *WORDS, *_FORMS]
        raise FieldError(field, f"{brief(text)} is not defined here; {suggest(text, known)}")

    def array(self, literal: arrays.Literal, field: str) -> Json:
        self.words |= {literal.dtype}
        if literal.is_filled:
            self.filled_values += literal.count
        else:
            self.values += literal.count
        if (
            self.values > MAX_VALUES
            or max([self.filled_values, *literal.shape]) > MAX_FILLED_VALUES
        ):
            raise FieldError(
                field,
                f"a case may hold {MAX_VALUES:,} array values, and {MAX_FILLED_VALUES:,} in "
                "arrays filled with one value; use smaller arrays",
            )
        seed = f"{self.seed}/{self.rank}/{field}"
        data = literal.to_bytes() if literal.values else literal.draw(seed)
        return ["array", literal.dtype, literal.shape, data.hex()]

    def form(self, items: list[Json], field: str, scope: Scope) -> Json:
        match items:
            case ["fn", list(parameters), body]:
                names = [_name(name, f"{field}[1]") for name in parameters]
                return ["fn", field, names, self.expression(body, f"{field}[2]", scope | {*names})]
            case ["fn", *_]:
                raise FieldError(field, 'write a function as ["fn", [PARAMETER, ...], BODY]')
            case ["let", dict(let), body]:
                return self.bindings(let, f"{field}[1]", body, f"{field}[2]", scope)
            case ["let", *_]:
                raise FieldError(field, 'write it as ["let", {NAME: VALUE, ...}, BODY]')
            case ["by_rank", *choices] if len(choices) == self.ranks:
                return self.expression(choices[self.rank], f"{field}[{self.rank + 1}]", scope)
            case ["by_rank", *_]:
                raise FieldError(field, f"give one value for each of the {self.ranks} ranks")
        return self.call(items, field, scope)

    def bindings(
        self, let: Mapping[str, Json], let_field: str, body: Json, body_field: str, scope: Scope
    ) -> Json:
        nodes = {}
        for name, value in let.items():
            nodes[_name(name, let_field)] = self.expression(value, f"{let_field}.{name}", scope)
            scope |= {name}
        return ["let", nodes, self.expression(body, body_field, scope)]

    def call(self, items: list[Json], field: str, scope: Scope) -> Json:
        callee = self.expression(items[0], f"{field}[0]", scope) if items else None
        if callee is None or callee[0] in ("constant", "array", "dict"):
            raise FieldError(field, 'a list is a call; write a list of values as ["list", ...]')
        takes_sizes = callee[:2] == ["word", "layer"] or items[0] in _SIZED_HELPERS
        if takes_sizes and any(isinstance(item, int) and item > MAX_SIZE for item in items):
            raise FieldError(field, f"the sizes given to {items[0]} may be at most {MAX_SIZE}")
        return ["call", callee, *self.arguments(items, field, scope)]

    def arguments(
        self, items: list[Json], field: str, scope: Scope
    ) -> tuple[list[Json], dict[str, Json]]:
        args: list[Json] = []
        kwargs: dict[str, Json] = {}
        rest = iter(range(1, len(items)))
        for index in rest:
            item, place = items[index], f"{field}[{index}]"
            if isinstance(item, str) and item.startswith(":"):
                if next(rest, None) is None or item[1:] in kwargs:
                    raise FieldError(place, f"give the keyword {item} once, with a value after it")
                kwargs[item[1:]] = self.expression(items[index + 1], f"{field}.{item[1:]}", scope)
            elif kwargs:
                raise FieldError(place, "move positional arguments before the keywords")
            else:
                args.append(self.expression(item, place, scope))
        return args, kwargs


def _name(name: Json, field: str) -> str:
    check_type(name, field, str)
    if not name.isidentifier() or name in _FORMS:
        raise FieldError(field, f"{name!r} cannot be a name; use another, like `model` or `x_2`")
    return str(name)
