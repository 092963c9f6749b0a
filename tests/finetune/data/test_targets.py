"""The targets are the replies of the template's own text, and the last ends where models stop."""

import datetime
import json
import shutil

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest
from reading import ARGUMENTS, SKY, TOOLS, call, read, refusal, runs, shown, targets
from scripts import ROOT
from templates import TEMPLATES, chat, tokenizer_with

mlx_lm = pytest.importorskip("mlx_lm")
processors = pytest.importorskip("tokenizers.processors")

ENDS = dict.fromkeys(TEMPLATES, "<|im_end|>") | {"Llama 3": "<eot>", "Gemma": "<eot>"}
ENDS["GLM"] = "<|user|>"
TALK = chat(
    ("system", "Be brief."),
    ("user", "Say yes. "),
    ("assistant", "<b>yes</b>"),
    ("user", "yes <eot><|im_end|>"),
    ("assistant", "yes été 🦜"),
)
MORE = chat(("user", "More."))
STOPPED = "got a stop token after the last reply"


@pytest.mark.parametrize("has_offsets", [True, False])
@pytest.mark.parametrize("first", ["<b>yes</b>", "no {0}"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_the_mask_goes_by_roles(name, first, has_offsets, monkeypatch):
    tokenizer, talk = tokenizer_with(name), [*TALK[:2], *chat(("assistant", first)), *TALK[3:]]
    if not has_offsets:
        monkeypatch.setattr(type(tokenizer._tokenizer), "backend_tokenizer", None)
    replies = [first + ENDS[name] * (name != "plain"), "yes été 🦜" + ENDS[name]]
    assert targets({"messages": talk + MORE}, tokenizer) == replies
    assert targets({"messages": talk + MORE}, tokenizer, "last") == replies[1:]
    replies[1] = "<think>\n\n</think>\n\n" * (name == "Qwen3") + replies[1]
    assert targets({"messages": talk}, tokenizer) == replies
    if name not in ("plain", "GLM"):
        dataset = read({"messages": talk}, tokenizer)
        tokens, mask = dataset.sequence(0)
        assert (tokens.tolist(), mask[1:].all()) == (tokenizer.apply_chat_template(talk), True)
        assert not dataset.adjustments
        assert dataset.last_tokens == {tokenizer.convert_tokens_to_ids(ENDS[name])}


def test_the_real_template_of_smol_lm(smol_lm):
    replies = [turn["content"] + "<|im_end|>" for turn in TALK[2::2]]
    assert targets({"messages": TALK[1:]}, mlx_lm.utils.load_tokenizer(smol_lm)) == replies


@pytest.mark.parametrize("train_on", ["all", "replies"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_many_rows_that_start_alike_give_what_each_gives_alone(name, train_on):
    system = chat(("system", "Sé 🦜 brief."))
    rows = [
        {"messages": system + chat(("user", f"{i}?"), ("assistant", f"é{i}"))} for i in range(20)
    ]
    together = read(rows, name, train_on=train_on)
    for i in (0, 19):
        alone = read(rows[i], name, train_on=train_on).sequence(0)
        assert [x.tolist() for x in together.sequence(i)] == [x.tolist() for x in alone]


def test_a_token_that_merges_with_the_header_is_a_target(smol_lm):
    row = {"prompt": "Hello", "completion": "Hello there"}
    assert targets(row, tokenizer_with("plain", smol_lm)) == [" Hello there<|im_end|>"]


@pytest.mark.parametrize("turns", [1, 12])
def test_a_template_that_reads_how_a_message_ends(turns):
    thought = "<think>\nb\n</think>\n\nc"
    steps = chat(("user", "<result>d</result>"), ("assistant", thought)) * turns
    row = {"messages": chat(("user", "a"), ("assistant", thought)) + steps}
    assert targets(row) == [f"{thought}<|im_end|>"] * (turns + 1)


@pytest.mark.parametrize("name", ["SmolLM2", "Qwen3", "R1", "Gemma", "Mistral", "GLM"])
def test_the_work_is_linear_in_the_turns(name):
    tokenizer, rendered = tokenizer_with(name), []
    apply = tokenizer._tokenizer.apply_chat_template
    tokenizer._tokenizer.apply_chat_template = lambda messages, **options: (
        rendered.append(len(messages)) or apply(messages, **options)
    )
    work = []
    for count in (20, 200):
        turns = [(role, f"{role} {i}") for i in range(count) for role in ("user", "assistant")]
        found = targets({"messages": chat(*turns) + MORE}, tokenizer, max_seq_length=10**5)
        assert found == [f"assistant {i}{ENDS[name]}" for i in range(count)]
        work.append(sum(rendered))
        rendered.clear()
    assert work[1] < 11 * work[0]


@pytest.mark.parametrize("times", [0, 1, 2])
@pytest.mark.parametrize("name", ["Llama 3", "Qwen3", "R1"])
def test_a_tool_call_is_a_reply_and_is_encoded_once(name, times):
    arguments = ARGUMENTS
    for _ in range(times):
        arguments = json.dumps(arguments)
    row = {"messages": [SKY[0], call(arguments), *chat(("tool", 'it "rains"'))]}
    assert targets(row, name, "last") == [f'<call>weather {{"city": "Köln"}}</call>{ENDS[name]}']
    assert bool(read(row, name).adjustments) == (times == 2)


@pytest.mark.parametrize(
    "mark",
    [
        {"weight": 0},
        {"weight": "0"},
        {"train": False},
        {"loss": False},
        {"masked": True},
        {"train_on": False},
    ],
    ids=str,
)
def test_a_reply_that_is_marked_is_never_a_target(mark):
    row = {"messages": [SKY[0], chat(("assistant", "Five."))[0] | mark, *SKY]}
    assert targets(row, "Gemma") == targets(row, "Gemma", "last") == ["Blue.<eot>"]
    dataset = read(row, "Gemma")
    assert [text for text, mask in runs(dataset) if not mask] == ["<s>", "Five.<eot>"]
    assert dataset.adjustments == {"have a reply that is marked as no target": 1}


def test_other_marks():
    row = {"messages": [SKY[0] | {"weight": 0.0}, SKY[1] | {"weight": 1.0, "train": True}]}
    assert (
        shown(read(row, "Gemma")) == "<s>[[<head>user\n]]Sky?[[<eot>\n<head>model\nBlue.<eot>\n]]"
    )
    assert not read(row, train_on="replies").adjustments
    assert targets({"messages": [SKY[0], SKY[1] | {"Weight": 0}, *SKY]}, "Gemma") == ["Blue.<eot>"]
    assert "weight 0.5" in refusal({"messages": [SKY[0], SKY[1] | {"weight": 0.5}]})


def test_text_gets_one_bos_token():
    tokenizer = tokenizer_with("Gemma")
    tokenizer.bos_token = "<s>"
    bos = tokenizer.bos_token_id
    adding = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", bos)])
    tokenizer.backend_tokenizer.post_processor = adding
    ready = {"prompt": "<head>user\na<eot>\n<head>model\n", "completion": "b"}
    for row in ({"text": "<s>a"}, {"text": "a"}, {"messages": TALK}, ready):
        tokens = read(row, tokenizer).sequence(0)[0].tolist()
        assert (tokens[0], tokens.count(bos)) == (bos, 1)


def test_without_a_template_a_prompt_and_its_completion_are_joined():
    row = {"prompt": "Sky?\n", "completion": "Blue."}
    assert shown(read(row, None, train_on="last")) == "Sky?\n[[Blue.<|im_end|>]]"
    assert "no chat template" in refusal({"messages": SKY}, None)
    assert "[tools]" in refusal(row | {"tools": TOOLS}, None)


@pytest.mark.parametrize("train_on", ["all", "replies", "last"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_base_model_learns_only_to_stop_after_a_reply(name, train_on):
    tokenizer = tokenizer_with(name, is_base=True)
    rows = [{"messages": chat(("user", "Sea?"), ("assistant", x)) + SKY} for x in ("Wet.", "<Wet.")]
    dataset = read(rows, tokenizer, train_on=train_on)
    for row in (0, 1):
        text = shown(dataset, row)
        assert text.endswith("Blue.<|endoftext|>]]")
        assert text.count("<|endoftext|>") == 1
        assert ("Wet.]]" in text) == (train_on != "last")
    assert dataset.adjustments == {STOPPED: 2}
    assert dataset.last_tokens == {tokenizer.eos_token_id}
    ends_on_a_user = shown(read({"messages": SKY + MORE}, tokenizer, train_on=train_on))
    assert "Blue.<|endoftext|>" in ends_on_a_user
    assert ("More." in ends_on_a_user) == (train_on == "all")


@pytest.mark.parametrize("train_on", ["all", "replies", "last"])
def test_a_reply_that_nothing_closes_ends_with_the_header_that_would_follow(train_on):
    assert shown(read({"messages": SKY}, "GLM", train_on=train_on)).endswith("Blue.<|user|>]]")
    calling = read({"messages": [SKY[0], call()]}, "GLM", train_on=train_on)
    assert shown(calling).endswith("</call><|observation|>]]")
    base = read({"messages": [SKY[0], call()]}, tokenizer_with("Qwen3", is_base=True))
    assert shown(base).endswith("</call><|endoftext|>]]")


@pytest.mark.parametrize(("name", "train_on"), [("SmolLM2", "all"), ("GLM", "replies")])
def test_a_tuned_model_stops_directly_after_its_reply(name, train_on):
    from mlx_lm.models import llama

    tokenizer = tokenizer_with(name, is_base=name != "GLM")
    config = json.loads((ROOT / "tests/stored/tiny-model/config.json").read_text())
    model = llama.Model(llama.ModelArgs.from_dict(config | {"vocab_size": len(tokenizer)}))
    tokens, mask = map(mx.array, read({"messages": SKY}, tokenizer, train_on=train_on).sequence(0))

    def loss():
        return (nn.losses.cross_entropy(model(tokens[None, :-1])[0], tokens[1:]) * mask[1:]).sum()

    optimizer = optim.Adam(1e-2)
    for _ in range(60):
        optimizer.update(model, nn.value_and_grad(model, loss)()[1])
        mx.eval(model.state, optimizer.state)
    prompt = tokenizer.apply_chat_template(SKY[:1], add_generation_prompt=True)
    *reply, last = mlx_lm.stream_generate(model, tokenizer, prompt, max_tokens=30)
    assert (tokenizer.decode([each.token for each in reply]), last.finish_reason) == (
        "Blue.",
        "stop",
    )


def test_a_template_gets_the_date_of_the_run():
    today = "{% if strftime_now is defined %}{{ strftime_now('%d %b %Y') }}{% endif %}"
    tokenizer = tokenizer_with(today + TEMPLATES["Gemma"])
    dataset = read([{"messages": SKY}, {"messages": [SKY[0] | {"id": 1}, SKY[1]]}], tokenizer)
    assert all("4 Mar 2025" in shown(dataset, row) for row in (0, 1))
    assert dataset.adjustments["got the run's date from the chat template"] == 2
    assert str(datetime.date.today().year) in tokenizer.apply_chat_template(SKY, tokenize=False)


def test_the_template_of_deepseek_that_demands_reasoning(tmp_path):
    pytest.importorskip("mlx_lm.chat_templates.deepseek_v32")
    tokenizer = tokenizer_with(None)
    end = "<\uff5cend\u2581of\u2581sentence\uff5c>"
    tokenizer.add_special_tokens({"eos_token": end})
    tokenizer.save_pretrained(tmp_path)
    shutil.copy(ROOT / "tests/stored/tiny-model/config.json", tmp_path)
    tokenizer = mlx_lm.utils.load_tokenizer(tmp_path, {"chat_template_type": "deepseek_v32"})
    thought = {"messages": [SKY[0], SKY[1] | {"reasoning_content": "Hm."}]}
    assert targets(thought, tokenizer) == [f"Hm.</think>Blue.{end}"]
    assert shown(read({"messages": SKY}, tokenizer, train_on="last")).endswith(
        f"</think>[[Blue.{end}]]"
    )
