"""The families of models that can be written as GGUF.

To add one, give it a row in ``FAMILIES``, and a case in the tests that run llama.cpp.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from gguf import MODEL_ARCH, GGUFWriter, RopeScalingType

from ...errors import Error
from ..storage import Arrays

_PLAIN_YARN = {"beta_fast": 32, "beta_slow": 1, "mscale": 1, "mscale_all_dim": 0}


def _no_settings(writer: GGUFWriter, args: Any) -> None:
    pass


def _as_it_is(name: str, vector: mx.array, args: Any) -> mx.array:
    return vector


@dataclass(frozen=True)
class Family:
    """How llama.cpp's code for a family differs from mlx-lm's.

    Attributes:
        architecture: Its name in llama.cpp, which also gives the names of its tensors.
        rotates_neighbors: Whether RoPE pairs each dimension with the next one, not with one in the
            other half of the head.
        settings: Writes those that only this family has, from mlx-lm's ``ModelArgs``.
        vector: Gives a norm's weight or a bias as llama.cpp expects it, by its name there.
    """

    architecture: MODEL_ARCH
    rotates_neighbors: bool = False
    settings: Callable[[GGUFWriter, Any], None] = _no_settings
    vector: Callable[[str, mx.array, Any], mx.array] = _as_it_is


def _llama_settings(writer: GGUFWriter, args: Any) -> None:
    if "sliding_attention" in args.layer_types:
        raise unverified("Llama with sliding windows")


def _gemma_settings(writer: GGUFWriter, args: Any) -> None:
    writer.add_sliding_window(args.sliding_window)
    writer.add_sliding_window_pattern(args.sliding_window_pattern)
    writer.add_rope_freq_base_swa(args.rope_local_base_freq)


def _gemma_vector(name: str, vector: mx.array, args: Any) -> mx.array:
    """Gemma adds 1 to its norms. llama.cpp guesses the scale of attention from the depth."""
    is_27b = args.num_hidden_layers == 62
    assumed = args.hidden_size // args.num_attention_heads if is_27b else args.head_dim
    gain: float = (assumed / args.query_pre_attn_scalar) ** 0.5 if "attn_q_norm" in name else 1
    return (vector + 1) * gain


_LLAMA = Family(MODEL_ARCH.LLAMA, rotates_neighbors=True, settings=_llama_settings)
_GEMMA3 = Family(MODEL_ARCH.GEMMA3, settings=_gemma_settings, vector=_gemma_vector)

FAMILIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": Family(MODEL_ARCH.QWEN2),
    "qwen3": Family(MODEL_ARCH.QWEN3),
    "gemma3": _GEMMA3,
    "gemma3_text": _GEMMA3,
}
"""By the ``model_type`` in config.json."""


def family_of(model: Any) -> Family:
    """Find the row of a model, whose code must be mlx-lm's own."""
    name = getattr(model, "model_type", type(model).__module__)
    if name not in FAMILIES or not type(model).__module__.startswith("mlx_lm.models."):
        raise unverified(f"the family {name}", f" It has for mlx-lm's {', '.join(FAMILIES)}.")
    return FAMILIES[name]


def add_settings(writer: GGUFWriter, family: Family, model: Any) -> Arrays:
    """Write the sizes and the rope scaling, and give the tensors that the latter needs."""
    args = model.args
    head = getattr(args, "head_dim", None) or args.hidden_size // args.num_attention_heads
    writer.add_block_count(args.num_hidden_layers)
    writer.add_context_length(args.max_position_embeddings or 2048)
    writer.add_embedding_length(args.hidden_size)
    writer.add_feed_forward_length(args.intermediate_size)
    writer.add_vocab_size(args.vocab_size)
    writer.add_head_count(args.num_attention_heads)
    writer.add_head_count_kv(args.num_key_value_heads)
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_layer_norm_rms_eps(args.rms_norm_eps)
    writer.add_rope_dimension_count(head)
    writer.add_rope_freq_base(args.rope_theta)
    family.settings(writer, args)
    if getattr(args, "rope_traditional", False):
        raise unverified("rope_traditional")
    scaling = args.rope_scaling or {}
    kind = scaling.get("type") or scaling.get("rope_type", "default")
    if kind == "llama3" and family is _LLAMA:
        periods = args.rope_theta ** (mx.arange(0, head, 2) / head)
        return {"rope_freqs.weight": model.layers[0].self_attn.rope._freqs / periods}
    if kind == "linear" or (kind == "yarn" and _PLAIN_YARN | scaling == scaling | _PLAIN_YARN):
        writer.add_rope_scaling_type(RopeScalingType(kind))
        writer.add_rope_scaling_factor(scaling["factor"])
        if kind == "yarn":
            original = scaling.get("original_max_position_embeddings", 4096)
            writer.add_rope_scaling_orig_ctx_len(original)
    elif kind != "default":
        raise unverified(f"the rope scaling {scaling}")
    return {}


def unverified(what: str, more: str = "") -> Error:
    """Refuse what llama.cpp might run otherwise than MLX does."""
    return Error(
        f"--format gguf has not been verified for {what}.{more} Export with --format mlx "
        "--bits 16, and give that folder to llama.cpp's convert_hf_to_gguf.py."
    )
