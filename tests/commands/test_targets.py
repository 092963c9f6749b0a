"""The targets are the replies of the template's own text, and nothing else."""

import json
from itertools import groupby
from types import SimpleNamespace

import pytest
from templates import TEMPLATES, chat, tokenizer_with

pytest.importorskip("mlx_lm.cli_ui")

from mlx_lm.utils import load_tokenizer
from tokenizers.processors import TemplateProcessing

from mlx_nn_utils.finetune.data.encoding import Encoder
from mlx_nn_utils.finetune.data.formats import BadRow, parse

ENDS = dict.fromkeys(TEMPLATES, "<|im_end|>") | {"Llama 3": "<eot>", "Gemma": "<eot>"}
ENDS["plain"] = "\n\n"
TALK = chat(
    ("system", "Be brief."),
    ("user", "Say yes. "),
    ("assistant", "<b>yes</b>"),
    ("user", "yes <eot><|im_end|>"),
    ("assistant", "yes été 🦜"),
)
ARGUMENTS = {"city": "Köln"}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "the sky"}}]


def encoded(tokenizer, row, train_on="replies"):
    return Encoder(tokenizer)(parse(row, row, SimpleNamespace(train_on=train_on)), train_on)


def targets(tokenizer, row, train_on="replies"):
    runs = groupby(zip(*encoded(tokenizer, row, train_on), strict=True), lambda pair: pair[1])
    return [tokenizer.decode([token for token, _ in run]) for is_target, run in runs if is_target]


@pytest.mark.parametrize("has_offsets", [True, False])
@pytest.mark.parametrize("name", TEMPLATES)
def test_the_mask_goes_by_roles(name, has_offsets, monkeypatch):
    tokenizer = tokenizer_with(name)
    if not has_offsets:
        monkeypatch.setattr(type(tokenizer._tokenizer), "backend_tokenizer", None)
    replies = [turn["content"] + ENDS[name] for turn in TALK[2::2]]
    ends_on_a_user = {"messages": [*TALK, *chat(("user", "More."))]}
    assert targets(tokenizer, ends_on_a_user) == replies
    assert targets(tokenizer, ends_on_a_user, "last") == replies[1:]
    replies[1] = "<think>\n\n</think>\n\n" * (name == "Qwen3") + replies[1]
    assert targets(tokenizer, {"messages": TALK}) == replies
    tokens, mask = encoded(tokenizer, {"messages": TALK}, "all")
    assert (tokens, all(mask)) == (tokenizer.apply_chat_template(TALK), True)


def test_the_real_template_of_smol_lm(smol_lm):
    replies = [turn["content"] + "<|im_end|>" for turn in TALK[2::2]]
    assert targets(load_tokenizer(smol_lm), {"messages": TALK[1:]}) == replies


def test_a_token_that_merges_with_the_header_is_a_target(smol_lm):
    row = {"prompt": "Hello", "completion": "Hello there"}
    assert targets(tokenizer_with("plain", smol_lm), row) == [" Hello there\n\n"]


def test_reasoning_is_trained_where_the_template_keeps_it():
    turns = [("user", "a"), ("assistant", "<think>\nb\n</think>\n\nc")]
    row = {"messages": chat(*turns, *turns)}
    assert targets(tokenizer_with("Qwen3"), row) == ["c<|im_end|>", f"{turns[1][1]}<|im_end|>"]
    assert targets(tokenizer_with("R1"), row) == ["c<|im_end|>"] * 2


def test_a_template_that_reads_how_a_message_ends():
    thought = "<think>\nb\n</think>\n\nc"
    turns = ("user", "a"), ("assistant", thought), ("user", "<result>d</result>")
    row = {"messages": chat(*turns, ("assistant", thought))}
    assert targets(tokenizer_with("Qwen3"), row) == [f"{thought}<|im_end|>"] * 2


def calling(arguments):
    call = {"type": "function", "function": {"name": "weather", "arguments": arguments}}
    reply = {"role": "assistant", "content": None, "tool_calls": [call]}
    return {"messages": [*TALK[1:2], reply, *chat(("tool", 'it "rains"'))], "tools": TOOLS}


@pytest.mark.parametrize("arguments", [ARGUMENTS, json.dumps(ARGUMENTS)], ids=["object", "string"])
@pytest.mark.parametrize("name", ["Llama 3", "Qwen3", "R1"])
def test_a_tool_call_is_a_reply_and_is_encoded_once(name, arguments, capsys):
    tokenizer, row = tokenizer_with(name), calling(arguments)
    expected = f'<call>weather {{"city": "Köln"}}</call>{ENDS[name]}'
    assert targets(tokenizer, row, "last") == [expected]
    has_tools = "the sky" in tokenizer.decode(encoded(tokenizer, row).tokens)
    assert has_tools == (name != "R1") != ("leaves the rows' 'tools'" in capsys.readouterr().out)


@pytest.mark.parametrize("train_on", ["all", "replies"])
@pytest.mark.parametrize("name", ["SmolLM2", "Gemma"])
def test_a_template_that_drops_tool_calls_is_named(name, train_on):
    with pytest.raises(BadRow, match="drops this row's tool calls"):
        encoded(tokenizer_with(name), calling(ARGUMENTS), train_on)


def test_a_reply_of_weight_0_is_only_context():
    messages = [*TALK[:2], TALK[2] | {"weight": 0}, *TALK[3:]]
    assert targets(tokenizer_with("Gemma"), {"messages": messages}) == ["yes été 🦜<eot>"]


def test_text_gets_one_bos_token():
    tokenizer = tokenizer_with("Gemma")
    tokenizer.bos_token = "<s>"
    bos = tokenizer.bos_token_id
    adding = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", bos)])
    tokenizer.backend_tokenizer.post_processor = adding
    for row in ({"text": "<s>a"}, {"text": "a"}, {"messages": TALK}):
        tokens = encoded(tokenizer, row, "all").tokens
        assert (tokens[0], tokens.count(bos)) == (bos, 1)


OLD_CALL = {"role": "assistant", "function_call": {"name": "weather", "arguments": ARGUMENTS}}
SHAREGPT = [
    {"from": "human", "value": "Say yes. "},
    {"from": "function_call", "value": json.dumps({"name": "weather", "arguments": ARGUMENTS})},
    {"from": "observation", "value": 'it "rains"'},
]


@pytest.mark.parametrize(
    ("row", "same"),
    [
        (
            {"messages": [TALK[1], OLD_CALL, *chat(("function", 'it "rains"'))], "tools": TOOLS},
            calling(ARGUMENTS),
        ),
        ({"conversations": SHAREGPT, "tools": json.dumps(TOOLS)}, calling(ARGUMENTS)),
        (
            {"conversations": [SHAREGPT[0], {"from": "GPT", "value": "b"}], "system": "Be brief."},
            {"messages": [*TALK[:2], *chat(("assistant", "b"))]},
        ),
        (
            {"instruction": "a", "input": "b", "output": "c", "text": "abc"},
            {"prompt": "a\n\nb", "completion": "c"},
        ),
        (
            {"instruction": "a", "input": "", "output": "c"},
            {"messages": chat(("user", [{"type": "text", "text": "a"}]), ("assistant", "c"))},
        ),
    ],
)
def test_each_form_gives_the_same_tokens(row, same):
    tokenizer = tokenizer_with("Qwen3")
    assert encoded(tokenizer, row) == encoded(tokenizer, same)
