import json
import shlex
import shutil
import subprocess

import mlx.core as mx
import pytest

from ruby_parity import cli
from ruby_parity.judging import comparison, ledger
from ruby_parity.running import recordings

pytestmark = pytest.mark.slow


def test_python_has_parity_with_the_recordings(harness, tmp_path):
    run = harness("--gem", "recorded", "--json", tmp_path / "report.json", cwd=tmp_path)
    assert run.returncode == 0, run.stdout + run.stderr
    first, *_, last = run.stdout.splitlines()
    assert "RECORDED" in first
    assert last.startswith("PARITY against the RECORDED gem")
    counts = json.loads((tmp_path / "report.json").read_text())["counts"]
    assert counts["identical"] + counts["within tolerance"] >= 120


def test_a_changed_case_fails_and_its_rerun_command_runs_it_alone(harness, copied):
    copied.write_text(copied.read_text().replace("float32[2]", "float32[3]"))
    run = harness("--gem", "recorded", copied)
    assert run.returncode == 1
    assert "has changed since its recording" in run.stdout
    command = shlex.split(run.stdout.partition("rerun: ")[2].splitlines()[0])
    again = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert again.returncode == 1
    assert "gem: 1 failure" in again.stdout.splitlines()[-1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.json"], "absent.json: cannot read it"),
        (["-k", "no such name"], "no case's name contains"),
        (["--gem", "recorded", "--device", "gpu"], "needs both sides on Metal"),
        (["--gem", "recorded", "-k", "mixed_ring/"], "NOTHING RAN"),
    ],
)
def test_a_run_that_cannot_happen_exits_with_2(capsys, arguments, message):
    assert cli.main(arguments) == 2
    output = capsys.readouterr()
    assert message in output.out + output.err
    assert "PARITY" not in output.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--fuzz 0", "above 0"),
        ("--timeout nan", "above 0"),
        ("--fuzz 5 --gem recorded", "need the live gem"),
        ("--fuzz 5 a.json", "draws its own cases"),
        ("--record -k a", "whole recordings"),
        ("--json a.json a.json", "would overwrite"),
    ],
)
def test_options_that_conflict_are_refused(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        cli.main(arguments.split())
    assert message in capsys.readouterr().err


def test_a_report_never_replaces_a_case_file(capsys, copied):
    before = copied.read_bytes()
    with pytest.raises(SystemExit, match="2"):
        cli.main(["--json", str(copied)])
    assert "would overwrite" in capsys.readouterr().err
    assert copied.read_bytes() == before


def test_a_ledger_entry_without_a_case_is_refused(capsys, tmp_path):
    path = tmp_path / "ledger.json"
    path.write_text(ledger.BUILT_IN.read_text().replace("divergences/stream", "no/such-case"))
    assert cli.main(["--list", "--ledger", str(path)]) == 2
    assert "'no/such-case', which is no case" in capsys.readouterr().err


def test_every_report_notes_a_gem_that_the_ledger_does_not_list(capsys, copied, tmp_path):
    version, path = recordings.load(copied).provenance["gem"], tmp_path / "ledger.json"
    path.write_text(ledger.BUILT_IN.read_text().replace(version, "0.1"))
    reports = {f"--{form}": tmp_path / form for form in ("json", "junit", "markdown")}
    options = [f"{option}={file}" for option, file in {"--ledger": path, **reports}.items()]
    assert cli.main(["--gem", "recorded", "-k", "divergences/dropout", *options]) == 0
    for report in [capsys.readouterr().out, *(file.read_text() for file in reports.values())]:
        assert "known divergence" in report
        assert f"does not list gem {version}" in report


@pytest.mark.usefixtures("ruby")
class TestWithTheRealGem:
    def test_a_users_case_is_recorded_and_then_runs_without_the_gem(self, harness, case_file):
        path = case_file({"name": "half", "result": ["divide", "float32[3]", "float32[] 2"]})
        assert "LIVE" in harness("--record", path).stdout.splitlines()[-1]
        assert "gem: 1 identical" in harness("--gem", "recorded", path).stdout

    def test_an_interrupted_recording_leaves_the_old_one(self, copied, monkeypatch):
        before = recordings.path_for(copied).read_bytes()
        copied.write_text(copied.read_text().replace("float32[2]", "float32[3]"))
        run = comparison.Comparison.run

        def interrupted(self, cases):
            yield from run(self, cases[:3])
            raise KeyboardInterrupt

        monkeypatch.setattr(comparison.Comparison, "run", interrupted)
        assert cli.main(["--record", str(copied)]) == 2
        assert recordings.path_for(copied).read_bytes() == before

    def test_recording_pins_a_new_ledger_entry(self, case_file, copied, tmp_path):
        halved = ["average_gradients", {"a.b": "float32[1] 1"}]
        path = case_file({"name": "dots", "ranks": 2, "result": halved})
        versions = [recordings.load(copied).provenance["gem"]]
        fault = {"reason": "Dots.", "gem_versions": versions, "cases": {"dots": {}}}
        own = tmp_path / "ledger.json"
        own.write_text(json.dumps({"format": 1, "divergences": [fault]}))
        assert cli.main(["--record", "--ledger", str(own), str(path)]) == 0
        assert ledger.Ledger(own).entries["dots"].python[0]["result"] == {"a.b": "float32[1] 1"}

    @pytest.mark.skipif(mx.metal.is_available(), reason="this machine has Metal")
    def test_the_gpu_is_refused_without_metal(self, harness, copied):
        run = harness("--device", "gpu", copied)
        assert run.returncode == 2
        assert "not on Metal" in run.stderr


@pytest.mark.skipif(not shutil.which("rake"), reason="rake is not installed")
def test_rake_offers_the_documented_tasks(request):
    listing = subprocess.check_output(["rake", "-T"], cwd=request.config.rootpath, text=True)
    tasks = {line.split()[1].partition("[")[0] for line in listing.splitlines()}
    assert tasks == {"parity", "test", "lint", "bench"} | {
        f"parity:{name}" for name in ("live", "record", "fuzz")
    }
