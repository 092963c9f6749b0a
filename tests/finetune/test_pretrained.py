"""A pretrained model loads from files as they are published, or the error names the cure."""

import json
import zlib

import mlx.core as mx
import numpy as np
import pytest
from language_models import assert_agree, default_loss, loss_and_gradients, padded_batch, with_lora
from mlx.utils import tree_flatten

utils = pytest.importorskip("mlx_lm.utils")

pytest.importorskip("mlx_nn_utils.finetune")

from mlx_nn_utils.finetune import events  # noqa: E402
from mlx_nn_utils.finetune.errors import Error  # noqa: E402
from mlx_nn_utils.finetune.model import pretrained  # noqa: E402
from mlx_nn_utils.lm.estimating import Estimate  # noqa: E402
from mlx_nn_utils.offloading.weights import bytes_on_disk  # noqa: E402

SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "rms_norm_eps": 1e-5}
LLAMA = SIZES | {"model_type": "llama", "tie_word_embeddings": False}
GEMMA = SIZES | {"model_type": "gemma3_text", "sliding_window_pattern": 2}
GPT_OSS = SIZES | {"model_type": "gpt_oss", "num_local_experts": 2, "num_experts_per_tok": 1}
GPT_OSS |= {"layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "drops its head": GEMMA,
    "wraps one that does": {"model_type": "gemma3", "text_config": GEMMA, "vocab_size": 96},
    "copies its head": SIZES
    | {"model_type": "minicpm", "dim_model_base": 64, "scale_depth": 1.0, "scale_emb": 1.0},
    "nests its weights": {"model_type": "pixtral", "text_config": LLAMA},
    "scales its weights": SIZES
    | {"model_type": "falcon_h1", "mamba_d_ssm": 64, "mamba_n_heads": 2, "mamba_d_head": 32}
    | {"mamba_d_state": 8, "tie_word_embeddings": False},
}


def published(config):
    model_class, arguments_class = utils._get_classes(config)
    weights = dict(tree_flatten(model_class(arguments_class.from_dict(config)).parameters()))
    if config["model_type"] in ("gemma3", "gemma3_text", "minicpm"):
        weights = {name: x for name, x in weights.items() if "lm_head" not in name}
    if "text_config" in config:
        weights["vision_tower.weight"] = mx.ones((2, 2))
    return {name: x.swapaxes(1, 2) if x.ndim == 3 else x for name, x in weights.items()}


def save(folder, config, weights=None):
    (folder / "config.json").write_text(json.dumps(config))
    if weights:
        mx.save_safetensors(str(folder / "model.safetensors"), weights)
    return str(folder)


def layouts(model):
    return {name: (x.shape, x.dtype) for name, x in tree_flatten(model.parameters())}


@pytest.mark.parametrize("config", FAMILIES.values(), ids=FAMILIES)
def test_whatever_sanitize_does(config, tmp_path):
    name = save(tmp_path, config, published(config))
    plain, model = utils.load_model(tmp_path)[0], pretrained.load_lazily(name, False)
    expected = layouts(plain)
    for each in (plain, model):
        mx.random.seed(0)
        with_lora(each)
    pretrained.read_weights(model, name, "stored", is_on_disk=True)
    assert bytes_on_disk(model) >= sum(x.nbytes for x in published(config).values()) - 16
    assert_agree(*(loss_and_gradients(m, default_loss, *padded_batch(5)) for m in (model, plain)))
    (tmp_path / "model.safetensors").unlink()
    shapes = pretrained.load_shapes(name, False)
    assert layouts(shapes) == expected
    assert Estimate(with_lora(shapes), 1, 8).vocabulary == 96


def test_other_files_do_not_cost_a_model_its_head(tmp_path):
    weights = published(GEMMA)
    name = save(tmp_path, GEMMA, weights | {"lm_head.weight": mx.ones((96, 64))})
    model = pretrained.load_lazily(name, False).freeze()
    mx.eval(model.parameters())
    save(tmp_path, GEMMA, weights)
    pretrained.read_weights(model, name, "stored", is_on_disk=True)
    assert "lm_head" in model
    assert not model.tie_word_embeddings


@pytest.mark.parametrize("is_on_disk", [False, True])
def test_the_checksum_that_runs_store(is_on_disk, tmp_path):
    name, seen = save(tmp_path, LLAMA, weights := published(LLAMA)), []
    facts = [
        (path, f"float32 {x.shape} with checksum {zlib.crc32(np.array(x)):08x}")
        for path, x in sorted(weights.items())
    ]
    model = pretrained.load_lazily(name, False).freeze()
    with events.listening([seen.append]):
        checksum = pretrained.read_weights(model, name, "stored", is_on_disk)
    assert checksum == zlib.crc32(repr(facts).encode())
    assert (seen[-1].done, seen[-1].total) == (len(weights), len(weights))


