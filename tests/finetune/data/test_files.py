"""Files as people save them give the rows of the clean file, or an error with their line."""

import csv
import json
import os
from pathlib import Path

import pytest
from reading import SKY, call, read, refusal, shown
from templates import chat

from mlx_nn_utils.finetune.config import Config
from mlx_nn_utils.finetune.data import SPLITS, each_row, find_sources, require
from mlx_nn_utils.finetune.data.rows import MAX_CHARACTERS, MAX_TURNS
from mlx_nn_utils.finetune.errors import Error
from mlx_nn_utils.finetune.events import Working, listening

pyarrow = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")

ROWS = [
    {"prompt": 'Café, "noir"?\n\tYes', "completion": "NA"},
    {"prompt": "null", "completion": "007"},
]
CHATS = [{"messages": [SKY[0], call({"city": "Oslo"})]}, {"messages": [SKY[0], call({"zone": 1})]}]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, rows, encoding="utf-8", newline="\n"):
    path = Path(name)
    if path.suffix == ".parquet":
        parquet.write_table(pyarrow.Table.from_pylist(rows), path)
        return path
    with path.open("w", encoding=encoding, newline=newline) as file:
        if path.suffix in (".csv", ".tsv"):
            separator = "," if path.suffix == ".csv" else "\t"
            writer = csv.writer(file, delimiter=separator, lineterminator="\n")
            cells = (
                [json.dumps(x) if isinstance(x, list) else x for x in r.values()] for r in rows
            )
            writer.writerows([[], list(rows[0]), *cells])
        elif path.suffix == ".json":
            file.write(f"\n{json.dumps(rows, indent=1)}\n")
        else:
            file.writelines(json.dumps(row, ensure_ascii=False) + "\n \n" for row in rows)
    return path


@pytest.mark.parametrize("rows", [ROWS, CHATS], ids=["texts", "calls"])
@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv", ".tsv", ".parquet"])
def test_each_format_gives_the_same_tokens(suffix, rows):
    expected = read(rows).checksum
    assert read(write(f"a{suffix}", rows)).checksum == expected
    saved = [{f"{key.title()} ": x for key, x in row.items()} | {"id": "1"} for row in rows]
    saved.insert(1, dict.fromkeys(saved[0]))
    assert read(write(f"b{suffix}", saved, "utf-8-sig", "\r\n")).checksum == expected


def test_empty_rows_are_counted():
    dataset = read([dict.fromkeys(ROWS[0], ""), *ROWS, {}])
    assert (len(dataset), dataset.adjustments) == (2, {"are empty, and are skipped": 2})


def test_arrow_s_null_keys_are_left_out():
    datasets = pytest.importorskip("datasets")
    table = pyarrow.Table.from_pylist(CHATS)
    assert "None" in str(table.to_pylist())
    for rows in (datasets.Dataset(table), table.to_pandas().to_dict("records"), iter(CHATS)):
        assert '{"city": "Oslo"}' in shown(read(rows))


@pytest.mark.skipif(not hasattr(pyarrow, "json_"), reason="Arrow has no type for JSON yet")
def test_arrow_s_type_for_json_is_parsed():
    turns = pyarrow.array(map(json.dumps, SKY), pyarrow.json_())
    parquet.write_table(
        pyarrow.table({"messages": pyarrow.ListArray.from_arrays([0, 2], turns)}), "a.parquet"
    )
    assert read("a.parquet").checksum == read({"messages": SKY}).checksum


