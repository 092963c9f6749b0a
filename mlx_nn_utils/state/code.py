"""What a piece of code can read, told from its bytecode.

A *path* is a variable and the constant steps that follow it at once: ``self.config["rate"]`` reads
one entry, and says nothing of the rest of ``self``. Any other instruction ends the path. Code with
an instruction or an operand that is not known here may read all that it has a name for.
"""

import dis
import re
from collections.abc import Hashable, Iterator
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple


class Key(NamedTuple):
    """The step ``[value]`` or ``.get(value)``. An attribute's step is its name."""

    value: Hashable


Steps = tuple[str | Key, ...]
Path = tuple[str, Steps]


class Uses(NamedTuple):
    """What some code and the functions inside it use, in a fixed order."""

    global_paths: tuple[Path, ...]
    cell_paths: tuple[Path, ...]
    self_paths: tuple[Steps, ...]
    """The paths that start at the first argument."""
    names: tuple[str, ...]
    """The attributes that it names on objects other than its globals and cells."""
    imports: tuple[str, ...]
    """The modules that it imports, with leading dots if relative."""
    constructs: bool
    """It may call the class of an object, as in ``type(self)(...)``."""
    reflects: bool
    """It reads attributes that it does not name."""
    reads_globals: bool
    """It reads globals that it does not name."""
    unrepeatable: tuple[str, ...]
    """Its calls that give something new each time."""


# Each instruction becomes one letter, so that a path is a regular expression. A lower-case letter
# loads and its capital stores: g a global, v a variable, a an attribute, i an item. c is a
# constant, d and e copy the top one and two of the stack, and a digit is a call's argument count.
# The rest: n names an attribute, m imports, r reflects, = tests for equality, and ? is unknown.
_LETTERS = {
    **dict.fromkeys(("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"), "g"),
    **dict.fromkeys(("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_NAME", "DELETE_NAME"), "G"),
    **dict.fromkeys(("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"), "v"),
    **dict.fromkeys(("STORE_DEREF", "DELETE_DEREF"), "V"),
    **dict.fromkeys(("LOAD_ATTR", "LOAD_METHOD"), "a"),
    **dict.fromkeys(("STORE_ATTR", "DELETE_ATTR"), "A"),
    **dict.fromkeys(("LOAD_SUPER_ATTR", "IMPORT_FROM"), "n"),
    **dict.fromkeys(("STORE_SUBSCR", "DELETE_SUBSCR"), "I"),
    **dict.fromkeys(("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT"), "c"),
    "BINARY_SUBSCR": "i",
    "DUP_TOP": "d",
    "DUP_TOP_TWO": "e",
    "IMPORT_NAME": "m",
    "MATCH_CLASS": "r",
    "CONTAINS_OP": "=",
}
_IGNORED = frozenset({"EXTENDED_ARG", "NOP", "NOT_TAKEN", "PRECALL", "PUSH_NULL", "RESUME"})
_CALLS = frozenset({"CALL", "CALL_FUNCTION", "CALL_METHOD"})
_VARIABLES = re.compile(r"(_?(LOAD|STORE|DELETE)_FAST(_BORROW|_CHECK|_AND_CLEAR)?)+")
_CELLS = frozenset({"LOAD_CLOSURE", "MAKE_CELL"})
_HAS_NAME = frozenset(dis.hasname + dis.haslocal + dis.hasfree)
_STACK_ONLY = re.compile(
    "(ASYNC|BEFORE|BINARY|BUILD|CALL|CHECK|COMPARE|COPY|DICT|END|FOR|FORMAT|GET|INPLACE|JUMP|LIST"
    "|MATCH|POP|RETURN|ROT|SET|SETUP|UNARY|UNPACK|YIELD)_.*|CLEANUP_THROW|CONVERT_VALUE|GEN_START"
    "|IS_OP|KW_NAMES|LOAD_(ASSERTION_ERROR|BUILD_CLASS|LOCALS|SPECIAL)|MAKE_FUNCTION|MAP_ADD|SEND"
    "|PREP_RERAISE_STAR|PUSH_EXC_INFO|RAISE_VARARGS|RERAISE|STORE_SLICE|SWAP|TO_BOOL|WITH_EXCEPT_START"
)
"""The other instructions of Python 3.10 to 3.15, which reach only what is on the stack."""
_STEP = re.compile(r"(?P<get>ac(?:1|[cgv]2))|(?P<attribute>d?a|A)|(?P<item>ce*i|cI)")
_NAMED_ACCESS = re.compile(r"c(?:2|[cgv]3)")

