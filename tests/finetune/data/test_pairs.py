"""A pair keeps its whole prompt, and only its answers are targets."""

import pytest
from reading import SKY, read, refusal, runs, shown
from templates import chat

from mlx_nn_utils.finetune.events import Noted, listening

ASKED, EARLIER = chat(("user", "Who?")), SKY + chat(("user", "Who?"))
ANN, ABE = chat(("assistant", "Ann")), chat(("assistant", "Abe"))
TEXTS = {"chosen": "Ann", "rejected": "Abe"}
WHOLE = {"chosen": ASKED + ANN, "rejected": ASKED + ABE}


def pairs(rows, **options):
    return read(rows, "Gemma", train_mode="dpo", **options)


@pytest.mark.parametrize(
    ("row", "prompt", "is_adjusted"),
    [
        ({"prompt": "Who?"} | TEXTS, ASKED, False),
        ({"prompt": EARLIER, "chosen": ANN, "rejected": ABE[0]}, EARLIER, False),
        ({"chosen": EARLIER + ANN, "rejected": EARLIER + ABE}, EARLIER, False),
        ({"prompt": "Who?", "messages": ASKED + ANN, "score_chosen": 8.0} | WHOLE, ASKED, False),
        ({"question": "Who?"} | TEXTS, ASKED, True),
        ({"messages": EARLIER} | TEXTS, EARLIER, True),
        ({"messages": EARLIER + ANN} | TEXTS, EARLIER, True),
        ({"instruction": "Say.", "input": "Who?"} | TEXTS, chat(("user", "Say.\n\nWho?")), True),
        ({"system": "Say.", "input": "Who?"} | TEXTS, chat(("system", "Say.")) + ASKED, True),
    ],
)
def test_only_the_answers_are_targets(row, prompt, is_adjusted):
    dataset = pairs(row)
    for side, answer in enumerate((ANN, ABE)):
        assert shown(dataset, 0, side) == shown(
            read({"messages": prompt + answer}, "Gemma", train_on="last")
        )
    assert bool(dataset.adjustments) == is_adjusted


def test_whole_texts_start_with_their_prompt():
    row = {"chosen": "Who is it?\nAnn", "rejected": "Who is it?\nBob"}
    for each in (row, row | {"question": "Who is it?", "id": "a-1"}):
        dataset = pairs(each)
        assert runs(dataset, 0, 1) == [("Who is it?\n", False), ("Bob<|im_end|>", True)]
        assert not dataset.adjustments


def test_a_prompt_that_is_only_a_shared_start_is_counted():
    row, events = {"chosen": "The sky is blue.", "rejected": "The sky is green."}, []
    with listening([events.append]):
        assert not pairs(row | {"source": "wiki", "margin": "0.5"}).adjustments
    assert "1 of the 1 train rows have no prompt but the text" in events[-1].text


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a", "chosen": "b"}, "needs 'chosen' and 'rejected'"),
        ({"prompt": "a", "chosen": "b", "rejected": None}, "'rejected' must be a string"),
        ({"prompt": "a", "chosen": "b", "rejected": ANN + ASKED}, "assistant's turn"),
        ({"chosen": SKY, "rejected": ASKED + ANN}, "same prompt"),
        ({"problem": "Who?"} | TEXTS, "set prompt_feature"),
        ({"task": "Name one.", "chosen": "A cat", "rejected": "A dog"}, "prompt_feature: task"),
        ({"问题": "什么颜色", "chosen": "天空是蓝色", "rejected": "天空是红色"}, "feature: 问题"),
        ({"task": "2+2?", "chosen": "It is 4", "rejected": "It is 5"}, "prompt_feature: task"),
        ({"Wort": "Hund", "chosen": "It is dog", "rejected": "It is cat"}, "prompt_feature: Wort"),
        ({"problem": "2+2?", "chosen": "It is 4", "rejected": "It is 5"}, "feature: problem"),
        ({"chosen": "A cat", "rejected": "A cow"}, "share only 'A c', which is no prompt"),
        ({"prompt": "Where?"} | WHOLE, "column 'prompt' would not reach"),
        ({"prompt": "Who?", "input": "the kitten"} | TEXTS, "column 'input' would not reach"),
    ],
)
def test_a_bad_pair_is_named(row, message):
    assert message in refusal(row, train_mode="dpo")


def test_a_pair_whose_sides_are_the_same_is_counted_and_left_out():
    start, events = "so " * 40, []
    rows = [
        {"prompt": "Who?", "chosen": start + "Ann", "rejected": start + "Bob"},
        {"prompt": "Who?", "chosen": "Ann" + start, "rejected": "Bob"},
        {"prompt": "Who?", "chosen": "Ann", "rejected": "Ann"},
    ]
    with listening([events.append]):
        dataset = pairs(rows, max_seq_length=40)
    assert (len(dataset), dataset.cut.tolist(), dataset.adjustments.total()) == (1, [True], 1)
    assert "[[Ann" in shown(dataset)
    assert [event.text for event in events if isinstance(event, Noted)] == [
        "--max-seq-length 40 truncates 2 of the 3 train rows, and leaves 1 without a target.",
        "1 of the 3 train rows lack a reply or have the same one twice, and are left out.",
    ]
    assert "Raise --max-seq-length" in refusal(rows[0], train_mode="dpo", max_seq_length=40)
