"""Each family and each kind of tokenizer in llama.cpp, beside mlx-lm."""

import http.client
import json
import os
import shutil
import subprocess
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import pytest
from exporting import SETTINGS, WORDS, export, loaded, model_in, save_base, save_run, utils
from scripts import free_port

SERVER = shutil.which(os.environ.get("LLAMA_SERVER", "llama-server"))
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not SERVER and "LLAMA_SERVER" not in os.environ,
        reason="llama.cpp is absent: put llama-server on the PATH, or name it in LLAMA_SERVER",
    ),
]

TEXT = "It's 12345, isn't IT?  Twice\n\n  spaced:\tété, 日本 🦙 SoftWare/\n(the Software) 1 2"
CHAT = [{"role": "user", "content": TEXT}, {"role": "assistant", "content": "Yes."}]
CHAT += [{"role": "user", "content": " ".join(WORDS[:20])}]

# These are as in the models' own tokenizer.json.
LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
CORPUS = [" ".join(WORDS), *[TEXT.replace("🦙", "")] * 4]


def byte_level(tokenizer_class, regex=None, digits=False):
    """Learn merges across all borders, so that a wrong way of splitting gives other tokens."""
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

    steps = pre_tokenizers
    learner = Tokenizer(models.BPE(ignore_merges=bool(regex)))
    learner.pre_tokenizer = steps.ByteLevel(False, use_regex=False)
    settings = {"vocab_size": 380, "initial_alphabet": steps.ByteLevel.alphabet()}
    pairs = [TEXT[i : i + 2] for i in range(len(TEXT))] + WORDS[:30]
    trainer = trainers.BpeTrainer(**settings, special_tokens=SPECIAL)
    learner.train_from_iterator(pairs, trainer)
    first = [steps.Split(Regex(regex), "isolated")] if regex else [steps.Digits(True)] * digits
    learner.pre_tokenizer = steps.Sequence([*first, steps.ByteLevel(False, use_regex=not regex)])
    learner.decoder = decoders.ByteLevel()
    learner.save("base/tokenizer.json")
    return {"tokenizer_class": tokenizer_class}


def sentencepiece(tokenizer_class, **settings):
    """transformers converts the file, as it did for the published models."""
    import sentencepiece

    Path("base/tokenizer.json").unlink()
    with open("base/tokenizer.model", "wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(CORPUS),
            model_writer=file,
            model_type="bpe",
            vocab_size=380,
            byte_fallback=True,
            minloglevel=2,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            control_symbols=SPECIAL[3:],
        )
    return {
        "tokenizer_class": tokenizer_class,
        "add_bos_token": True,
        "start": "{{ bos_token }}",
    } | settings


FAST = "PreTrainedTokenizerFast"
LLAMA_3_ROPE = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA_3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
GEMMA = {"sliding_window": 8, "sliding_window_pattern": 2, "query_pre_attn_scalar": 12}
GEMMA |= {"rope_local_base_freq": 30.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
CASES = {
    "Llama 3": ("tied", {"rope_scaling": LLAMA_3_ROPE}, lambda: byte_level(FAST, LLAMA_3)),
    "SmolLM": ("tied", {"attention_bias": True}, lambda: byte_level(FAST, digits=True)),
    "Llama 2": ("untied", {}, lambda: sentencepiece("LlamaTokenizer", legacy=True, start="")),
    "Mistral": ("mistral", {}, lambda: sentencepiece("LlamaTokenizer", legacy=False)),
    "Mistral Nemo": ("mistral", {"head_dim": 32}, lambda: byte_level(FAST, TEKKEN)),
    "Qwen2": ("qwen2", {"rope_scaling": YARN}, lambda: byte_level("Qwen2Tokenizer")),
    "Qwen3": (
        "qwen3",
        {"head_dim": 32, "tie_word_embeddings": False},
        lambda: byte_level("GPT2Tokenizer"),
    ),
    "Gemma 3": ("gemma3_text", GEMMA, lambda: sentencepiece("GemmaTokenizer")),
    "Gemma 3 with images": (
        "gemma3",
        {"text_config": {"model_type": "gemma3_text", **SETTINGS, **GEMMA}},
        lambda: sentencepiece("GemmaTokenizer"),
    ),
}


@contextmanager
def serving(path):
    port = free_port()

    def ask(route, **body):
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
            connection.request("POST" if body else "GET", route, json.dumps(body) if body else None)
            return json.load(connection.getresponse())

    command = [SERVER, "--model", path, "--host", "127.0.0.1", "--port", str(port), "--offline"]
    command += ["--ctx-size", "512", "--threads", "1", "--parallel", "1", "--no-warmup"]
    plain = {name: x for name, x in os.environ.items() if name != "LD_PRELOAD"}
    with (
        open("server.log", "w") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=plain) as server,
    ):
        try:
            for _ in range(2400):
                assert server.poll() is None, Path("server.log").read_text()[-2000:]
                with suppress(OSError):
                    if ask("/health").get("status") == "ok":
                        break
                time.sleep(0.05)
            yield ask
        finally:
            server.kill()


