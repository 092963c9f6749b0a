"""The harness must notice a wrong library. planted/sitecustomize.py makes it wrong."""

import os
from pathlib import Path

import pytest

from ruby_parity.reading import cases

pytestmark = pytest.mark.slow


@pytest.fixture
def plant(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent / "planted"), prepend=os.pathsep)
    return lambda fault: monkeypatch.setenv("PLANTED_FAULT", fault)


@pytest.mark.parametrize(
    ("fault", "case", "evidence"),
    [
        (
            "average_gradients=moved_boundary",
            "buckets/size-8-gives-2-2-2",
            'python  ["4 float32", "2 float32"]',
        ),
        (
            "average_gradients=no_division",
            "groups/any-object-with-a-size-supplies-the-divisor",
            'at result["w"], value 0 of float32[2,2] (4 of 4 differ)',
        ),
        (
            "average_gradients=no_shortcut_for_one_rank",
            "groups/one-process-returns-the-input",
            'at averages[0]["returned_input"]',
        ),
        (
            "value_and_grad=no_shortcut_for_no_parameters",
            "value_and_grad/shortcut-with-only-empty-containers",
            "Python differs from the gem",
        ),
        (
            "checkpoint=no_recomputation",
            "checkpoint/backward-runs-it-once-more",
            'at calls["let.forward"]\n    gem     2\n    python  1',
        ),
        (
            "contains_array_leaf=crash",
            "contains_array_leaf/nil",
            "the last words of the runner",
        ),
    ],
    ids=lambda value: value.partition("=")[2],
)
def test_a_planted_fault_fails_its_case(harness, plant, fault, case, evidence):
    plant(fault)
    run = harness("--gem", "recorded", "-k", case)
    assert run.returncode == 1, run.stdout + run.stderr
    assert f"FAILED {case}" in run.stdout
    assert evidence in run.stdout


@pytest.mark.usefixtures("ruby")
def test_the_fuzzer_saves_a_failure_that_passes_once_mended(harness, plant, tmp_path):
    plant("contains_array_leaf=crash")
    assert harness("--fuzz", 20, "-k", "fuzz-leaves", cwd=tmp_path).returncode == 1
    saved = sorted((tmp_path / "parity-failures").iterdir())
    assert {case.group for case in cases.load(saved)} == {"fuzz-leaves"}
    plant("")
    assert harness(*saved).returncode == 0