GOOD = '{"text": "a"}\n'
DEEP = '{"text": "a", "x": ' + "[" * 2000 + "]" * 2000 + "}"
BAD_FILES = [
    ("a.jsonl", GOOD + '\n{"text": "a",}', "line 3: not JSON at column"),
    ("a.jsonl", GOOD + '["a"]', "line 2: a row must be a JSON object"),
    ("a.jsonl", GOOD + '{"txt": "a"}', "line 2: the row has no 'text'"),
    ("a.jsonl", GOOD + '{"text": null}', "line 2: 'text' must be a string"),
    ("a.jsonl", '{"text": "a", "text": "b"}', "line 1: the key 'text' comes twice"),
    ("a.jsonl", GOOD + DEEP, "line 2: the row is nested more than 64"),
    ("a.jsonl", DEEP.replace("[" * 1900 + "]" * 1900, ""), "line 1: the row is nested"),
    ("a.json", f"[{GOOD},\n{DEEP}]", "row 2 (line 3): the row is nested"),
    ("a.json", f"[{GOOD}{GOOD}]", "line 2: not JSON at column 1"),
    ("a.json", f"[{GOOD}]\n[{GOOD}]", "line 3: not JSON at column 1 (Extra data)"),
    ("a.json", f"[{GOOD},", "line 2: not JSON"),
    (
        "a.csv",
        "prompt;completion\na;b",
        "['prompt;completion']. A .csv file is separated by commas",
    ),
    ("a.csv", "My data,\nprompt,completion\na,b", "['My data', ''], and must be the header"),
    ("a.csv", 'prompt,completion\n"a\nb",c\nd,e,f', "line 4: cell 3 is under no column's name"),
    ("a.csv", "prompt,completion,,\na,Hello, world,", "line 2: cell 3 is under no column's"),
    ("a.csv", ",prompt,completion\nHello,,", "line 2: cell 1 is under no column's"),
    ("a.tsv", 'prompt\tcompletion\na\t"open\nb\tc\nd\t5"', "line 2: a cell starts with a quote"),
    ("a.csv", "messages\n\"[{'role': 'user'}]\"", "with json.dumps"),
    ("a.json", '{"prompt": {"0": "a"}, "completion": {"0": "b"}}', "from and value. If pandas"),
    ("a.json", '{"0": {"text": "a"}}', 'orient="records"'),
    ("a.json", '{"columns": ["text"], "data": [["a"]]}', "--config. If pandas"),
    ("a.json", '[["a"]]', "a list. If pandas"),
    ("a.jsonl", GOOD + '{"messages": []}', "all rows of a file in one form"),
    ("a.csv", "prompt,completion\na,b\nc,", "line 3: 'completion' must be a string"),
    ("a.csv", 'prompt,completion\na,"b\nc,d', "line 2: unexpected end of data"),
    ("a.csv", "text,text\na,b", "two columns have the same name"),
    ("a.csv", "prompt,completion\n\"[{'role': 'user'}]\",b", "'prompt' holds a string that is not"),
    ("a.csv", "text\ncaf\udce9s", "as UTF-8, near b'text\\ncaf\\xe9s'. Save it"),
    ("a.parquet", GOOD, "Cannot read a.parquet"),
]


