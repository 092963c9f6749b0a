"""Reward functions, and the rows of prompts that they judge. No weight is read."""

import asyncio
import math
from functools import partial
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from finetuning import refusal, write

finetune = pytest.importorskip("mlx_nn_utils.finetune")

from mlx_nn_utils.finetune import trainer  # noqa: E402
from mlx_nn_utils.finetune.data import source_of_rows  # noqa: E402
from mlx_nn_utils.finetune.objectives.rollouts import _advantages  # noqa: E402
from mlx_nn_utils.finetune.rewards import Completed, Progress, Rewards  # noqa: E402

ASKED = [{"role": "user", "content": "Who?"}]


def scores(functions, rows, **options):
    config = finetune.Config(train_mode="grpo", reward_funcs=functions, **options)
    return Rewards(config)(rows, Progress(3, 10, 0.5))


@pytest.mark.parametrize(
    ("text", "answer", "exact", "number"),
    [
        (" 18\n", 18, 1, 1),
        ("So 3 + 4 = 7.", "It is 3 + 4.\n#### 7", 0, 1),
        ("$1,250.50", "1250.5", 0, 1),
        ("1,2,3", 3, 0, 1),
        ("10-3", 3, 0, 1),
        ("It is -3", 3, 0, 0),
        ("\N{MINUS SIGN}3", -3, 0, 1),
        (".5", 0.5, 0, 1),
        ("0.00001", 1e-5, 0, 1),
        ("12345678901234567891", "12345678901234567890", 0, 0),
        ("None at all", 0, 0, 0),
        ("7", None, math.nan, math.nan),
    ],
)
def test_the_built_in_rewards(text, answer, exact, number):
    rows = [Completed(prompt, {"answer": answer}, text, []) for prompt in ("Who?", ASKED)]
    np.testing.assert_equal(scores(["exact", "number"], rows).each, [[exact, number]] * 2)


def test_functions_get_what_trl_passes_and_cannot_spoil_it_for_others():
    seen = {}

    def spoiling(prompts, completions, tags, log_metric, log_extra, **kwargs):
        prompts[1].clear(), completions.clear(), tags[0].clear()
        log_metric("parsed", 0.5), log_extra("guess", ["x", "y"])
        return np.array([1.0, 2.0])

    async def watching(factor, **kwargs):
        seen.update(kwargs)
        await asyncio.sleep(0)
        return [None, mx.array(factor)]

    rows = [Completed("Who?", {"tags": ["a"]}, "Ann", [5]), Completed(ASKED, {"tags": []}, "", [2])]
    found = scores([spoiling, partial(watching, factor=4)], rows, reward_weights="2,-0.25")
    assert (found.totals.tolist(), found.metrics) == ([2, 3], [("parsed", 0.5)])
    assert found.extras == {"guess": ["x", "y"]}
    assert (seen.pop("trainer_state").global_step, len(seen)) == (3, 6)
    assert (seen["prompts"], seen["tags"]) == (["Who?", ASKED], [["a"], []])
    assert seen["completions"] == ["Ann", [{"role": "assistant", "content": ""}]]
    assert seen["completion_ids"] == [[5], [2]]


def test_a_completion_without_a_reward_is_left_out_of_its_group():
    found = _advantages(np.array([1, math.nan, 3]))
    np.testing.assert_allclose(found, np.array([-1, 0, 1]) / (math.sqrt(2) + 1e-4))
    for alike in ([0.1] * 3, [0.1 + 0.2, 0.3], [math.nan, 2], [math.nan] * 2):
        assert not _advantages(np.array(alike)).any()


