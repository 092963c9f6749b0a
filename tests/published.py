"""Tiny models in files such as are published."""

from dataclasses import asdict

import mlx.core as mx
import pytest
from language_models import KINDS, tiny
from mlx.utils import tree_flatten


def saved_as_published(kind, folder, quantize):
    """Save in two files, with the experts apart, as sanitize finds them. Give a loader."""
    utils = pytest.importorskip("mlx_lm.utils")
    model = tiny(kind)
    config = {"model_type": KINDS[kind][0], **asdict(model.args)}
    if quantize:
        model, config = utils.quantize_model(model, config, 32, 4)
    weights = {}
    for name, x in tree_flatten(model.parameters()):
        for old, new in (("gate", "w1"), ("down", "w2"), ("up", "w3")):
            if (part := f"switch_mlp.{old}_proj") in name:
                weights |= {name.replace(part, f"experts.{i}.{new}"): y for i, y in enumerate(x)}
        weights |= {} if "switch_mlp" in name else {name: x}
    for i in range(2):
        mx.save_safetensors(f"{folder}/model-{i}", dict(list(weights.items())[i::2]))
    utils.save_config(config, folder / "config.json")
    return lambda: utils.load_model(folder, lazy=True)[0]