def write_index(folder, files):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


@pytest.mark.parametrize("index", ["none", "own", "the original's"])
def test_a_partial_download(index, tmp_path):
    config = LLAMA | {"torch_dtype": "bfloat16"}
    name, files = save(tmp_path, config), {}
    weights = [(key, x.astype(mx.bfloat16)) for key, x in published(config).items()]
    for i in range(3):
        file = f"model-0000{i + 1}-of-00003.safetensors"
        mx.save_safetensors(str(tmp_path / file), dict(weights[i::3]))
        files |= dict.fromkeys(dict(weights[i::3]), file)
    if index != "none":
        stale = dict.fromkeys(files, "model-00001-of-00009.safetensors")
        write_index(tmp_path, files if index == "own" else stale)
    whole = layouts(pretrained.load_lazily(name, False))
    (tmp_path / "model-00002-of-00003.safetensors").unlink()
    assert layouts(pretrained.load_shapes(name, False)) == whole
    with pytest.raises(Error, match=r"lacks model-00002-of-00003.safetensors. Finish its download"):
        pretrained.load_lazily(name, False)


@pytest.mark.parametrize("load", [pretrained.load_lazily, pretrained.load_shapes])
@pytest.mark.parametrize("file", ["model.safetensors", "model.safetensors.index.json"])
def test_a_file_that_is_cut_short(load, file, tmp_path):
    name = save(tmp_path, LLAMA, weights := published(LLAMA))
    write_index(tmp_path, dict.fromkeys(weights, "model.safetensors"))
    (tmp_path / file).write_bytes((tmp_path / file).read_bytes()[:50])
    with pytest.raises(Error, match=r"damaged.*[Gg]et it again"):
        load(name, False)


def test_shapes_of_a_model_that_mlx_lm_has_quantized_in_part(tmp_path):
    def choose(path, _):
        return {"group_size": 64, "bits": 8} if "v_proj" in path else "mlp" not in path

    name = save(tmp_path, LLAMA, published(LLAMA))
    model, config = utils.quantize_model(*utils.load_model(tmp_path), 32, 4, quant_predicate=choose)
    save(tmp_path, config)
    write_index(tmp_path, dict.fromkeys(layouts(model), "model.safetensors"))
    (tmp_path / "model.safetensors").unlink()
    assert layouts(pretrained.load_shapes(name, False)) == layouts(model)


ATTENTION, MLP = {"q_proj", "k_proj", "v_proj", "o_proj"}, {"gate_proj", "up_proj", "down_proj"}
UNCONVERTED = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens"]
GROUPS = {"config_groups": {"group_0": {"weights": {"group_size": 64, "num_bits": 8}}}}


@pytest.mark.parametrize(
    ("config", "settings", "packed", "packing"),
    [
        (
            GPT_OSS,
            {"quant_method": "mxfp4", "modules_to_not_convert": [*UNCONVERTED, "lm_head"]},
            MLP,
            (32, 4, "mxfp4"),
        ),
        (
            LLAMA,
            {"quant_method": "awq", "group_size": 64, "modules_to_not_convert": None},
            ATTENTION | MLP,
            (64, 4, "affine"),
        ),
        (
            FAMILIES["nests its weights"],
            {"quant_method": "compressed-tensors", "format": "pack-quantized", **GROUPS}
            | {"ignore": ["lm_head", "re:.*self_attn"]},
            MLP,
            (64, 8, "affine"),
        ),
        (
            LLAMA,
            {"quant_method": "modelopt"}
            | {"quantization": {"quant_algo": "NVFP4", "exclude_modules": ["lm_head", "*mlp*"]}},
            ATTENTION,
            (16, 4, "nvfp4"),
        ),
    ],
    ids=["mxfp4", "awq", "compressed-tensors", "modelopt"],
)
def test_shapes_of_what_others_have_quantized(config, settings, packed, packing, tmp_path):
    name = save(tmp_path, config | {"quantization_config": settings})
    layers = pretrained.load_shapes(name, False).named_modules()
    found = {path.rpartition(".")[2]: m for path, m in layers if "scales" in m}
    assert found.keys() == packed
    assert {(m.group_size, m.bits, m.mode) for m in found.values()} == {packing}


def test_a_dropped_download(monkeypatch):
    class RemoteProtocolError(Exception):
        """As the HTTP client's, it is no OSError."""

    def dropped(*_, **__):
        raise RemoteProtocolError("peer closed connection")

    monkeypatch.setattr(utils, "snapshot_download", dropped)
    for load in (pretrained.load_tokenizer, pretrained.load_lazily, pretrained.load_shapes):
        with pytest.raises(Error, match=r"someone/model.*: peer closed connection.*run again"):
            load("someone/model", False)
