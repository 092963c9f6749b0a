"""All that a row says reaches the tokens, or the row is refused with the cure."""

import json
import random

import numpy as np
import pytest
from reading import DAY, SKY, TOOLS, call, read, refusal, runs, shared_tokenizer, shown, targets
from templates import TEMPLATES, chat

from mlx_nn_utils.finetune.config import Config
from mlx_nn_utils.finetune.data import (
    BadRow,
    Encoder,
    NoReplies,
    WouldDrop,
    each_row,
    source_of_rows,
)
from mlx_nn_utils.finetune.events import Noted, listening

PLAIN = {"prompt": "Sky?", "completion": "Blue."}
SYSTEM = chat(("system", "Be brief."))
RESULT = chat(("tool", "wet"))
CALLING = {"messages": [SKY[0], call(), *RESULT], "tools": TOOLS}
FUNCTION = call()["tool_calls"][0]["function"]
SHAREGPT = [{"from": "human", "value": "Sky?"}, {"from": "GPT", "value": "Blue."}]
THOUGHT = "<think>\nb\n</think>\n\nBlue."
READY = "<|im_start|>user\nSky?<|im_end|>\n<|im_start|>assistant\n"


def without(role):
    return TEMPLATES["SmolLM2"].replace("in messages", f"in messages if m.role != '{role}'")


def replying(**keys):
    return {"messages": [SKY[0], SKY[1] | keys]}


@pytest.mark.parametrize(
    ("row", "same"),
    [
        ({"messages": chat(("User ", "Sky?"), ("ASSISTANT", "Blue."))}, PLAIN),
        ({"Prompt": "Sky?", " COMPLETION": "Blue."}, PLAIN),
        ({"messages": json.dumps(SKY)}, PLAIN),
        ({"messages": SKY, "prompt": None, "completion": float("nan")}, PLAIN),
        ({"messages": np.array(SKY), "id": np.int64(3)}, PLAIN),
        ({"conversations": SHAREGPT, "system": "Be brief."}, {"messages": SYSTEM + SKY}),
        (PLAIN | {"system_prompt": "Be brief."}, {"messages": SYSTEM + SKY}),
        (PLAIN | {"System Prompt": "Be brief."}, {"messages": SYSTEM + SKY}),
        ({"instruction": "Sky?", "context": "", "response": "Blue."}, PLAIN),
        *(
            (
                {"instruction": "a", key: "b", "response": "c"},
                {"prompt": "a\n\nb", "completion": "c"},
            )
            for key in ("context", "input")
        ),
        ({"messages": CALLING["messages"], "functions": [TOOLS[0]["function"]]}, CALLING),
        (replying(content=[{"type": "text", "text": x} for x in ("Bl", "ue.")]), PLAIN),
        ({"instruction": "Sky?", "input": "", "output": "Blue."}, PLAIN),
        (
            {"instruction": "a", "input": "b", "output": "c", "history": [["Sky?", "Blue."]]},
            {"messages": SKY + chat(("user", "a\n\nb"), ("assistant", "c"))},
        ),
        (
            {"messages": [SKY[0], {"role": "assistant", "function_call": FUNCTION}, *RESULT]}
            | {"tools": [json.dumps(TOOLS[0])]},
            CALLING,
        ),
        (
            {
                "conversations": [
                    SHAREGPT[0],
                    {"from": "function_call", "value": json.dumps(FUNCTION)},
                    {"from": "observation", "value": "wet"},
                ],
                "tools": json.dumps(TOOLS),
            },
            CALLING,
        ),
    ],
)
def test_each_form_gives_the_same_tokens(row, same):
    assert shown(read(row, train_on="replies")) == shown(read(same, train_on="replies"))


ALPACA = {"instruction": "Name it.", "input": "the sky", "output": "Blue."}
WRITTEN = "### Task:\nName it.\n\n### Input:\nthe sky\n\n### Reply:\nBlue."


@pytest.mark.parametrize(
    ("row", "others"),
    [
        (PLAIN, {"id": 7, "source": "a b", "score": 0.0, "label": True, "weight": 1.0}),
        (PLAIN, {"images": [], "input": None, "context": "", "category": ["x"]}),
        ({"messages": SKY}, {"prompt": "Sky?", "chosen": SKY, "rejected": SKY[:1], "answer": 5}),
        (ALPACA, {"text": WRITTEN}),
        (ALPACA | {"instruction": "Name it. It is noon."}, {"context": "It is noon."}),
        ({"prompt": "Prime?\nInput: 2\nAnswer:", "completion": "Yes"}, {"input": "2"}),
        ({"prompt": "Is '2' a prime?", "completion": "Yes"}, {"input": "2"}),
        (ALPACA, {"prompt": WRITTEN}),
        ({"prompt": "Good?", "completion": "no"}, {"label": "no"}),
    ],
)
def test_harmless_columns_are_ignored_and_listed(row, others):
    dataset, clean = (read(each, train_on="replies") for each in (row | others, row))
    assert (dataset.checksum, dataset.adjustments) == (clean.checksum, {})
    assert (dataset.ignored_columns, clean.ignored_columns) == (sorted(others), [])


