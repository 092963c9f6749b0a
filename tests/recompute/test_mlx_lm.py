"""Tiny, randomly initialised models of mlx-lm's families give the plain gradients."""

import importlib

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_map
from support import assert_unchanged_by, loss_and_state

from mlx_nn_utils import checkpoint_inplace, policies

lora = pytest.importorskip("mlx_lm.tuner.utils")
caches = pytest.importorskip("mlx_lm.models.cache")

COMMON = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "rms_norm_eps": 1e-5,
    "vocab_size": 64,
    "max_position_embeddings": 64,
    "rope_theta": 10000.0,
    "tie_word_embeddings": True,
}
FAMILIES = {
    "llama": {},
    "qwen3": {},
    "gemma2": {"query_pre_attn_scalar": 16},
    "phi3": {"tie_word_embeddings": False},
    # Sliding windows.
    "gemma3_text": {"sliding_window": 4, "sliding_window_pattern": 2},
    # A mixture of experts.
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    # A state-space hybrid, with experts too.
    "jamba": {
        "attn_layer_offset": 1,
        "attn_layer_period": 2,
        "expert_layer_offset": 1,
        "expert_layer_period": 2,
        "mamba_d_conv": 4,
        "mamba_d_state": 16,
        "mamba_expand": 2,
        "mamba_dt_rank": 32,
        "num_experts": 4,
        "num_experts_per_tok": 2,
    },
}


def build(family, variant):
    source = importlib.import_module(f"mlx_lm.models.{family}")
    config = {"model_type": family, **COMMON, **FAMILIES[family]}
    model = source.Model(source.ModelArgs.from_dict(config))
    if variant == "4-bit":
        nn.quantize(model, group_size=32, bits=4)
    if variant != "all weights":
        model.freeze()
        lora.linear_to_lora_layers(model, 2, {"rank": 2, "scale": 2.0, "dropout": 0.2})
        model.update(
            tree_map(lambda w: mx.random.normal(w.shape) / 8, model.trainable_parameters())
        )
    return model.train()


def wrapped(model, wrap):
    for layer in model.layers:
        wrap(layer)
    return model


@pytest.mark.parametrize("policy", [policies.nothing_saveable, policies.dots_saveable])
@pytest.mark.parametrize("variant", ["all weights", "LoRA", "4-bit"])
@pytest.mark.parametrize("family", FAMILIES)
def test_plain_gradients(family, variant, policy):
    def scenario(wrap):
        model, tokens = wrapped(build(family, variant), wrap), mx.random.randint(0, 64, (2, 9))
        return loss_and_state(
            model, lambda: nn.losses.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:]).mean()
        )

    assert_unchanged_by(lambda layer: checkpoint_inplace(layer, policy=policy), scenario, 1e-4)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "jamba"])
def test_prompt_cache(family):
    def scenario(wrap):
        model, tokens = wrapped(build(family, "LoRA"), wrap), mx.random.randint(0, 64, (1, 8))
        cache = caches.make_prompt_cache(model)
        result = loss_and_state(
            model,
            lambda: sum(model(part, cache=cache).square().mean() for part in tokens.split(2, 1)),
        )
        return result, [layer.state for layer in cache], cache[-1].offset

    assert assert_unchanged_by(checkpoint_inplace, scenario, 1e-4)[2] == 8