@pytest.fixture
def grpo(flags, monkeypatch):
    monkeypatch.delattr("mlx_nn_utils.finetune.model.pretrained.read_weights")
    for split in ("train", "valid"):
        write(split, [{"prompt": "Who?", "answer": "Ann"}])
    return [*flags, "--train-mode", "grpo"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("def f(**k): return k['gold']", "f raised KeyError('gold') in my rewards.py, line 1"),
        ("def f(**k): raise SystemExit", "f raised SystemExit"),
        ("def f(gold): ...", "f needs 'gold', which is no column"),
        ("def f(**k): return [float('nan')]", "f gave NaN"),
        ("def f(**k): return [1e999]", "f gave inf"),
        ("def f(**k): return ['1']", "f gave '1'"),
        ("def f(**k): return [1, 2]", "f gave 2 reward(s) for 1 completion(s)"),
        ("def f(**k): return 1.0", "f gave 1.0 for 1"),
        (
            "def f(completions): completions[0][0]['content']",
            "completions are too, and not messages",
        ),
        ("f = 3", "has no function f"),
        ("def f(:", "Cannot load the reward function my rewards.py:f: SyntaxError"),
    ],
)
def test_a_bad_function_is_refused_by_its_name_before_the_weights(body, message, grpo, capsys):
    Path("my rewards.py").write_text(body)
    assert message in refusal(capsys, *grpo, "--reward-funcs", "exact", "my rewards.py:f")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "needs --reward-funcs"),
        ("--reward-funcs exakt", "exakt is unknown"),
        ("--reward-funcs gone.py:f", "there is no file gone.py"),
        ("--reward-funcs number", "the answer 'Ann' holds no number"),
        ("--reward-funcs exact --reward-weights 1 -2", "2 weight(s) for 1 reward"),
        ("--reward-funcs exact --num-generations 1", "at least 2"),
        ("--reward-funcs exact --temperature 0", "above 0"),
        ("--reward-funcs exact --max-seq-length 3", "Raise --max-seq-length"),
        ("--reward-funcs exact --train-mode sft", "--reward-funcs is only for --train-mode grpo"),
    ],
)
def test_bad_options(words, message, grpo, capsys):
    assert message in refusal(capsys, *grpo, *words.split())


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"task": "Who?", "answer": "Ann"}, "line 1: --train-mode grpo needs a 'prompt'"),
        ({"question": "Who?", "context": "Ann did."}, "'context' would not reach the model"),
        ({"prompt": " ", "answer": "Ann"}, "the prompt is empty"),
        ({"prompt": [*ASKED, {"role": "assistant", "content": "A"}]}, "ends with a reply"),
        ({"prompt": "Who?", "image": "a.png"}, "'image' would not reach the model"),
        ({"prompt": "Who?"}, "exact needs 'answer'"),
        ({"prompt": "Who?", "answer": None}, "needs an 'answer' in the train rows"),
    ],
)
def test_bad_rows(row, message, grpo, capsys):
    write("train", [row])
    assert message in refusal(capsys, *grpo, "--reward-funcs", "exact")


def test_prompts_are_those_of_generation_and_keep_their_own_columns(small):
    config = finetune.Config(model=small(), train_mode="grpo", reward_funcs="exact")
    tokenizer = finetune.model.pretrained.load_tokenizer(small(), False)
    ready = tokenizer.apply_chat_template(ASKED, add_generation_prompt=True, tokenize=False)
    rows = [{"prompt": "Who?", "answer": 1}, {"prompt": "Who? " * 99, "answer": 2}]
    rows += [{"prompt": ASKED, "level": 3}, {"prompt": ready}, {"prompt": "Who?", "system": "Hi"}]
    sources = {"train": [source_of_rows("train", rows, config)], "valid": []}
    found = trainer.prepare(config.replace(max_seq_length=99), sources).objective.prompts["train"]
    chats = [ASKED] * 3 + [[{"role": "system", "content": "Hi"}, *ASKED]]
    expected = [tokenizer.apply_chat_template(chat, add_generation_prompt=True) for chat in chats]
    assert list(map(found.tokens, range(len(found)))) == expected
    assert found.prompts == ["Who?", ASKED, ready, "Who?"]
    assert [(each["answer"], each["level"]) for each in found.columns[:2]] == [(1, None), (None, 3)]


def test_a_question_is_the_prompt_and_an_answer_may_have_any_case(small):
    config = finetune.Config(model=small(), train_mode="grpo", reward_funcs="number")
    rows = [{"Question": "What is 3 + 4?", "Answer": "#### 7"}]
    sources = {"train": [source_of_rows("train", rows, config)], "valid": []}
    found = trainer.prepare(config, sources).objective.prompts["train"]
    assert found.prompts == ["What is 3 + 4?"]
    assert found.columns[0]["answer"] == found.columns[0]["Answer"] == "#### 7"
