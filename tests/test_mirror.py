"""The mirror on its own. tests/parity and ``rake parity`` compare it with the gem."""

import subprocess
import sys
import types
import warnings

import mlx.core as mx
import mlx.nn as nn
import pytest
from support import Block, Tally, assert_close, assert_unchanged_by, loss_and_state

from mlx_nn_utils import (
    AveragingFallbackWarning,
    average_gradients,
    checkpoint,
    checkpoint_block,
    contains_array_leaf,
    value_and_grad,
)

TWO = types.SimpleNamespace(size=lambda: 2)


@pytest.fixture
def reductions(monkeypatch):
    calls, real = [], mx.distributed.all_sum

    def spy(x, **options):
        calls.append((x.size, x.dtype, options["stream"]))
        return real(x, **options)

    monkeypatch.setattr(mx.distributed, "all_sum", spy)
    return calls


def test_importing_needs_mlx_alone():
    code = "import sys; sys.modules['numpy'] = None; import mlx_nn_utils as m, mlx.core as mx; "
    code += "print(mx.grad(m.remat(mx.square))(mx.array(3.0)).item())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60) == "6.0\n"


def test_value_and_grad_is_mlxs_with_lists_and_a_keyword_called_params():
    model, x = Block(dropout=0), mx.ones((2, 8))
    expected = nn.value_and_grad(model, lambda: (2 * model(x).sum(), x))()
    value, gradients = value_and_grad(model, lambda params: [params * model(x).sum(), x])(params=2)
    assert type(value) is list
    assert_close([value, gradients], expected, 0)


def test_the_shortcut_is_decided_on_each_call():
    model = nn.Sequential(nn.Linear(2, 1), nn.ReLU())
    step = value_and_grad(model, lambda result: result)
    model.freeze()
    assert step("unchecked") == ("unchecked", {})
    model.unfreeze()
    assert step(mx.array(1.0))[1]["layers"][0]["bias"].tolist() == [0]


def test_a_parameter_that_the_loss_writes_keeps_its_new_value():
    model = nn.Linear(1, 1)
    weight, bias = model.weight, model.bias.item()

    def loss():
        model.bias += 1
        return model.bias.sum()

    value_and_grad(model, loss)()
    assert model.weight is weight
    assert model.bias.item() == pytest.approx(bias + 1)


@pytest.mark.parametrize(
    "wrap",
    [
        checkpoint,
        lambda m: checkpoint(m, lambda x: m(x)),
        lambda m: checkpoint_block(m)(m.__call__),
    ],
)
def test_checkpoint_is_exact(wrap):
    def scenario(wrap):
        model = Block(batch_norm=True)
        return loss_and_state(
            model, lambda x: wrap(model)(x).square().sum(), mx.random.normal((4, 8))
        )

    assert_unchanged_by(wrap, scenario)


def test_checkpoint_runs_twice():
    model, tally = nn.Linear(2, 1), Tally()

    @checkpoint_block(model)
    def block(x):
        tally.tick()
        return model(x).sum()

    value_and_grad(model, block)(mx.ones(2))
    assert (tally.read(), block.__name__) == (2, "block")


@pytest.mark.parametrize(
    ("size", "expected"),
    [(8, [2, 2, 2]), (9, [4, 2]), (16, [4, 2]), (17, [6]), (0, [2, 2, 2]), (None, [2, 2, 2])],
)
def test_bucket_boundaries(reductions, size, expected):
    average_gradients([mx.ones(2)] * 3, TWO, all_reduce_size=size)
    assert [call[0] for call in reductions] == expected


def test_wire_and_stream_reach_every_reduction_of_a_mixed_tree(reductions):
    stream = mx.default_stream(mx.cpu)
    tree = [mx.ones(2), mx.ones(3, mx.int32)]
    result = average_gradients(
        tree, TWO, communication_type=mx.float16, communication_stream=stream
    )
    assert reductions == [(2, mx.float16, stream), (3, mx.float16, stream)]
    assert_close(result, [mx.full(2, 0.5), mx.full(3, 0.5)])


def test_structure_survives():
    def tree(x):
        return {"01": (x, []), "a.b": {"0": x}, "empty": [{}, x, {}]}

    assert repr(average_gradients(tree(mx.array([2.0])), TWO)) == repr(tree(mx.array([1.0])))


@pytest.mark.parametrize(
    ("tree", "group"), [([mx.ones(1)], None), ([mx.ones(1)], object()), ({"a": []}, TWO)]
)
def test_nothing_to_do_gives_the_input_without_a_warning(tree, group):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert average_gradients(tree, group) is tree


def test_fallback_warns_with_the_cause_or_raises():
    tree = [mx.ones(1), "text"]
    with pytest.warns(AveragingFallbackWarning, match="TypeError: A leaf is str"):
        assert average_gradients(tree, TWO) is tree
    with pytest.raises(TypeError, match="A leaf is str"):
        average_gradients(tree, TWO, on_error="raise")
    with pytest.raises(ValueError, match="on_error"):
        average_gradients(tree, on_error="ignore")


def test_a_module_is_no_array_leaf():
    assert not contains_array_leaf([nn.Linear(1, 1)])


def test_all_five_work_compiled():
    model = Block(dropout=0)

    def step(x):
        inner = checkpoint_block(model)(lambda x: checkpoint(model)(x).sum())
        gradients = value_and_grad(model, inner)(x)[1]
        return average_gradients(gradients, TWO) if contains_array_leaf(gradients) else None

    x = mx.random.normal((2, 8))
    assert_close(mx.compile(step)(x), nn.value_and_grad(model, lambda: model(x).sum() / 2)()[1])
