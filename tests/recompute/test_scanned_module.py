import random

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten, tree_map
from support import Block, assert_close, assert_unchanged_by, loss_and_state

from mlx_nn_utils import ScannedModule, checkpoint_inplace, policies


class Loop(nn.Module):
    def __init__(self, layers, **_):
        super().__init__()
        self.layers = layers

    def __call__(self, x, *args, **kwargs):
        for layer in self.layers:
            x = layer(x, *args, **kwargs)
        return x


def stacked(tree):
    return (
        tree["stacked"] if "stacked" in tree else tree_map(lambda *w: mx.stack(w), *tree["layers"])
    )


@pytest.mark.parametrize("seed", range(16))
def test_equals_the_layers_in_order(seed):
    rng = random.Random(seed)
    depth, size = rng.choice([1, 3, 5, 12]), rng.choice([1, 2, 8])
    policy = rng.choice([policies.nothing_saveable, policies.dots_saveable])

    def scenario(make):
        layers = [Block(batch_norm=seed % 2 == 0).freeze(keys="bias") for _ in range(depth)]
        model = make(layers, policy=policy, segment_size=size)
        model.train(seed % 4 < 3)

        def loss(x):
            return model(model(x, 0.1), scale=x.mean()).square().mean()

        (value, gradients), state = loss_and_state(
            model, loss, mx.random.normal((6, 8)), compiled=seed < 2
        )
        return value, stacked(gradients), stacked(state)

    assert_unchanged_by(ScannedModule, scenario, 1e-4, plain=Loop)


def test_transformer_layers_with_a_compiled_activation_and_a_mask():
    layers = [nn.TransformerEncoderLayer(8, 2, activation=nn.gelu) for _ in range(3)]
    x, mask = mx.random.normal((2, 4, 8)), nn.MultiHeadAttention.create_additive_causal_mask(4)
    assert_close(ScannedModule(map(checkpoint_inplace, layers))(x, mask), Loop(layers)(x, mask))


def test_buffers_update_in_the_same_modules_and_weights_stay():
    layers = [Block(batch_norm=True) for _ in range(2)]
    model = ScannedModule(layers)
    norm, weight = model.stacked.norm, model.stacked.norm.weight
    model(mx.ones((4, 8)))
    assert model.stacked.norm is norm
    assert norm.weight is weight
    assert_close(norm.running_mean[0], mx.full(8, 0.1))
    assert not layers[0].norm.running_mean.any()


def test_unstack_gives_independent_ordinary_layers():
    layers = [Block() for _ in range(3)]
    model = ScannedModule(layers).freeze(keys="bias").eval()
    back = model.unstack()
    assert_close([m.parameters() for m in back], [m.parameters() for m in layers], 0)
    assert [(type(m), m.mlp.layers[2].training) for m in back] == [(Block, False)] * 3
    back[0].unfreeze()
    trainable = [m.trainable_parameters()["norm"] for m in (*back, model.stacked, layers[0])]
    assert ["bias" in names for names in trainable] == [True, False, False, False, True]


def test_saved_weights_keep_their_names_and_layout(tmp_path):
    """Users' files depend on this: ``stacked.`` and the layer's name, layers on the first axis."""
    path = str(tmp_path / "weights.safetensors")
    stored = {
        "stacked.weight": mx.array([[[2.0]], [[3.0]]]),
        "stacked.bias": mx.array([[1.0], [0.0]]),
    }
    mx.save_safetensors(path, stored)
    model = ScannedModule([nn.Linear(1, 1) for _ in range(2)]).load_weights(path)
    assert model(mx.ones(1)).item() == 9
    model.save_weights(path)
    assert_close(mx.load(path), stored, 0)


def test_a_tie_within_a_layer_stays():
    layers = [nn.Sequential(*[nn.Linear(2, 2)] * 2) for _ in range(2)]
    first, second = ScannedModule(layers).unstack()[1].layers
    assert first is second


def closing_over_itself():
    layer = Block()
    layer.helper = lambda x: layer.norm(x)
    return layer


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (list, "is empty"),
        (lambda: [Block(), nn.Linear(8, 8)], "Layer 1 differs from layer 0: a .*Linear against"),
        (lambda: [Block(), Block(), Block(4)], r"Layer 2 .* at norm.weight: .*\(4,\).*\(8,\)"),
        (lambda: [Block(), Block(dropout=0.5)], r"at mlp.layers.2._p_1: 0.5 against 0.8"),
        (lambda: [Block(), Block().freeze()], "frozen keys"),
        (lambda: [Block(), Block().eval()], "training: False against True"),
        (lambda: [nn.Linear(1, 1), nn.Linear(1, 1, bias=False)], r"members \['weight'\]"),
        (lambda: [Block()] * 2, "Layers 0 and 1 share norm.weight"),
        (lambda: [closing_over_itself()], "helper refers to the weights"),
        (lambda: [closing_over_itself(), closing_over_itself()], "at helper"),
    ],
)
def test_layers_that_cannot_be_stacked(make, message):
    layers = make()
    before = [tree_flatten(layer.parameters()) for layer in layers]
    with pytest.raises(ValueError, match=message):
        ScannedModule(layers)
    assert_close([tree_flatten(layer.parameters()) for layer in layers], before, 0)
