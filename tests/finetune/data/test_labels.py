"""A labelled row keeps its label, only its answer is a target, and it gets another's answer."""

import numpy as np
import pytest
from reading import DAY, SKY, call, read, refusal, runs, shared_tokenizer, shown
from templates import chat

from mlx_nn_utils.finetune.events import Noted, listening

EARLIER, ANN = SKY + chat(("user", "Who?")), chat(("assistant", "Ann"))
THUMBS = "Thumbs Up", "thumbs_down"
ROW = {"prompt": "Who?", "completion": "Ann", "label": False}
PAIR = {"prompt": "Who?", "chosen": "Ann", "rejected": "Abe"}


def labelled(rows, template="SmolLM2", **options):
    return read(rows, template, train_mode="kto", **options)


def answers(dataset):
    return [text for row in range(len(dataset)) for text, mask in runs(dataset, row) if mask]


@pytest.mark.parametrize(
    "row",
    [
        ROW,
        ROW | {"prompt": EARLIER, "completion": ANN, "id": 7},
        {"messages": EARLIER + ANN, "Label": 0},
        {"instruction": "Say.", "input": "Who?", "output": "Ann", "kto_tag": False},
        {"instruction": "Who?", "output": "Ann", "text": "Q: Who? A: Ann", "label": "bad"},
    ],
)
def test_only_the_answer_is_a_target(row):
    dataset = labelled(row)
    assert answers(dataset) == ["Ann<|im_end|>"]
    assert "Who?" in shown(dataset)
    assert dataset.is_good.tolist() == [False]


def test_each_reply_in_a_completion_is_a_target():
    turns = [call(), *chat(("tool", "Sun.")), *ANN]
    first, last = answers(labelled(ROW | {"prompt": EARLIER, "completion": turns}, "Qwen3"))
    assert "weather" in first
    assert "Ann" in last


def test_a_model_without_a_template_takes_the_two_texts():
    assert shown(labelled(ROW | {"completion": " Ann"}, None)).startswith("Who?[[ Ann")


@pytest.mark.parametrize(
    "labels",
    [(True, False), (1, 0), (1.0, -1.0), ("TRUE", "FALSE"), (" yes", "No"), ("1", "-1"), THUMBS],
)
@pytest.mark.parametrize("suffix", ["csv", "parquet", None])
def test_labels_are_read_as_people_save_them(labels, suffix, tmp_path):
    import pyarrow.csv
    import pyarrow.parquet

    rows = [ROW | {"label": label} for label in labels]
    if suffix:
        table, rows = pyarrow.Table.from_pylist(rows), tmp_path / f"train.{suffix}"
        (pyarrow.csv.write_csv if suffix == "csv" else pyarrow.parquet.write_table)(table, rows)
    assert labelled(rows).is_good.tolist() == [True, False]


def test_a_row_that_is_left_out_takes_its_label_along():
    rows = [ROW | {"prompt": "Who? " * 99}, ROW | {"label": True}, ROW]
    assert labelled(rows, max_seq_length=200).is_good.tolist() == [True, False]


@pytest.mark.parametrize("pair", [PAIR, {"chosen": "Who?\nAnn", "rejected": "Who?\nBob"}])
def test_a_pair_becomes_two_rows(pair):
    dataset, paired = labelled([pair, pair]), read(pair, "SmolLM2", train_mode="dpo")
    assert dataset.is_good.tolist() == [True, False] * 2
    assert [shown(dataset, row) for row in (2, 3)] == [shown(paired, 0, side) for side in (0, 1)]


