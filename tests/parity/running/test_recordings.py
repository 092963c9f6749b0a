import json
import re

import pytest

from ruby_parity.reading import cases
from ruby_parity.reading.errors import HarnessError
from ruby_parity.running import recordings


@pytest.mark.parametrize("file", cases.BUILT_IN, ids=lambda file: file.stem)
def test_each_recording_is_current_and_from_the_pinned_gem(request, file):
    recording = recordings.load(file)
    recordable = [case for case in cases.load([file]) if not case.mixed]
    assert set(recording.cases) == {case.name for case in recordable}
    assert all(len(recording.outcomes_of(case)) == case.ranks for case in recordable)
    assert f'"{recording.provenance["gem"]}"' in (request.config.rootpath / "Gemfile").read_text()
    assert re.fullmatch("[0-9a-f]{64}", recording.provenance["utils_sha256"])


def test_a_saved_recording_holds_no_messages_and_answers_only_its_own_case(copied, make_case):
    provenance = recordings.load(copied).provenance
    recordings.save(copied, provenance, [(make_case(1), [{"error": "own", "message": "A path."}])])
    assert recordings.load(copied).outcomes_of(make_case(1)) == [{"error": "own"}]
    assert recordings.load(copied).outcomes_of(make_case(2)) is None


def test_a_missing_recording_says_how_to_make_one(tmp_path):
    with pytest.raises(HarnessError, match=r"has no recording.*--record"):
        recordings.load(tmp_path / "mine.json")


def test_a_recording_without_provenance_is_refused(copied):
    path = recordings.path_for(copied)
    path.write_text(json.dumps({**json.loads(path.read_text()), "provenance": {}}))
    with pytest.raises(HarnessError, match=r"provenance\.gem: this field is required"):
        recordings.load(copied)
