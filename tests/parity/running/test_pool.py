"""How runners fail. The processes here are fakes and stubs, so nothing here proves parity."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from ruby_parity.reading.errors import HarnessError
from ruby_parity.running import pool
from ruby_parity.running.pool import RunnerPool

pytestmark = pytest.mark.slow

GREETING = {"device": "cpu", "ranks": 1}


@pytest.fixture
def killed(fp, monkeypatch):
    """The fake processes that were killed. Their ids are made up, so no signal may be sent."""
    ids = []
    monkeypatch.setattr(os, "killpg", lambda pid, number: ids.append((pid, number)))
    return ids


def register(fp, killed, *, greeting=GREETING, status=None):
    """Fakes a runner that greets, then ends with `status` at its first request, or hangs."""

    def behave(process):
        mailbox = Path(process.args[1])
        (mailbox / "0.log").write_text("its last words")
        if greeting:
            (mailbox / "draft").write_text(json.dumps(greeting))
            (mailbox / "draft").replace(mailbox / "0.0.reply")
        while not killed and (status is None or (greeting and not any(mailbox.glob("*.request")))):
            time.sleep(0.005)
        process.returncode = status or 0

    return fp.register(["runner", fp.any()], callback=behave)


@pytest.mark.parametrize(
    ("status", "error", "cause"),
    [(-11, "crash", "ended with status -11"), (None, "hang", "no answer in 0.5 s")],
)
def test_a_crash_or_a_hang_is_the_reply_with_the_stderr(fp, killed, status, error, cause):
    recorder = register(fp, killed, status=status)
    with closing(RunnerPool([("runner",)], "ring", timeout=0.5)) as runners:
        runners.start("cpu")
        (reply,) = runners.ask([{}])
    assert reply["error"] == error
    assert cause in reply["message"]
    assert "its last words" in reply["message"]
    assert killed == [(recorder.first_call.pid, signal.SIGKILL)]
    assert not Path(recorder.first_call.args[1]).exists()


@pytest.mark.parametrize(
    ("behaviour", "device", "message"),
    [
        ({"greeting": None, "status": 1}, "cpu", "did not start(?s:.*)its last words"),
        ({"greeting": {**GREETING, "ranks": 2}}, "cpu", "did not join up"),
        ({}, "gpu", "not on Metal"),
    ],
)
def test_a_bad_start_stops_the_run(fp, killed, behaviour, device, message):
    register(fp, killed, **behaviour)
    runners = RunnerPool([("runner",)], "ring", timeout=5)
    with closing(runners), pytest.raises(HarnessError, match=message):
        runners.start(device)
    assert len(killed) == 1


def test_a_missing_program_is_named():
    runners = RunnerPool([("/no/such/runner",)], "ring", timeout=5)
    with closing(runners), pytest.raises(HarnessError, match="cannot start /no/such/runner"):
        runners.start("cpu")


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def test_a_runner_that_ignores_sigterm_ends_with_its_children(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "_MIN_START_SECONDS", 1)
    script = f"trap '' TERM; sleep 60 & echo $$ $! > '{tmp_path}/ids'; wait"
    runners = RunnerPool([("sh", "-c", script)], "ring", timeout=1)
    with closing(runners), pytest.raises(HarnessError, match="no answer"):
        runners.start("cpu")
    ids = (tmp_path / "ids").read_text().split()
    assert wait_until(lambda: not any(map(is_running, ids)))


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_stopping_the_harness_leaves_no_runner(tmp_path, monkeypatch, stop):
    log = tmp_path / "ids"
    (tmp_path / "sitecustomize.py").write_text(
        f"import os\nwith open({str(log)!r}, 'a') as log: print(os.getpid(), file=log)"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    command = [sys.executable, "-m", "ruby_parity", "--gem", "recorded", "-k", "buckets/"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as harness:
        # The harness, its first runner, and then both ranks of a ring.
        assert wait_until(lambda: log.exists() and len(log.read_text().split()) >= 4)
        harness.send_signal(stop)
        complaint = harness.communicate(timeout=30)[1]
    if stop != signal.SIGKILL:
        assert (harness.returncode, complaint.strip()) == (2, b"ruby_parity: interrupted")
    assert wait_until(lambda: not any(map(is_running, log.read_text().split())))


def test_a_runner_gets_full_float32_and_no_spinning_whatever_the_shell_says(monkeypatch):
    monkeypatch.setenv("MLX_ENABLE_TF32", "1")
    monkeypatch.setenv("MLX_METAL_FAST_SYNCH", "1")
    script = "echo tf32=$MLX_ENABLE_TF32 spin=$MLX_METAL_FAST_SYNCH; exit 1"
    runners = RunnerPool([("sh", "-c", script)], "ring", timeout=5)
    with closing(runners), pytest.raises(HarnessError, match="tf32=0 spin=0"):
        runners.start("cpu")
