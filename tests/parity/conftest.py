"""Fixtures for the tests of the parity harness."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ruby_parity.reading import cases
from ruby_parity.running import gem, recordings

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def _runners_find_the_checkout(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)


@pytest.fixture
def ruby():
    """The command that runs the real gem."""
    return gem.find("auto") or pytest.skip("the Ruby gem mlx is not installed")


@pytest.fixture
def harness():
    """Runs the command line in a process of its own."""

    def run(*arguments, **options):
        command = [sys.executable, "-m", "ruby_parity", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)

    return run


@pytest.fixture
def case_file(tmp_path):
    """Writes cases to a file."""

    def write(*entries, **settings):
        path = tmp_path / "mine.json"
        path.write_text(json.dumps({"format": 1, **settings, "cases": entries}))
        return path

    return write


@pytest.fixture
def make_case():
    """Builds one case from its result and other fields."""
    return lambda result=1, **fields: cases.build(
        {"name": "mine/one", "result": result, **fields}, Path("mine.json")
    )


@pytest.fixture
def copied(tmp_path):
    """A copy of a built-in case file that needs one process only, with its recording."""
    source = next(path for path in cases.BUILT_IN if path.stem == "contains_array_leaf")
    target = tmp_path / source.name
    recordings.path_for(target).parent.mkdir()
    shutil.copy(recordings.path_for(source), recordings.path_for(target))
    return Path(shutil.copy(source, target))
