from ruby_parity.reading import cases, fuzz
from ruby_parity.running import sides


def test_a_case_depends_only_on_the_seed_and_its_number():
    assert fuzz.draw(30, seed=1) == fuzz.draw(60, seed=1)[:30]
    assert len({case.digest for case in fuzz.draw(30, seed=1) + fuzz.draw(30, seed=2)}) == 60


def test_the_cases_span_all_kinds_and_ring_sizes():
    drawn = fuzz.draw(60, seed=0)
    assert {case.group for case in drawn} == {"fuzz-averaging", "fuzz-gradients", "fuzz-leaves"}
    assert {case.ranks for case in drawn} == {1, 2, 3, 4}


def test_a_saved_case_loads_as_the_same_case(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    drawn = fuzz.draw(40, seed=3)
    for case in drawn:
        fuzz.save(case)
    assert cases.load([case.file for case in drawn]) == drawn


def test_drawn_cases_run_without_raising():
    python = sides.Side("Python", sides.PYTHON)
    with python.running():
        ran = [python.run(case)[0] for case in fuzz.draw(60, seed=0) if case.ranks == 1]
    assert len(ran) > 20
    assert [outcome["message"] for outcome in ran if "error" in outcome] == []
