import json

import pytest

from ruby_parity.judging import ledger
from ruby_parity.judging.differences import differences
from ruby_parity.reading import cases
from ruby_parity.reading.errors import HarnessError
from ruby_parity.running import backends, sides

ENTRIES = ledger.Ledger(ledger.BUILT_IN).entries
LISTED = [case for case in cases.load(cases.BUILT_IN) if case.name in ENTRIES]


@pytest.fixture(scope="module")
def truth(request):
    side = sides.Side("the truth", sides.TRUTH)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(request.config.rootpath)
        with side.running():
            yield side


@pytest.mark.parametrize("case", sorted(LISTED, key=lambda c: c.ranks), ids=lambda c: c.name)
def test_the_listed_python_result_is_the_independent_truth(truth, case):
    if case.backend == "mpi" and not backends.mpi_library():
        pytest.skip("Open MPI is not installed")
    endings = [{k: o[k] for k in ("result", "error") if k in o} for o in truth.run(case)]
    found = differences(ENTRIES[case.name].results["python"], endings)
    assert [difference for difference in found if not difference.tolerated] == []


def test_the_divergences_page_names_every_entry(request):
    page = (request.config.rootpath / "docs/ruby/divergences.md").read_text(encoding="utf-8")
    assert [name for name in ENTRIES if f"`{name.partition('/')[2]}`" not in page] == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reason": None}, "reason: expected a string"),
        ({"gem_versions": [1.0]}, "gem_versions: expected a string"),
        ({"cases": {"a": {}}}, "cases.a: this case is listed twice"),
        ({"cases": {"b": {"gem": [{"result": "float32[3] 1 2"}]}}}, "takes 3 values"),
    ],
)
def test_a_bad_ledger_names_its_field(tmp_path, change, message):
    fault = {"reason": "Why.", "gem_versions": ["1.0"], "cases": {"a": {}}}
    path = tmp_path / "ledger.json"
    path.write_text(json.dumps({"format": 1, "divergences": [fault, {**fault, **change}]}))
    with pytest.raises(HarnessError, match=rf"ledger\.json: divergences\[1\].*{message}"):
        ledger.Ledger(path)
