"""The benchmarks' own machinery. Nothing here depends on a time."""

import os
import sys

import mlx.core as mx
import pytest
from scripts import ROOT, run

from benchmarks import commands
from benchmarks.commands import Command, CommandError, CommandRace, Outcome, race_commands
from benchmarks.measure import Figure, Race, race
from benchmarks.report import table


@pytest.mark.parametrize("wrong", [1.01, float("nan")])
def test_contenders_that_disagree_are_not_measured(wrong):
    contenders = {
        "plain": lambda: (mx.array(1e6), {"w": mx.ones(2)}),
        "ours": lambda: (mx.array(1e6), {"w": mx.full(2, wrong)}),
    }
    with pytest.raises(AssertionError, match="ours is off"):
        race("Test", contenders, 1)


def test_memory_is_the_peak_above_what_was_resident():
    resident = mx.arange(2**22)
    mx.eval(resident)
    contenders = {f"{n} MiB": lambda n=n: mx.arange(n * 2**18) for n in (1, 4)}
    figure = race("Test", contenders, 2, None).figure("memory", "1 MiB", "4 MiB")
    assert figure.ratios == pytest.approx([0.25, 0.25], rel=0.05)


@pytest.mark.parametrize(
    ("target", "verdict"), [(2, "2: met"), (1, "1: met in some rounds"), (0.4, "0.4: missed")]
)
def test_a_row_has_the_spread_and_the_verdict(target, verdict):
    row = table([Figure("Work", "ms", [1, 4, 6], "stock", [2, 2, 2], target)]).splitlines()[-1]
    assert row == f"| Work | 4 ms | stock: 2 ms | 2 (0.5 to 3) | {verdict} |"


def test_the_drawing_labels_each_peak(tmp_path):
    lengths = pytest.importorskip("benchmarks.lengths", exc_type=ModuleNotFoundError)
    peaks = {"mlx-lm": 1234, "checkpointed": 456, "streamed": 78}
    result = Race("", {name: {"memory": [peak]} for name, peak in peaks.items()})
    lengths.draw({128: result, 256: result}, tmp_path / "new" / "plot.svg")
    drawing = (tmp_path / "new" / "plot.svg").read_text()
    assert [drawing.count(f">{peak:,}<") for peak in peaks.values()] == [2, 2, 2]


@pytest.mark.exhaustive
def test_the_command_names_the_machine_and_reports_a_group():
    output = run("-m", "benchmarks", "recompute", "--rounds", 1, cwd=ROOT)
    assert "BLAS on the CPU: " in output
    assert "| 16 layers: memory of checkpoint_inplace |" in output


def test_an_unknown_group_is_named():
    assert "choose from" in run("-m", "benchmarks", "scan", cwd=ROOT, status=2)


_TRAINER = """
import os, sys
import mlx.core as mx
mx.eval(mx.arange(int(sys.argv[1]) * 2**18))
mx.reset_peak_memory()
print(f"\\x1b[1mloss {sys.argv[2]}\\x1b[0m\\nloss 1")
print(os.environ.get("MLX_CPU_CACHE_DIR"))
"""


@pytest.fixture
def trainer(tmp_path, monkeypatch):
    """Make a command that takes so many MiB, and reports this loss."""
    (tmp_path / "trainer.py").write_text(_TRAINER)
    monkeypatch.setitem(commands._ENVIRONMENT, "PYTHONPATH", f"{ROOT}{os.pathsep}{tmp_path}")
    monkeypatch.delenv("PEERS_PYTHON", raising=False)
    monkeypatch.delenv("MLX_CPU_CACHE_DIR", raising=False)
    return lambda name, *words, **more: Command(name, ["trainer", *words], r"loss (\S+)", **more)


def test_commands_give_their_peak_before_any_reset_and_their_losses(trainer):
    result = race_commands("Test", [trainer("ours", "4", "2.5"), trainer("peer", "16", "2.6")], 1)
    assert result.figure("total peak").ratio == pytest.approx(0.25, rel=0.05)
    assert result.outcomes["ours"][0].losses == [2.5, 1]
    result.require_same_first_loss(0.2)
    with pytest.raises(AssertionError, match="first losses differ"):
        result.require_same_first_loss()


def test_each_command_has_a_folder_of_its_own_for_kernels(trainer, tmp_path):
    result = race_commands("Test", [trainer(name, "1", "2") for name in "ab"], 1, tmp_path)
    folders = [outcomes[0].output.splitlines()[-1] for outcomes in result.outcomes.values()]
    assert folders == [str(tmp_path / "a"), str(tmp_path / "b")]


def test_only_an_optional_peer_is_left_out_and_the_table_says_why(trainer, monkeypatch):
    broken = trainer("peer", "many", is_optional=True)
    assert race_commands("Test", [broken], 1).left_out == {"peer": "PEERS_PYTHON is not set"}
    monkeypatch.setenv("PEERS_PYTHON", sys.executable)
    last_line = table(race_commands("Test", [broken], 2).notes()).splitlines()[-1]
    assert last_line.startswith("peer is left out: status 1, ValueError: invalid literal")
    with pytest.raises(CommandError, match="Test: ours failed"):
        race_commands("Test", [trainer("ours", "many")], 1)


def test_the_peer_is_the_fastest_other_command():
    times = {"ours": 1, "slow": 8, "fast": 4}
    outcomes = {name: [Outcome({"time": time}, [], "")] for name, time in times.items()}
    figure = CommandRace("Test", outcomes).figure("time")
    assert (figure.peer_name, figure.ratio) == ("fast", 0.25)