def assert_runs_alike(ask, model, tokenizer, tolerance):
    prompt = ask("/apply-template", messages=CHAT)["prompt"]
    tokens = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)
    assert ask("/tokenize", content=prompt, add_special=True)["tokens"] == tokens
    whole = [[tokens[-1], 100]]  # The server reports nothing for a part of a character.
    reply = ask("/completion", prompt=tokens, n_predict=1, n_probs=10, logit_bias=whole)
    best = reply["completion_probabilities"][0]["top_logprobs"]
    truth = nn.log_softmax(model(mx.array([tokens]))[0, -1])
    expected = [truth[each["id"]].item() for each in best]
    assert [each["logprob"] for each in best] == pytest.approx(expected, abs=tolerance)


def set_tokenizer(settings):
    file = Path("base/tokenizer_config.json")
    template = settings.pop("start", "") + json.loads(file.read_text())["chat_template"]
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<unk>"}
    names |= {"mask_token": "<unk>", "extra_special_tokens": SPECIAL[3:]}
    file.write_text(json.dumps({**names, "chat_template": template, **settings}))
    Path("base/generation_config.json").write_text('{"eos_token_id": [2, 4, 3]}')


@pytest.mark.parametrize("name", CASES)
def test_tokens_and_log_probabilities_are_those_of_mlx_lm(name):
    kind, settings, make_tokenizer = CASES[name]
    save_base(kind, bits=None, dtype=mx.float32, **settings)
    set_tokenizer(make_tokenizer())
    save_run(0.2, blocks=2)
    export("out.gguf", "gguf")
    with serving("out.gguf") as ask:
        assert_runs_alike(ask, loaded("base", "adapters"), utils.load("base")[1], 0.02)
        for stop in (2, 3, 4):
            reply = ask("/completion", prompt=[9], n_predict=3, logit_bias=[[stop, 100]])
            assert (reply["stop_type"], reply["tokens_predicted"]) == ("eos", 1)


@pytest.mark.parametrize(
    ("base", "bits"),
    [({}, 4), ({}, 8), ({}, 16), ({"bits": 5}, 5), ({"mode": "mxfp4"}, 4)],
    ids=str,
)
@pytest.mark.usefixtures("_any_share")
def test_each_type_runs_as_the_merged_model_does(base, bits):
    save_base("qwen2", **base)
    save_run(0.1)
    export("out.gguf", "gguf", bits)
    with serving("out.gguf") as ask:
        assert_runs_alike(ask, model_in("out.gguf")[0], utils.load("base")[1], 0.1)


@pytest.mark.exhaustive
def test_a_real_tokenizer_and_its_template(two_blocks):
    save_run(0.02, base=str(two_blocks))
    export("out.gguf", "gguf")
    with serving("out.gguf") as ask:
        assert_runs_alike(ask, loaded(two_blocks, "adapters"), utils.load(two_blocks)[1], 0.05)