CONSTRUCTORS = ("__init__", "__new__")
EQUALITY = ("__eq__", "__ne__")

_SEARCHES = frozenset({"count", "index", "remove"})
_ACCESSORS = frozenset({"getattr", "hasattr", "setattr", "delattr"})
_GLOBALS_READERS = frozenset({"globals", "eval", "exec"})
_LOCALS_READERS = frozenset({"locals", "eval", "exec"})
_IMPORTERS = frozenset({"import_module", "__import__", "modules"})
NEW_EACH_TIME = frozenset(
    {"default_rng", "RandomState", "SeedSequence", "Random", "now", "utcnow", "today"}
)


@lru_cache(maxsize=8192)
def uses_of(code: CodeType) -> Uses:
    """Read ``code`` and the functions inside it."""
    own = _Bytecode(code)
    inner = [uses_of(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    is_unknown = "?" in own.letters
    global_paths, variable_paths, names = _all_paths(code) if is_unknown else own.paths()
    reflects = is_unknown or "r" in own.letters or "__dict__" in code.co_names
    global_paths += [path for uses in inner for path in uses.global_paths]
    variable_paths += [path for uses in inner for path in uses.cell_paths]
    first = code.co_varnames[0] if code.co_argcount else None
    reads_locals = own.loads(_LOCALS_READERS) or bool(own.bare_calls(frozenset({"vars"})))
    if reads_locals:
        variable_paths += [(name, ()) for name in code.co_freevars]
    if first and (reads_locals or "super" in code.co_names):
        variable_paths.append((first, ()))
    for root, steps in variable_paths:
        if root not in code.co_freevars:
            names += attribute_names(steps)
    cells = set(code.co_freevars) - {"__class__"}  # That one only serves super().
    return Uses(
        _unique(global_paths),
        _unique([path for path in variable_paths if path[0] in cells]),
        _unique([steps for root, steps in variable_paths if root == first]),
        _unique(_less_constructors(names), own.comparisons(), *(uses.names for uses in inner)),
        _unique(own.imports(), *(uses.imports for uses in inner)),
        is_unknown or own.constructs() or any(uses.constructs for uses in inner),
        reflects or any(uses.reflects for uses in inner),
        own.loads(_GLOBALS_READERS) or any(uses.reads_globals for uses in inner),
        _unique(own.bare_calls(NEW_EACH_TIME), *(uses.unrepeatable for uses in inner)),
    )


def _all_paths(code: CodeType) -> tuple[list[Path], list[Path], list[str]]:
    variables = (*code.co_varnames, *code.co_freevars)
    names = [*code.co_names, *EQUALITY]
    return [(name, ()) for name in code.co_names], [(name, ()) for name in variables], names


def attribute_names(steps: Steps) -> list[str]:
    """List the attributes that ``steps`` may name."""
    return _less_constructors([step if isinstance(step, str) else "get" for step in steps])


def _less_constructors(names: list[str]) -> list[str]:
    """``super().__init__()`` does not mean that every object's constructor may run."""
    return [name for name in names if name not in CONSTRUCTORS]


def _unique(*groups: Any) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(item for group in groups for item in group))


class _Bytecode:
    """One code object's instructions, as letters with a value each."""

    def __init__(self, code: CodeType) -> None:
        self._code = code
        tokens = [token for each in dis.get_instructions(code) for token in _tokens(code, each)]
        self.letters = "".join(letter for letter, _ in tokens)
        self._values = [value for _, value in tokens]

    def paths(self) -> tuple[list[Path], list[Path], list[str]]:
        """Give the paths from globals, those from variables, and the attributes in no path."""
        paths: dict[int, Path] = {}
        in_paths: set[int] = set()
        for start in self._find("[gGvV]"):
            steps, end = self._steps(start + 1) if self.letters[start].islower() else ([], start)
            in_paths.update(range(start, end))
            if self._is_named_access(start, end):
                steps.append(self._values[end])
                del paths[start - 1]
            paths[start] = self._values[start], tuple(steps)
        return (
            [path for start, path in paths.items() if self.letters[start] in "gG"],
            [path for start, path in paths.items() if self.letters[start] in "vV"],
            [self._values[at] for at in self._find("[aAn]") if at not in in_paths],
        )

    def imports(self) -> list[str]:
        """List the modules in import statements, and those that an importer may be given."""
        known = [at for at in self._find("ccm") if type(self._values[at]) is int]
        found = ["." * self._values[at] + self._values[at + 2] for at in known]
        if "?" in self.letters or len(known) < self.letters.count("m"):
            found = ["." * level + name for name in self._code.co_names for level in range(9)]
        if not _IMPORTERS.isdisjoint(self._code.co_names):
            found += [constant for constant in self._code.co_consts if isinstance(constant, str)]
        return found

    def comparisons(self) -> tuple[str, ...]:
        """Name the methods for equality, if the code may compare one object with another."""
        compares = re.search("[^c]=", self.letters) or _SEARCHES & set(self._code.co_names)
        return EQUALITY if compares else ()

    def constructs(self) -> bool:
        """Tell whether the code takes an object's class for more than one of its attributes."""
        taken = [at for at in self._find("g(?![gv]a*1a)") if self._values[at] == "type"]
        taken += [at for at in self._find("a(?!a)") if self._values[at] == "__class__"]
        return bool(taken) and self._code.co_name not in EQUALITY

    def loads(self, names: frozenset[str]) -> bool:
        """Tell whether the code loads one of these globals or builtins."""
        if "?" in self.letters:
            return not names.isdisjoint(self._code.co_names)
        return any(self._values[at] in names for at in self._find("g"))

    def bare_calls(self, names: frozenset[str]) -> list[str]:
        """List which of ``names`` are called without arguments."""
        return [self._values[at] for at in self._find("[ag]0") if self._values[at] in names]

    def _find(self, pattern: str) -> Iterator[int]:
        return (match.start() for match in re.finditer(pattern, self.letters))

    def _steps(self, at: int) -> tuple[list[str | Key], int]:
        steps: list[str | Key] = []
        while match := _STEP.match(self.letters, at):
            if match["get"] and self._values[at] != "get":
                return [*steps, self._values[at]], at + 1
            if match["attribute"]:
                steps.append(self._values[match.end() - 1])
            else:
                key = self._values[at + bool(match["get"])]
                if type(key) not in (str, int):
                    break
                steps.append(Key(key))
            at = match.end()
            if match[0][-1].isupper():
                break
        return steps, at

    def _is_named_access(self, start: int, end: int) -> bool:
        """Tell whether a path is the object in ``getattr(object, "constant")``, or the like."""
        return (
            self.letters[start - 1 : start] == "g"
            and self._values[start - 1] in _ACCESSORS
            and bool(_NAMED_ACCESS.match(self.letters, end))
            and isinstance(self._values[end], str)
        )


def _tokens(code: CodeType, instruction: dis.Instruction) -> Iterator[tuple[str, Any]]:
    name, value = instruction.opname, instruction.argval
    if instruction.is_jump_target:  # The stack may come from elsewhere, so no path goes on.
        yield ".", None
    if not _is_known(code, instruction):
        yield "?", None
    elif actions := re.findall("(LOAD|STORE|DELETE)_FAST", name):  # One or two variables.
        for action, variable in zip(actions, value if len(actions) > 1 else [value], strict=True):
            is_cell = variable in code.co_cellvars or variable in code.co_freevars
            yield "." if is_cell else "v" if action == "LOAD" else "V", variable
    elif name in _CALLS:
        yield str(min(value, 9)), None
    elif name == "COMPARE_OP" and value not in ("<", "<=", ">", ">="):
        yield "=", None
    elif name == "COPY":
        yield {1: "d", 2: "e"}.get(value, "."), None
    elif name == "BINARY_OP" and instruction.argrepr == "[]":
        yield "i", None
    elif name not in _IGNORED:
        yield _LETTERS.get(name, "."), value


def _is_known(code: CodeType, instruction: dis.Instruction) -> bool:
    """Tell whether an instruction is one of those above, with the operand that they have."""
    name, value = instruction.opname, instruction.argval
    if _LETTERS.get(name, ".") in "gGaAnm":
        return value in code.co_names
    if _VARIABLES.fullmatch(name) or name in _CELLS or _LETTERS.get(name, ".") in "vV":
        operands = value if isinstance(value, tuple) else (value,)
        variables = (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
        return len(operands) == (name.count("FAST") or 1) and all(x in variables for x in operands)
    if name in _CALLS or name == "COPY":
        return isinstance(value, int)
    is_listed = name in _LETTERS or name in _IGNORED or _STACK_ONLY.fullmatch(name)
    return bool(is_listed) and instruction.opcode not in _HAS_NAME