@pytest.mark.parametrize(("name", "text", "message"), BAD_FILES, ids=[x[2] for x in BAD_FILES])
def test_a_bad_file_is_named(name, text, message):
    Path(name).write_text(text, "utf-8", "surrogateescape")
    assert message in refusal(name)


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv", ".parquet"])
def test_a_row_beyond_the_limits_is_refused_before_it_is_tokenized(suffix):
    limit = csv.field_size_limit()
    long = write(f"a{suffix}", [{"text": "a"}, {"text": "a" * (MAX_CHARACTERS + 9)}])
    assert "more than 4,000,000 characters" in refusal(long)
    many = write(f"b{suffix}", [{"messages": SKY * (MAX_TURNS // 2 + 1)}])
    assert "more than 10,000 turns" in refusal(many)
    assert read(write(f"c{suffix}", [{"text": "a", "id": "b" * 200_000}])).ignored_columns == ["id"]
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", ",prompt,completion,images,,\n3,a,b,[],,\n4,,,,,\n5,c,d,,,"),
        ("a.csv", "\ufeffprompt,completion\na,b\n\ufeffprompt,completion\nc,d"),
        ("a.tsv", 'prompt\tcompletion\tid\n"a"\tb\t"1\n\t2"\nc\td\t'),
        (
            "a.jsonl",
            "".join(f'\ufeff{{"prompt":"{a}","completion":"{b}"}}\n' for a, b in ("ab", "cd")),
        ),
    ],
)
def test_an_index_and_joined_files_do_no_harm(name, text):
    Path(name).write_text(text, "utf-8")
    clean = [{"prompt": a, "completion": b} for a, b in ("ab", "cd")]
    assert read(name).checksum == read(clean).checksum


def test_an_escape_counts_as_one_character():
    row = {"text": "a", "id": "天" * 700_000}
    for name, rows in (("a.jsonl", row), ("a.json", [row])):
        Path(name).write_text(json.dumps(rows))
        assert len(read(name)) == 1


def names(splits=SPLITS, **options):
    sources = find_sources(Config(**{"data": "."} | options), splits)
    return {split: [source.name for source in each] for split, each in sources.items()}


@pytest.mark.parametrize(
    "name", ["valid.jsonl", "validation.json", "val.csv", "dev.jsonl", "Valid.parquet"]
)
def test_the_files_of_a_folder_are_found(name):
    shards = [f"train-0000{i}-of-00002.parquet" for i in range(2)]
    for each in (*shards, name, "value.csv"):
        write(each, ROWS)
    assert names() == {"train": shards, "valid": [name], "test": []}
    assert names(["test", "valid"], data=name) == {"test": [name], "valid": []}
    valid = find_sources(Config(data="."), SPLITS)["valid"]
    assert any(each_row(valid, lambda row: row.adjustments)) == (name != "valid.jsonl")


@pytest.mark.parametrize(
    ("data", "split", "message"),
    [
        (".", "test", "needs rows in test.jsonl, which is missing"),
        (".", "train", "needs rows in train.json, which is missing or empty"),
        ("train.json", "test", "needs a folder"),
        ("nowhere.csv", "train", "does not exist"),
    ],
)
def test_a_missing_split_is_named(data, split, message):
    write("train.json", [])
    config = Config(data=data)
    with pytest.raises(Error, match=message):
        require(find_sources(config, SPLITS), split, config)


def test_a_missing_shard_is_refused_and_other_files_are_shown():
    Path("data").mkdir()
    for i in (0, 2):
        write(f"data/train-0000{i}-of-00003.jsonl", ROWS)
    assert "one of 3 shards, but the folder has 2" in refusal("data/")
    config = Config(data=".")
    with pytest.raises(Error, match=r"has data/train-00000-of-00003\.jsonl, data/train-00002"):
        require(find_sources(config, SPLITS), "train", config)


def test_a_dataset_of_the_library_and_its_errors(monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", os.path.abspath("cache"))
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    Path("set").mkdir()
    write("set/train.jsonl", [{"Q": "Sky?", "A": "Blue."}])
    entry = {
        "path": "set",
        "train_split": "train",
        "prompt_feature": "Q",
        "completion_feature": "A",
    }
    assert read(".", hf_dataset=entry).checksum == read({"messages": SKY}).checksum
    assert "with a path" in refusal(".", hf_dataset={"name": "set"})
    assert "Cannot load the dataset" in refusal(".", hf_dataset=entry | {"train_split": "other"})
    Path("set/train.jsonl").write_text('{"Q": "a"}\n{"Q": ')
    assert "Cannot load the dataset" in refusal(".", hf_dataset=entry)


def test_rows_are_tokenized_in_batches_and_counted():
    rows = [{"prompt": f"{i} plus 1?", "completion": str(i + 1)} for i in range(1500)]
    rows += [{"prompt": "a " * 99, "completion": "b"}, {"prompt": "a", "completion": "b " * 99}]
    events = []
    with listening([events.append]):
        dataset = read(write("a.jsonl", rows), "SmolLM2", train_on="last", max_seq_length=90)
    done = [event.done for event in events if isinstance(event, Working)]
    assert (1 < len(done) < 10, done[-1]) == (True, 1502)
    assert "truncates 2 of the 1502 train rows, and leaves 1 without" in events[-1].text
    assert all(shown(dataset, i).endswith(f"[[{i + 1}<|im_end|>]]") for i in range(1500))
    assert (dataset.cut.nonzero()[0].tolist(), dataset.last_tokens) == ([1500], {2})
    assert "Add replies" in refusal({"messages": chat(("user", "a"))}, train_on="last")
