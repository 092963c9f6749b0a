"""Tiny models of mlx-lm's, one for each kind of head and block."""

import importlib

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_map_with_path

from mlx_nn_utils.commands.measuring import relative_error

VOCABULARY = 96

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100.0,
    "max_position_embeddings": 512,
}
_WINDOWED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
KINDS = {
    "tied": ("llama", {}),
    "untied": ("llama", {"tie_word_embeddings": False}),
    "windowed": ("llama", _WINDOWED),
    "capped": ("gemma2", {"final_logit_softcapping": 0.5}),
    "scaled": ("cohere", {"logit_scale": 0.3}),
    "head in the trunk": (
        "gpt_neox",
        {"layer_norm_eps": 1e-5, "rotary_emb_base": 100, "rotary_pct": 0.5},
    ),
    "learned positions": (
        "gpt2",
        {"n_ctx": 99, "n_embd": 32, "n_head": 4, "n_layer": 2, "n_positions": 99}
        | {"layer_norm_epsilon": 1e-5, "num_key_value_heads": 4},
    ),
    "scaled by position": (
        "ministral3",
        {
            "rope_parameters": {"rope_theta": 100.0, "rope_type": "default"}
            | {"llama_4_scaling_beta": 0.5, "original_max_position_embeddings": 4}
        },
    ),
    "experts": ("mixtral", {"num_local_experts": 3, "num_experts_per_tok": 2}),
    "gated delta": (
        "qwen3_5",
        {"full_attention_interval": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
        | {"linear_key_head_dim": 8, "linear_value_head_dim": 8},
    ),
    "state space": (
        "mamba",
        {"state_size": 4, "conv_kernel": 3, "time_step_rank": 4}
        | {"use_bias": False, "use_conv_bias": True},
    ),
    "shared keys": (
        "gemma4_text",
        {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "sliding_window": 6}
        | {"layer_types": _WINDOWED["layer_types"] * 2, "global_head_dim": 8}
        | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCABULARY},
    ),
}


_EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
ATTENTIONS = {
    "latent": (
        "deepseek_v3",
        {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
        | {"v_head_dim": 8, "num_key_value_heads": 4},
    ),
    "sinks": ("gpt_oss", _WINDOWED | _EXPERTS),
}
"""Further kinds of attention, for the tests of caches."""


def config_of(kind, **changes):
    family, settings = (KINDS | ATTENTIONS)[kind]
    return {"model_type": family, **_COMMON, **settings, **changes}


def tiny(kind="tied", **changes):
    pytest.importorskip("mlx_lm")
    family = (config := config_of(kind, **changes))["model_type"]
    module = importlib.import_module(f"mlx_lm.models.{family}")
    mx.random.seed(0)
    model = module.Model(module.ModelArgs.from_dict(config))
    if family == "gemma4_text":  # Its scores are not scaled, and would magnify rounding.
        for block in model.layers:
            block.self_attn.q_norm.weight *= config["head_dim"] ** -0.5
    mx.eval(model.parameters())
    return model.train()


def with_lora(model, dropout=0.0, **settings):
    from mlx_lm.tuner.utils import linear_to_lora_layers

    def trained(path, weight):
        return 0.01 * mx.random.normal(weight.shape) if path.endswith("lora_b") else weight

    model.freeze()
    linear_to_lora_layers(model, -1, {"rank": 2, "scale": 2.0, "dropout": dropout, **settings})
    model.update(tree_map_with_path(trained, model.trainable_parameters()))
    return model.train()


def padded_batch(length=23):
    tokens = mx.random.randint(1, VOCABULARY, (2, length + 1), key=mx.random.key(length))
    return tokens, mx.array([[3, length], [0, length // 2]])


def default_loss(*args):
    return pytest.importorskip("mlx_lm.tuner.trainer").default_loss(*args)


def loss_and_gradients(model, loss, *batch, compiled=False):
    def step(*batch):
        (value, _), gradients = nn.value_and_grad(model, loss)(model, *batch)
        return value, gradients

    state = [model.state, mx.random.state]
    result = (mx.compile(step, state, state) if compiled else step)(*batch)
    mx.eval(result)
    return result


def assert_agree(result, truth, tolerance=1e-4):
    assert relative_error(result, truth) < tolerance