@pytest.mark.parametrize(
    ("prompts", "others"), [("abc", "201"), ("aabbc", "34012"), ("aaa", "201"), ("a", "0")]
)
@pytest.mark.parametrize("limit", [2048, 8])
def test_the_mismatched_answer_is_that_of_an_earlier_prompt(prompts, others, limit):
    def rows(numbers):
        return [
            ROW | {"prompt": f"{prompt}?" * (1 + (prompt == "a")), "completion": n * (1 + int(n))}
            for prompt, n in zip(prompts, numbers, strict=True)
        ]

    dataset = labelled(rows("01234"[: len(prompts)]), None, max_seq_length=limit)
    expected, every = labelled(rows(others), None, max_seq_length=limit), np.arange(len(prompts))
    assert dataset.mismatched_lengths.tolist() == expected.lengths.tolist()
    np.testing.assert_equal(dataset.mismatched(every, 12), expected.padded(every, len(every), 12))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (ROW | {"label": None}, "but it is empty"),
        (ROW | {"label": 4}, "but it is 4"),
        (ROW | {"label": 0.7}, "but it is 0.7"),
        (ROW | {"label": -1}, "both 0 and -1"),
        (ROW | {"kto_tag": True}, "disagree"),
        ({"prompt": "Who?", "completion": "Ann"}, "has no 'label'"),
        (ROW | {"completion": EARLIER + ANN}, "must start and end with the assistant's turn"),
        (ROW | {"context": "The whole story."}, "would not reach the model"),
    ],
)
def test_a_bad_row_is_named(row, message):
    assert message in refusal([ROW, row], train_mode="kto").partition("row 2: ")[2]


def test_a_label_needs_a_prompt():
    assert "needs a prompt" in refusal({"text": "Ann", "label": True}, train_mode="kto")
    assert "after the prompt" in refusal({"messages": ANN, "label": True}, train_mode="kto")


@pytest.mark.parametrize(("labels", "count"), [([1, 1], 1), ([0], 1), ([1, 0], 0)])
def test_rows_of_one_label_are_warned_of(labels, count):
    events = []
    with listening([events.append]):
        labelled([ROW | {"label": label} for label in labels])
    assert sum(isinstance(x, Noted) and "All train rows" in x.text for x in events) == count


@pytest.mark.parametrize(
    ("row", "right", "wrong"),
    [
        (ROW, "kto", ["sft", "dpo", "orpo"]),
        (PAIR, "dpo or orpo or simpo", ["sft"]),
        ({"messages": SKY}, "sft", ["simpo", "kto"]),
        ({"prompt": "Who?", "completion": "Ann"}, "sft", ["dpo", "kto"]),
        ({"prompt": "Who?", "answer": "Ann"}, "grpo", ["sft", "dpo", "kto"]),
    ],
)
def test_rows_of_another_mode_name_that_mode(row, right, wrong):
    for mode in wrong:
        assert f"--train-mode {right}" in refusal(row, train_mode=mode)


def test_columns_under_other_names_are_not_taken_for_another_mode():
    rows = {"orpo": {"prompt": "Who?", "good": "Ann", "bad": "Bob"}}
    rows["kto"] = {"prompt": "Who?", "response": "Ann", "rating": 1}
    for mode, row in rows.items():
        text = refusal(row, train_mode=mode)
        assert "Give the columns those names" in text
        assert "use --train-mode" not in text
        assert "In a table" not in text


@pytest.mark.parametrize(("label", "count"), [("negative", 1), (3, 1), (True, 0), ("ann", 0)])
def test_imitating_rows_whose_label_may_be_bad_is_warned_of(label, count):
    assert "--train-mode kto" in refusal(ROW | {"label": THUMBS[1]})
    events = []
    with listening([events.append]):
        read(ROW | {"label": label}, "SmolLM2")
    assert sum(isinstance(x, Noted) and "label that is ignored" in x.text for x in events) == count


def test_grpo_names_the_mode_of_rows_without_a_prompt():
    from mlx_nn_utils.finetune import Config, Error
    from mlx_nn_utils.finetune.data import source_of_rows
    from mlx_nn_utils.finetune.data.prompts import PromptReader

    source = source_of_rows("rows", [{"messages": SKY}], Config(train_mode="grpo"))
    with pytest.raises(Error, match="use --train-mode sft"):
        PromptReader(shared_tokenizer("SmolLM2"), DAY, 99).read("train", [source])
