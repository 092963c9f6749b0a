"""The library keeps to the order of folders in docs/architecture.md."""

import ast
import re
from importlib.util import resolve_name

import pytest
from scripts import ROOT, run

PACKAGE = ROOT / "mlx_nn_utils"
FILES = sorted(PACKAGE.rglob("*.py"))
FROM_THE_TOP = [
    *("__main__", "commands", "finetune", "__init__", "lm"),
    *("mirror", "training", "planning", "compiling"),
    *("optimizers", "norms", "distributed", "chunking", "recompute", "offloading", "engine"),
    *("policies", "modules", "advice"),
    *("state", "_mlx", "rows", "precision", "trees", "errors"),
]


def places_imported_by(file):
    package = ".".join(file.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{base}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for top, place, *_ in (f"{name}.__init__".split(".") for name in names):
            if top == PACKAGE.name:
                yield place if place in FROM_THE_TOP else "__init__"


@pytest.mark.parametrize("file", FILES, ids=lambda file: str(file.relative_to(PACKAGE)))
def test_a_file_imports_only_from_its_own_place_and_those_below(file):
    own = FROM_THE_TOP.index(file.relative_to(PACKAGE).parts[0].removesuffix(".py"))
    assert set(places_imported_by(file)) <= set(FROM_THE_TOP[own:])


def test_each_note_is_written_once_and_listed_in_the_docs():
    source = "\n".join(file.read_text() for file in FILES)
    written = re.findall(r"^ *Note \[(.+)\]$", source, re.M)
    listed = re.findall(r"^\| \[(.+?)\] \|", (ROOT / "docs/architecture.md").read_text(), re.M)
    assert sorted(written) == sorted(set(re.findall(r"Note \[(.+?)\]", source))) == sorted(listed)


def test_importing_needs_only_mlx_and_probes_nothing(tmp_path):
    code = """
import ctypes, sys, types
import mlx.core as mx
ctypes.c_size_t.from_address = lambda _: types.SimpleNamespace(value=0)
import mlx_nn_utils
print("numpy" in sys.modules, mlx_nn_utils.contains_array_leaf([mx.ones(1)]))
try:
    mlx_nn_utils.remat(mx.sin)(mx.ones(1))
except RuntimeError as error:
    print(error)
"""
    output = run("-c", code, cwd=tmp_path)
    assert output.startswith("False True\n[mlx_nn_utils] This MLX version lays its arrays out")
