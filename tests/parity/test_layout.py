"""Each folder of the harness keeps to what its __init__.py says."""

import ast
from pathlib import Path

import pytest

import ruby_parity

PACKAGE = Path(ruby_parity.__file__).parent
FROM_THE_TOP = ["cli", "judging", "running", "reading"]


def imports_in(folder):
    """Gives the dotted name of all that a folder's files import, with the file."""
    for file in (PACKAGE / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((alias.name, file) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{file} has a relative import"
                yield from ((f"{node.module}.{alias.name}", file) for alias in node.names)


def test_all_code_has_a_place_in_the_order():
    tops = {file.relative_to(PACKAGE).parts[0] for file in PACKAGE.rglob("*.py")}
    assert {top.removesuffix(".py") for top in tops} == {"__init__", "__main__", *FROM_THE_TOP}


@pytest.mark.parametrize("folder", FROM_THE_TOP[1:])
def test_a_folder_imports_only_from_those_below_it(folder):
    used = {name.split(".")[1] for name, _ in imports_in(folder) if name.startswith("ruby_parity.")}
    assert folder in used
    assert used <= set(FROM_THE_TOP[FROM_THE_TOP.index(folder) :])


@pytest.mark.parametrize(("module", "home"), [("mlx", "runners"), ("subprocess", "running")])
def test_mlx_and_processes_stay_in_one_folder(module, home):
    assert {file.parent.name for name, file in imports_in(".") if name.startswith(module)} == {home}
