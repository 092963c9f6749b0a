import json
from pathlib import Path

import pytest

from ruby_parity.reading import documents
from ruby_parity.reading.errors import HarnessError


def read(path, **options):
    with documents.reading(path, **options) as document:
        return document


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_bom_and_crlf_are_fine(tmp_path, encoding):
    path = tmp_path / "a.json"
    path.write_bytes('{\r\n"format": 1,\r\n"about": "größe"\r\n}\r\n'.encode(encoding))
    assert read(path) == {"about": "größe"}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b'{"format": 1,\n "a": }', "not valid JSON.*line 2"),
        (b"", "not valid JSON"),
        (b'{"format": 1, "a": "\xe9"}', "save the file as UTF-8"),
        (b"[]", "format: missing"),
        (b'{"format": true}', "format: expected a whole number"),
        (b'{"format": 2}', "reads format 1, not 2; upgrade"),
        (b'{"format": 1, "a": 1, "a": 2}', "a: this key stands twice"),
        (b'{"format": 1, "a": ' + b"[" * 64 + b"]" * 64 + b"}", "more than 64 levels"),
        (b"[" * 200_000, "more than 64 levels"),
        (b" " * (2**20 + 1), "larger than 1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, data, cause):
    path = tmp_path / "a.json"
    path.write_bytes(data)
    with pytest.raises(HarnessError, match=rf"a\.json: .*{cause}"):
        read(path, max_mib=1)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(HarnessError, match=r"a\.json: cannot read it"):
        read(tmp_path / "a.json")


def test_what_is_written_reads_back(tmp_path):
    fields = {"long": [{"key": list(range(60)), "empty": {}}], "short": [1, None]}
    documents.write(tmp_path / "new" / "a.json", fields)
    assert json.loads((tmp_path / "new" / "a.json").read_text()) == {"format": 1, **fields}


def test_an_interrupted_write_leaves_the_old_file_whole(tmp_path, monkeypatch):
    path = tmp_path / "a.json"
    path.write_text("old")

    def write_half(self, text, encoding):
        self.write_bytes(text[:3].encode())
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "write_text", write_half)
    with pytest.raises(KeyboardInterrupt):
        documents.write(path, {"a": 1})
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]
