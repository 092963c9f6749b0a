"""What a comparison does once the gem reports Metal. Here the real gem stays on the CPU."""

import json
from dataclasses import replace

import pytest

from ruby_parity.judging import comparison, ledger
from ruby_parity.judging.verdicts import Verdict
from ruby_parity.reading import cases
from ruby_parity.running import recordings


def told_metal(sides):
    told = {file: {**gem, "device": "metal"} for file, gem in sides.provenance.items()}
    return replace(sides, provenance=told)


def test_float64_is_skipped_on_metal_and_runs_on_the_cpu():
    chosen = cases.select(cases.load(cases.BUILT_IN), "dtypes/every-bit")
    with comparison.start(chosen, None, ledger.Ledger(ledger.BUILT_IN), "cpu", 60) as sides:
        on_cpu = [result.verdict for result in sides.run(chosen)]
        skipped, kept = told_metal(sides).run(chosen)
    assert on_cpu == [Verdict.IDENTICAL] * 2
    assert (skipped.verdict, kept.verdict) == (Verdict.SKIPPED, Verdict.IDENTICAL)
    assert "float64" in skipped.reason


@pytest.fixture
def record_on_metal(ruby):
    def record(path, ledger_path=ledger.BUILT_IN):
        chosen = cases.load([path])
        with comparison.start(chosen, ruby, ledger.Ledger(ledger_path), "cpu", 60) as sides:
            sides = told_metal(sides)
            return sides.record(list(sides.run(chosen)))

    return record


def test_a_recording_from_metal_leaves_out_what_cannot_run_there(record_on_metal, case_file):
    path = case_file(*({"name": dtype, "result": f"{dtype}[2]"} for dtype in ("float64", "int8")))
    record_on_metal(path)
    assert list(recordings.load(path).cases) == ["int8"]


def test_the_ledger_takes_no_results_from_metal(record_on_metal, case_file, copied, tmp_path):
    halved = ["average_gradients", {"a.b": "float32[1] 1"}, ["group_of_size", 2]]
    versions = [recordings.load(copied).provenance["gem"]]
    fault = {"reason": "Dots.", "gem_versions": versions, "cases": {"dots": {}}}
    own = tmp_path / "ledger.json"
    own.write_text(json.dumps({"format": 1, "divergences": [fault]}))
    (result,) = record_on_metal(case_file({"name": "dots", "result": halved}), own)
    assert "--record with --device cpu" in result.reason
    assert not ledger.Ledger(own).entries["dots"].is_pinned
