import copy
import pickle
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten
from support import (
    Block,
    Tally,
    assert_close,
    assert_unchanged_by,
    count_operations,
    counted_block,
    loss_and_state,
)

from mlx_nn_utils import checkpoint_inplace, policies


def recomputes(block):
    gradients = nn.value_and_grad(block, lambda: block(mx.ones((2, 8))).square().sum())()
    return count_operations(gradients, "Tanh") == 2


def test_the_module_looks_the_same(tmp_path):
    block, twin = Block(), Block()
    names, text = [name for name, _ in tree_flatten(block.parameters())], repr(block)
    assert checkpoint_inplace(block) is block
    assert isinstance(block, Block)
    assert ([name for name, _ in tree_flatten(block.parameters())], repr(block)) == (names, text)
    block.save_weights(str(tmp_path / "block.safetensors"))
    twin.load_weights(str(tmp_path / "block.safetensors"))
    assert_close(twin.parameters(), block.parameters(), 0)
    assert (recomputes(block), recomputes(twin)) == (True, False)


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_copy_is_checkpointed_and_uses_its_own_weights(clone):
    block = checkpoint_inplace(Block(dropout=0), policy=policies.save_only_these_names("norm"))
    twin, x = clone(block), mx.random.normal((2, 8))
    assert_close(twin(x), block(x), 0)
    twin.norm = nn.RMSNorm(8)
    assert_close(twin(x), Block.__call__(twin, x), 0)
    assert not mx.allclose(twin(x), block(x))
    assert recomputes(twin)


def test_idempotent_and_undone():
    tally = Tally()
    counted = counted_block(tally)
    block = counted()
    attributes = set(vars(block))
    assert recomputes(checkpoint_inplace(checkpoint_inplace(block)))
    assert tally.read() == 2
    assert not recomputes(checkpoint_inplace(block, enabled=False))
    assert (type(block), set(vars(block))) == (counted, attributes)


@pytest.mark.parametrize("compiled", [False, True])
def test_transformer_encoder_with_dropout(compiled):
    def scenario(wrap):
        model = nn.TransformerEncoder(2, 8, 2, dropout=0.1)
        model.layers = [wrap(layer) for layer in model.layers]
        x = mx.random.normal((2, 4, 8))
        return loss_and_state(model, lambda x: (model(x, None) * x).sum(), x, compiled=compiled)

    assert_unchanged_by(checkpoint_inplace, scenario)


@pytest.mark.parametrize("bad", [[Block()], mx.sin, nn.Module()])
def test_only_callable_modules(bad):
    with pytest.raises(TypeError, match=r"\[checkpoint_inplace\]"):
        checkpoint_inplace(bad)


@pytest.mark.parametrize("how", ["eager", "compiled", "second order", "vmap", "jvp"])
def test_a_block_large_enough_to_have_its_gradients_ordered(how):
    def scenario(wrap):
        block, x = wrap(Block(dropout=0)), mx.random.normal((2, 2**14, 8))

        def gradients(x):
            return nn.value_and_grad(block, lambda: block(x).square().mean())()[1]

        def penalty(x):
            return sum(g.square().sum() for _, g in tree_flatten(gradients(x)))

        return {
            "eager": lambda: gradients(x),
            "compiled": lambda: mx.compile(gradients, inputs=block.state)(x),
            "second order": lambda: 1e4 * mx.grad(penalty)(x),
            "vmap": lambda: mx.vmap(gradients)(x),
            "jvp": lambda: mx.jvp(penalty, [x], [x]),
        }[how]()

    assert_unchanged_by(checkpoint_inplace, scenario, 1e-3)


@pytest.mark.parametrize("name", ["checkpointed", "with a policy", "scanned"])
def test_pickles_of_the_first_release_open_whole(name):
    stored = Path(__file__).parents[1] / "stored" / "modules-1.pickle"
    module, expected = pickle.loads(stored.read_bytes())[name]

    def result():
        return nn.value_and_grad(module, lambda: module(mx.array([[0.5, -1.0]])).square().sum())()

    layers = getattr(module, "num_layers", 1)
    assert count_operations(result(), "Tanh") >= 2 * layers
    assert_close(result(), expected)
    if name != "scanned":
        checkpoint_inplace(module, enabled=False)
        assert count_operations(result(), "Tanh") == 1
        assert vars(module).keys() == vars(nn.Sequential()).keys()
