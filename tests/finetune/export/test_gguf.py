"""The GGUF file, as the gguf package reads it."""

import json
import shlex
from pathlib import Path

import mlx.core as mx
import pytest
from exporting import export, finetune, kept_by, loaded, model_in, save_base, save_run


@pytest.mark.parametrize(
    ("base", "bits", "kind", "is_exact"),
    [
        ({}, None, "Q4_1", True),
        ({"bits": 3}, None, "Q4_1", True),
        ({"bits": 5}, None, "Q5_1", True),
        ({"mode": "mxfp4"}, None, "MXFP4", True),
        ({"bits": None}, None, "BF16", True),
        ({"bits": None, "dtype": mx.float32}, None, "F32", True),
        ({"bits": 8}, None, "Q8_0", False),
        ({"mode": "nvfp4"}, None, "Q8_0", False),
        ({"bits": None}, 4, "Q4_1", False),
        ({}, 8, "Q8_0", False),
        ({"dtype": mx.float32}, 16, "F16", False),
    ],
    ids=str,
)
@pytest.mark.usefixtures("_any_share")
def test_the_file_holds_the_model_that_was_checked(base, bits, kind, is_exact):
    save_base("qwen2", **base)
    save_run(0.1)
    result = export("out.gguf", "gguf", bits)
    model, kinds = model_in("out.gguf")
    assert kept_by(model) == pytest.approx(result.kept, abs=1e-3)
    assert result.kept > (0.85 if kind == "MXFP4" else 0.95)
    assert {kinds[f"blk.{block}.ffn_up.weight"] for block in (0, 1)} == {kind}
    assert kinds["output_norm.weight"] == kinds["blk.0.attn_q.bias"] == "F32"
    ours, theirs = (each.layers[0].mlp.up_proj.weight for each in (model, loaded("base")))
    assert mx.array_equal(ours, theirs) == is_exact


def test_a_fallback_to_more_bits_mixes_types():
    save_base("qwen2")
    save_run(0.002)
    export("out.gguf", "gguf")
    model, kinds = model_in("out.gguf")
    assert [kinds[f"blk.{block}.ffn_up.weight"] for block in (0, 1)] == ["Q4_1", "Q8_0"]
    assert kept_by(model) > 0.95


def test_the_lines_that_run_it_keep_its_name_as_text():
    save_base()
    save_run(0.1)
    result = export("it's $(my) model.gguf", "gguf")
    assert shlex.split(result.usage["llama.cpp"])[2] == str(result.path)
    words = shlex.split(result.usage["Ollama"])
    assert f'FROM "{result.path}"' in words
    assert words[-3:] == ["ollama", "run", "it-s-my-model"]


@pytest.mark.parametrize(
    ("base", "rules", "words"),
    [
        ({"kind": "capped"}, {}, "the family gemma2"),
        ({"kind": "windowed"}, {}, "sliding windows"),
        ({"rope_traditional": True}, {}, "rope_traditional"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, {}, "dynamic"),
        ({"rope_scaling": {"type": "yarn", "factor": 2.0, "mscale": 0.7}}, {}, "mscale"),
        ({}, {"pre_tokenizer": {"type": "Whitespace"}}, "Whitespace"),
        ({}, {"normalizer": {"type": "Lowercase"}}, "Lowercase"),
    ],
)
def test_what_is_not_verified_is_refused_by_name(base, rules, words):
    save_base(**base)
    save_run()
    file = Path("base/tokenizer.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | rules))
    with pytest.raises(finetune.Error, match=f"{words}.*--bits 16"):
        export("out.gguf", "gguf")
