"""A run's folder is never lost: not to a second run, a failed save or a kill."""

import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from failing import Killed, failing_at
from finetuning import adapters, contents, metrics, ours, refusal
from support import assert_close

from mlx_nn_utils.commands.cli import main

finetune = pytest.importorskip("mlx_nn_utils.finetune")
pytestmark = pytest.mark.slow

OWN = {"notes.txt": b"a", "best/notes.txt": b"b", "run/notes.txt": b"c", "my.safetensors": b"d"}
OWN["20261229_adapters.safetensors"] = b"e"


@pytest.fixture
def quick(flags):
    return [*flags, "--max-seq-length", "4", "--num-layers", "1", "--iters", "2"]


@pytest.mark.parametrize(
    "name", ["adapters.safetensors", "0000100_adapters.safetensors", "best/adapters.safetensors"]
)
def test_a_folder_with_adapters_of_any_tool_is_refused(name, quick, capsys):
    Path("adapters/best").mkdir(parents=True)
    Path("adapters", name).write_bytes(b"weights")
    line = refusal(capsys, *quick)
    assert "--resume" in line
    assert "--overwrite" in line
    assert contents() == {name: b"weights"}
    assert main(["lora", *quick, "--dry-run"]) == 0


def test_overwriting_removes_all_that_a_run_wrote_and_nothing_else(quick):
    ours(*quick, "--keep-best", "--save-every", "1", "--report-to", "tensorboard")
    for name, text in OWN.items():
        Path("adapters", name).write_bytes(text)
    ours(*quick, "--seed", "1")
    expected = ours(*quick, "--seed", "1", folder="fresh")
    assert_close(adapters("adapters"), expected, 0)
    assert OWN.items() <= contents().items()
    assert len(contents()) == len(contents("fresh")) + len(OWN)
    assert len(metrics()) == len(metrics("fresh"))
    assert not Path("adapters/tensorboard").exists()


def test_overwriting_refuses_to_remove_the_start(quick, capsys):
    ours(*quick, "--keep-best")
    Path("link.safetensors").symlink_to("adapters/best/adapters.safetensors")
    before = contents()
    for file in ("./adapters/../adapters/adapters.safetensors", "link.safetensors"):
        line = refusal(capsys, *quick, "--overwrite", "--resume-adapter-file", file)
        assert "which this run starts from" in line
    assert contents() == before


@pytest.mark.parametrize("error", [Killed(), OSError("No space left")], ids=repr)
def test_a_failure_while_overwriting_leaves_the_old_run_or_the_new(error, quick, request):
    quick += ["--keep-best", "--val-batches", "1", "--iters", "1"]
    ours(*quick, "--save-every", "1", "--seed", "1", folder="old")
    new, outcomes = ours(*quick, folder="new"), set()
    for count in itertools.count(step=1 if request.config.getoption("exhaustive") else 4):
        shutil.rmtree("adapters", ignore_errors=True)
        shutil.copytree("old", "adapters")
        with pytest.MonkeyPatch.context() as patch:
            failing_at(count, error, patch)
            try:
                if main(["lora", *quick, "--overwrite"]) == 0:
                    break
            except Killed:
                pass
        outcomes.add(seed := finetune.Run.open("adapters").config.seed)
        kept = {name: text for name, text in contents().items() if not name.startswith(".new/")}
        if seed == 1:
            assert kept == contents("old")
        else:
            assert len(kept) == len(contents("new"))
            assert_close(adapters("adapters"), new, 0)
    assert outcomes == {0, 1}


def test_saved_options_serve_as_a_config_and_overwrite_nothing(quick, capsys):
    expected, again = ours(*quick), ["--train", "-c", "adapters/adapter_config.json"]
    assert "already holds" in refusal(capsys, *again)
    assert_close(ours(*again, folder="again"), expected, 0)


def test_a_live_run_locks_its_folder(quick, capsys):
    lines = []

    def start_another(event):
        if isinstance(event, finetune.events.Planned):
            lines.extend(refusal(capsys, *quick, more) for more in ("--overwrite", "--resume"))

    with finetune.events.listening([start_another]):
        ours(*quick)
    assert ["Another run is using adapters" in line for line in lines] == [True, True]


def test_a_killed_run_leaves_no_lock(quick, capsys):
    os.mkdir("adapters")
    code = "import fcntl, os; fcntl.flock(os.open('adapters', 0), fcntl.LOCK_EX); print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", code], **pipes) as holder:
        holder.stdout.readline()
        assert "Another run" in refusal(capsys, *quick)
        holder.kill()
    assert main(["lora", *quick]) == 0
