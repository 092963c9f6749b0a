import pytest

from ruby_parity.reading.errors import HarnessError
from ruby_parity.running import sides

pytestmark = pytest.mark.slow


def test_a_hang_fails_its_own_case_and_the_next_one_runs(make_case):
    only_one_rank_reduces = ["average_gradients", ["by_rank", "float32[1] 1", None]]
    both_reduce = ["average_gradients", ["by_rank", "float32[2] 1 2", "float32[2] 2 4"]]
    python = sides.Side("Python", sides.PYTHON, timeout=3)
    with python.running():
        waiting, fallen_back = python.run(make_case(only_one_rank_reduces, ranks=2))
        after = python.run(make_case(both_reduce, ranks=2))
    assert waiting["error"] == "hang"
    assert "AveragingFallbackWarning" in waiting["message"]
    assert fallen_back["averages"] == [{"returned_input": True, "reductions": []}]
    assert [outcome["result"] for outcome in after] == ["float32[2] 1.5 3"] * 2


def test_a_mixed_ring_really_starts_the_other_runner(make_case):
    python = sides.Side("Python", sides.PYTHON, even_ranks=("/no/such/partner",))
    with python.running(), pytest.raises(HarnessError, match="cannot start /no/such/partner"):
        python.run(make_case(ranks=2, mixed=True))


def test_a_group_in_the_environment_does_not_reach_a_single_runner(make_case, monkeypatch):
    monkeypatch.setenv("MLX_HOSTFILE", "/no/such/file")
    monkeypatch.setenv("MLX_RANK", "3")
    python = sides.Side("Python", sides.PYTHON)
    with python.running():
        (alone,) = python.run(make_case(["world"]))
        (broken,) = python.run(make_case(["world"], backend="broken"))
    assert (alone["result"], broken["error"]) == ("<object>", "other")
