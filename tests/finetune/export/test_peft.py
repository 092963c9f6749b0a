"""The adapter for PEFT, read by the formulas that PEFT documents."""

import json
from pathlib import Path

import mlx.core as mx
import pytest
from exporting import export, finetune, loaded, save_base, save_run, weights_in


def exported():
    export("out", "peft")
    arrays = {n.removeprefix("base_model.model."): x for n, x in weights_in("out").items()}
    return json.loads(Path("out/adapter_config.json").read_text()), arrays


@pytest.mark.parametrize("kind", ["lora", "dora"])
def test_each_layer_computes_what_it_does_in_mlx_lm(kind):
    save_base("qwen2", bits=None)
    save_run(0.1, kind)
    config, arrays = exported()
    layers = {p: m for p, m in loaded("base", "adapters").named_modules() if "lora_a" in m}
    assert config["target_modules"] == sorted(layers)
    assert config["use_dora"] == (kind == "dora")
    for path, layer in layers.items():
        update = arrays.pop(f"{path}.lora_B.weight") @ arrays.pop(f"{path}.lora_A.weight")
        weight = layer.linear.weight + config["lora_alpha"] / config["r"] * update
        if kind == "dora":
            weight *= (arrays.pop(f"{path}.lora_magnitude_vector") / (weight**2).sum(1) ** 0.5)[
                :, None
            ]
        x = mx.random.normal((3, weight.shape[1]))
        assert mx.allclose(x @ weight.T + layer.linear.get("bias", 0), layer(x), atol=1e-4)
    assert not arrays


def test_a_base_that_only_mlx_reads_is_not_recommended_to_vllm():
    save_base()
    save_run()
    result = export("out", "peft", notes=(notes := []))
    assert result.usage["vLLM"].startswith("vllm serve ORIGINAL_MODEL ")
    assert "transformers cannot read it" in notes[0]


def test_a_tied_embedding_gives_its_update_to_the_head_too():
    save_base(bits=None)
    save_run(0.1, keys=["model.embed_tokens"])
    config, arrays = exported()
    layer, scale = loaded("base", "adapters").model.embed_tokens, config["lora_alpha"] / config["r"]
    assert config["target_modules"] == ["lm_head", "model.embed_tokens"]
    a, b = (arrays[f"model.embed_tokens.lora_embedding_{side}"] for side in "AB")
    assert mx.allclose(layer.embedding.weight + scale * (b @ a).T, layer(mx.arange(384)), atol=1e-5)
    head = (
        layer.embedding.weight
        + scale * arrays["lm_head.lora_B.weight"] @ arrays["lm_head.lora_A.weight"]
    )
    assert mx.allclose(head.T, layer.as_linear(mx.eye(64)), atol=1e-5)


@pytest.mark.parametrize(
    ("base", "run", "words"),
    [
        ("tied", {"kind": "full"}, "has no adapter"),
        ("tied", {"kind": "dora", "keys": ["model.embed_tokens"]}, "scales columns"),
        ("tied", {"size": float("nan")}, "not finite"),
        ("experts", {}, "adapter for each expert"),
        ("learned positions", {}, "gpt2 have not been verified"),
    ],
)
def test_what_peft_cannot_express_is_refused(base, run, words):
    save_base(base, bits=None)
    save_run(**run)
    with pytest.raises(finetune.Error, match=words):
        export("out", "peft")
    assert not Path("out").exists()