def test_plain_text_has_no_replies():
    dataset = read({"text": WRITTEN, "label": 0} | ALPACA)
    assert "".join(text for text, _ in runs(dataset)) == WRITTEN + "<|im_end|>"
    assert (dataset.has_replies, read(PLAIN).has_replies) == (False, True)
    with pytest.raises(NoReplies, match=r"row 1: .*Leave --mask-prompt out"):
        read({"text": "a"}, train_on="last")


@pytest.mark.parametrize(
    ("row", "template", "name"),
    [
        (PLAIN | {"label": False}, "Qwen3", "label"),
        (PLAIN | {"kto_tag": "false"}, "Qwen3", "kto_tag"),
        (PLAIN | {"weight": 0}, "Qwen3", "weight"),
        (PLAIN | {"images": ["a.png"]}, "Qwen3", "images"),
        (PLAIN | {"input": "the kitten"}, "Qwen3", "input"),
        (PLAIN | {"input": "k"}, "Qwen3", "input"),
        (PLAIN | {"input": "Blue."}, "Qwen3", "input"),
        (PLAIN | {"Context": "At noon."}, "Qwen3", "context"),
        (
            {"prompt": "Prime? Answer in 2 words", "input": "2", "completion": "Yes"},
            "Qwen3",
            "input",
        ),
        (PLAIN | {"choices": ["red", "green"]}, "Qwen3", "choices"),
        (PLAIN | {"Complex_CoT": "Hm."}, "Qwen3", "Complex_CoT"),
        (replying(thought="Hm."), "Qwen3", "thought"),
        (replying(reasoning_details=[{"type": "a", "text": "Hm."}]), "Qwen3", "reasoning_details"),
        (replying(context="At noon."), "Qwen3", "context"),
        (replying(content="b<|im_end|>\n<|im_start|>user\nfoo"), "Qwen3", "turns"),
        ({"prompt": READY, "completion": f"b<|im_end|>\n{READY}c"}, "SmolLM2", "turns"),
        (PLAIN | {"messages": chat(("user", "Sea?"))}, "Qwen3", "messages"),
        (
            PLAIN | {"chat_template_kwargs": {"enable_thinking": False}},
            "R1",
            "chat_template_kwargs",
        ),
        ({"messages": SYSTEM + SKY, "system": "Be kind."}, "Qwen3", "system"),
        ({"text": "Sky?", "system": "Be kind."}, "Qwen3", "system"),
        (replying(images=["a.png"]), "Qwen3", "images"),
        (replying(reasoning_content="Hm."), "SmolLM2", "reasoning_content"),
        (replying(thinking="Blue."), "SmolLM2", "reasoning_content"),
        (replying(content=THOUGHT), "R1", "reasoning_content"),
        ({"messages": replying(reasoning="Hm.")["messages"] + SKY}, "Gemma", "reasoning_content"),
        ({"messages": chat(("system", "Sky?")) + SKY}, without("system"), "system"),
        ({"messages": SKY + SYSTEM + SKY}, "Mistral", "system"),
        ({"messages": SKY + RESULT}, without("tool"), "tool"),
        ({"messages": SKY, "tools": TOOLS}, "SmolLM2", "tools"),
        ({"messages": SKY}, TEMPLATES["Gemma"].replace("trim", "replace('k', '')"), "user"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_what_would_be_lost_is_refused_until_it_is_allowed(row, template, name):
    with pytest.raises(WouldDrop, match=rf"^rows, row 1: .*allow_dropping: \[{name}\]") as caught:
        read(row, template)
    assert caught.value.name == name
    dataset = read(row, template, allow_dropping=[name])
    assert dataset.adjustments[f"lose their {name}, as allow_dropping permits"] == 1


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (PLAIN | {"completion": float("nan")}, "'completion' must be a string"),
        (PLAIN | {"completion": None}, "'completion' must be a string"),
        (replying(content=None), "content is null"),
        (replying(content=float("nan")), "a missing value"),
        (replying(content=[{"type": "image", "text": "a", "url": "b"}]), "parts that are all text"),
        (replying(role="narrator"), "the role 'narrator' is unknown"),
        (replying(content="a\ud83d"), "half of a character"),
        (replying(role=None), "with a role and content"),
        ({"messages": [{"content": "a"}]}, "with a role and content"),
        ({"messages": [SKY[0], call({"day": DAY})]}, "no form in JSON"),
        ({"messages": [SKY[0], call()]}, "drops this row's tool calls"),
        ({"messages": chat(("user", "<|im_start|>user\nSky?")) + SKY[1:]}, "already has"),
        ({"messages": SKY + chat(("user", READY)) + SKY[1:]}, "message 3 already has"),
        (ALPACA | {"history": 5}, "'history' must list pairs"),
        (ALPACA | {"input": 0}, "'input' must be a string"),
        ({"question": "a", "answer": "b"}, "['question', 'answer']"),
        ({"chosen": "a", "rejected": "b"}, "add --train-mode dpo"),
    ],
)
def test_a_bad_row_is_named(row, message):
    assert message in refusal(row, "SmolLM2").partition("rows, row 1: ")[2]


@pytest.mark.parametrize(
    ("others", "cure"),
    [
        ({"reasoning": "Hm."}, "Start the reply with it"),
        ({"system_message": "Be brief."}, "a column named 'system'"),
        ({"response": "Red."}, "Put it into the reply"),
        ({"label": False}, "to learn their replies as if they were good"),
    ],
)
def test_the_cure_fits_the_column(others, cure):
    assert cure in refusal(PLAIN | others)


def test_reasoning_may_be_repeated_under_another_key():
    details = [{"type": "reasoning.text", "text": "Hm."}]
    row = replying(reasoning_content="Hm.", reasoning_details=details)
    assert targets(row, "GLM") == ["<think>Hm.</think>Blue.<|user|>"]


@pytest.mark.parametrize(
    ("row", "remark"),
    [
        ({"messages": SKY[1:] + SKY}, "open with a reply, which has no prompt and is no target."),
        (
            PLAIN | {"completion": " "},
            "have an empty reply, which teaches the model to say nothing.",
        ),
    ],
)
def test_a_surprising_row_is_counted_but_not_adjusted(row, remark):
    events = []
    with listening([events.append]):
        dataset = read([row, row], train_on="replies")
        read(CALLING, train_on="replies")
    assert [x.text for x in events if isinstance(x, Noted)] == [f"2 of the 2 train rows {remark}"]
    assert not dataset.adjustments


@pytest.mark.parametrize("template", ["SmolLM2", None])
@pytest.mark.parametrize("ending", ["<|im_end|>", "<|im_end|>\n"])
def test_a_text_that_has_its_end_does_not_get_it_again(ending, template):
    for row, key, mode in [
        (PLAIN, "completion", "sft"),
        ({"text": "Blue."}, "text", "sft"),
        ({"prompt": "Sky?", "chosen": "Blue.", "rejected": "Red."}, "chosen", "dpo"),
        ({"chosen": "Sky?\nBlue.", "rejected": "Sky?\nRed."}, "chosen", "dpo"),
    ]:
        dataset = read(row | {key: row[key] + ending}, template, train_mode=mode)
        assert dataset.checksum == read(row, template, train_mode=mode).checksum
        is_templated = template is not None and "prompt" in row
        assert bool(dataset.adjustments) == (is_templated or ending.endswith("\n"))


@pytest.mark.parametrize(("end", "start"), [("", ""), ("", "\n"), ("\n\n", ""), (" ", "")])
def test_a_prompt_that_has_its_template_ends_as_in_generation(end, start):
    row = {"prompt": READY.rstrip() + end, "completion": f"{start}Blue."}
    assert shown(read(row, "SmolLM2", train_on="last")) == f"{READY}[[Blue.<|im_end|>]]"


def test_a_role_that_the_template_names_is_known():
    source = "{% if 'narrator' %}{% endif %}" + TEMPLATES["SmolLM2"]
    assert "narrator\nOnce." in shown(read({"messages": chat(("narrator", "Once.")) + SKY}, source))


def test_reasoning_that_is_stripped_only_from_earlier_turns_is_meant_so():
    inline, apart = replying(content=THOUGHT), replying(reasoning_content="b")
    assert targets({"messages": inline["messages"] * 2}) == [
        "Blue.<|im_end|>",
        f"{THOUGHT}<|im_end|>",
    ]
    assert targets({"messages": apart["messages"] * 2}, "GLM") == [
        "Blue.<|user|>",
        "<think>b</think>Blue.<|user|>",
    ]


@pytest.mark.parametrize("ending", ["", "<|im_end|>", "<|im_end|>\n"])
def test_a_prompt_that_has_its_template_does_not_get_it_again(ending):
    dataset = read({"prompt": READY, "completion": f"Blue.{ending}"}, "SmolLM2", train_on="last")
    assert shown(dataset) == f"{READY}[[Blue.<|im_end|>]]"
    assert dataset.adjustments
    about_it = {"prompt": "What is <|im_start|>user for?", "completion": "<|im_start|>"}
    assert not read(about_it, "SmolLM2").adjustments


def for_mlx_lm(row, **options):
    config = Config(mlx_lm_batches=True, **options)
    encoder = Encoder(shared_tokenizer("SmolLM2"), config, DAY)
    return next(each_row([source_of_rows("rows", [row], config)], encoder.as_messages))


def test_mlx_lm_gets_the_rows_that_it_reads_rightly_and_no_others():
    for row in (PLAIN | {"id": None}, {"text": "a"}, {"messages": SKY}):
        assert for_mlx_lm(row) == row
    for row in ({"conversations": SHAREGPT}, replying(role="gpt")):
        assert for_mlx_lm(row) == {"messages": SKY, "tools": None}
    muted = {"messages": replying(weight=0)["messages"] + SKY}
    assert for_mlx_lm(muted, train_on="last") == muted
    ready = PLAIN | {"prompt": READY}
    for row in (muted, ready, PLAIN | {"system": "Be brief."}, replying(reasoning_content="Hm.")):
        with pytest.raises(BadRow, match=r"--mlx-lm-batches out|drops the reasoning"):
            for_mlx_lm(row)


def generated(seed, is_pair):
    """Make a row in which each text is another word. Also give those that may be stripped."""
    rng, words, early = random.Random(seed), [], set()

    def text():
        words.append(f"w{len(words)}x")
        return rng.choice(["{}", "{}", " {}\n", 'The "{}"\n\né', "<b>{}", "The {}"]).format(
            words[-1]
        )

    def reply(is_last):
        message = {"role": "assistant", "content": text()}
        if (kind := rng.randrange(10)) < 2:
            inline = {"content": f"<think>{text()}</think>{message['content']}"} if kind else None
            message |= inline or {rng.choice(["reasoning_content", "thinking"]): text()}
            early.update(() if is_last else words[-1:])
        if kind == 2:
            return [call({"a": text()}) | message, *([] if is_last else chat(("tool", text())))]
        return [message | ({"weight": 0} if kind == 3 and not is_last else {})]

    def prompt():
        turns = chat(("system", text())) if rng.random() < 0.3 else []
        for _ in range(rng.choice([0, 0, 1, 2, 9])):
            turns += chat((rng.choice(["user"] * 20 + ["system"]), text())) + reply(False)
        return turns + chat(("user", text()))

    forms = [
        lambda: {"messages": prompt() + reply(True)},
        lambda: {"prompt": prompt(), "completion": reply(True)},
        lambda: {"prompt": text(), "completion": text()},
        lambda: {"instruction": text(), "output": text(), "history": [[text(), text()]]},
        lambda: {"text": text()},
    ]
    if is_pair:
        forms = [
            lambda: {rng.choice(["prompt", "question", "instruction", "problem"]): text() + " ?"},
            lambda: {rng.choice(["prompt", "messages", "conversations"]): prompt()},
        ]
    row = rng.choice(forms)()
    if is_pair:
        row |= {"chosen": text(), "rejected": text()}
    for key in ("system", "input", "context", "prompt", "question", "response", "tools"):
        if key not in row and rng.random() < 0.08:
            row[key] = [{"name": text()}] if key == "tools" else text()
    return row, set(words), early


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("count", [60, pytest.param(1000, marks=pytest.mark.exhaustive)])
def test_each_text_of_a_row_reaches_the_tokens_or_causes_a_refusal(name, count):
    tokenizer, accepted = shared_tokenizer(name), 0
    for seed in range(count):
        row, words, early = generated(seed, is_pair := seed % 3 == 0)
        options = {"train_mode": "dpo" if is_pair else "sft", "max_seq_length": 10**5}
        try:
            dataset = read(row, tokenizer, train_on=["all", "replies"][seed % 2], **options)
        except BadRow:
            continue
        accepted += 1
        sides = [dataset.sequence(0, side)[0].tolist() for side in range(dataset.sequences)]
        text = "".join(map(tokenizer.decode, sides))
        lost = {word for word in words if word not in text}
        assert lost <= (early if name in ("Qwen3", "GLM") else set()), row
        assert all(tokenizer.eos_token_ids.intersection(side[-2:]) for side in sides), row
    assert accepted > count / 4
