import copy
import io
import pickle

import mlx.core as mx
import mlx.nn as nn
import pytest
from language_models import (
    KINDS,
    assert_agree,
    default_loss,
    loss_and_gradients,
    padded_batch,
    tiny,
    with_lora,
)
from mlx.optimizers import SGD
from mlx.utils import tree_flatten, tree_map
from support import TokenModel, active, assert_close, count_operations, frozen_copy

from mlx_nn_utils import checkpoint_inplace, lm, make_train_step, policies, trees
from mlx_nn_utils.commands.measuring import least_memory
from mlx_nn_utils.lm import slices


def assert_streams_exactly(model, size, length=23, compiled=False):
    batch = padded_batch(length)
    truth = loss_and_gradients(model, default_loss, *batch)
    lm.stream_inplace(model, chunk_size=size)
    assert_agree(loss_and_gradients(model, default_loss, *batch, compiled=compiled), truth)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_block(kind):
    assert_streams_exactly(tiny(kind), 4)


@pytest.mark.parametrize(("size", "length"), [(1, 6), (4, 9), (5, 2), (12, 25), (12, 34), (2, 31)])
def test_any_slice_and_length(size, length):
    assert_streams_exactly(tiny("windowed"), size, length)


def test_compiled():
    assert_streams_exactly(with_lora(tiny("windowed")), 10, compiled=True)


def test_quantized_in_half_precision():
    model, batch = tiny(), padded_batch()
    model.set_dtype(mx.bfloat16)
    nn.quantize(model, group_size=32)
    truth = loss_and_gradients(with_lora(model), default_loss, *batch)
    lm.stream_inplace(model, chunk_size=8)
    assert_agree(loss_and_gradients(model, default_loss, *batch), truth, 0.05)


def test_the_gradient_is_exact_for_the_masks_drawn():
    model, batch = with_lora(tiny(), dropout=0.5), padded_batch()
    lm.stream_inplace(model, chunk_size=6)
    start = model.trainable_parameters()

    def loss_at(shift):
        model.update(tree_map(lambda w, g: w + shift * g, start, gradients))
        mx.random.seed(3)
        return default_loss(model, *batch)[0].item()

    mx.random.seed(3)
    gradients = loss_and_gradients(model, default_loss, *batch)[1]
    squares = sum(g.square().sum().item() for g in trees.leaves(gradients))
    assert (loss_at(0.01) - loss_at(-0.01)) / 0.02 == pytest.approx(squares, rel=0.01)


def test_a_second_derivative():
    def curvature(block):
        def loss(x):
            return block(x, "causal").square().sum()

        return mx.grad(lambda x: mx.grad(loss)(x).square().sum())(x)

    model, x = tiny(), mx.random.normal((1, 9, 32))
    truth = curvature(model.layers[0])
    assert_close(curvature(lm.stream_inplace(model, chunk_size=3).layers[0]), truth, 1e-4)


def test_a_call_without_its_mask_is_not_sliced():
    model, x = tiny(), mx.random.normal((1, 9, 32))
    truth = model.layers[0](x)
    assert_close(lm.stream_inplace(model, chunk_size=3).layers[0](x), truth)


@pytest.mark.parametrize("kind", ["windowed", "gated delta"])
def test_generation_runs_the_plain_graph(kind):
    model, tokens = tiny(kind).eval(), padded_batch()[0]
    plain = model(tokens, cache=model.make_cache())
    streamed = lm.stream_inplace(model, chunk_size=4)(tokens, cache=model.make_cache())
    assert count_operations(streamed, ".*?") == count_operations(plain, ".*?")
    assert_close(streamed, plain, 0)


def peak(model, length):
    batch = padded_batch(length)
    return least_memory(lambda: loss_and_gradients(model, default_loss, *batch))


@pytest.mark.parametrize(("kind", "length"), [("tied", 512), ("gated delta", 256)])
def test_it_needs_a_fraction_of_checkpointings_peak(kind, length):
    model = tiny(kind, linear_key_head_dim=32, linear_value_head_dim=32)
    for block in model.layers:
        checkpoint_inplace(block)
    whole = peak(model, length)
    assert peak(lm.stream_inplace(model, chunk_size=32), length) < 0.35 * whole


def test_a_steps_policy_leaves_it_in_place():
    def step_peak(**options):
        step = make_train_step(model, default_loss, SGD(0.1), compile=False, **options)
        return least_memory(lambda: step(*padded_batch(512)).loss)

    model = lm.stream_inplace(tiny(), chunk_size=32)
    assert step_peak(remat_policy=policies.dots_saveable) < 1.2 * step_peak()


def test_it_changes_no_state_or_class_and_can_be_copied_and_undone():
    model, tokens = with_lora(tiny("gated delta"), 0.1).eval(), padded_batch()[0]
    plain = type(model.layers[0])
    call, before = plain.__call__, frozen_copy(model.parameters(), list(mx.random.state))
    lm.stream_inplace(model, chunk_size=4)
    assert_close(frozen_copy(model.parameters(), list(mx.random.state)), before, 0)
    assert (plain.__call__, model.training) == (call, False)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert count_operations(twin(tokens), ".*?") == count_operations(model(tokens), ".*?")
    assert type(lm.stream_inplace(model, enabled=False).layers[0]) is plain


def changed(model, change):
    """Give the last block's MLP a step that looks along the sequence."""
    mlp = model.layers[-1].mlp
    object.__setattr__(mlp, "__class__", type("Changed", (type(mlp),), {"__call__": change}))
    return model


def blind_to_earlier_slices(self, x):
    return self.down_proj(self.up_proj(x.cumsum(1)))


def only_beyond_the_window(self, x):
    return x if x.shape[1] <= 40 else x.cumsum(1)


def with_zero_weights():
    model = changed(tiny(), blind_to_earlier_slices)
    model.layers[-1].mlp.down_proj.weight *= 0
    return model


def with_a_wide_window():
    layers = ["full_attention", "sliding_attention"]
    return changed(tiny("windowed", sliding_window=40, layer_types=layers), only_beyond_the_window)


def with_another_gradient():
    return changed(tiny(), lambda _, x: x + x.cumsum(1) - mx.stop_gradient(x.cumsum(1)))


@pytest.mark.parametrize("build", [with_zero_weights, with_a_wide_window, with_another_gradient])
def test_a_model_that_slices_would_change_is_refused(build):
    model = build()
    plain = type(model.layers[0])
    with pytest.raises(ValueError, match=r"block 1 gives another result.*checkpoint_inplace"):
        lm.stream_inplace(model)
    assert type(model.layers[0]) is plain


def test_positions_that_depend_on_the_length_are_not_sliced():
    scaling = {"rope_type": "dynamic", "factor": 4.0}
    model = tiny(rope_scaling=scaling, max_position_embeddings=24)
    assert_streams_exactly(model, 4, 24)
    lm.stream_inplace(model, enabled=False)
    with pytest.warns(UserWarning, match="Beyond 24 tokens"):
        assert_streams_exactly(model, 4, 40)


def test_bad_input():
    with pytest.raises(ValueError, match=r"no list of blocks in model\.layers"):
        lm.stream_inplace(TokenModel())
    with pytest.raises(ValueError, match="chunk_size must be a whole number"):
        lm.stream_inplace(TokenModel(), chunk_size=0)


def scalars_in(tree):
    """Count the arrays without a producer, each of which is a buffer of its own on Metal."""
    dot = io.StringIO()
    mx.export_to_dot(dot, *[leaf for _, leaf in tree_flatten(tree)])
    return dot.getvalue().count("rank=source")


@pytest.mark.skipif(mx.__version__ < "0.32", reason="this MLX knows of transforms by process")
@pytest.mark.parametrize(
    "kind", ["gated delta", pytest.param("state space", marks=pytest.mark.exhaustive)]
)
def test_a_long_recurrence_holds_no_scalars_for_each_token(kind, monkeypatch):
    model = lm.stream_inplace(with_lora(tiny(kind), dropout=0.1), chunk_size=64)
    batch, results = padded_batch(192), []
    for long in (192, 1024):
        monkeypatch.setattr(slices, "_LONG", long)
        mx.random.seed(0)
        results.append(nn.value_and_grad(model, default_loss)(model, *batch))
    shared, plain = map(scalars_in, results)
    assert shared < 0.4 * plain
    assert_agree(results[0][1], results[1][1])
    monkeypatch.setattr(slices, "_LONG", 192)
    held = []
    for _ in range(2):
        loss_and_gradients(model, default_loss, *batch)
        mx.synchronize()
        held.append(mx.get_active_memory())
    assert held[1] <= held[0]


def test_gradients_that_are_never_evaluated_are_freed():
    model, batch, held = lm.stream_inplace(with_lora(tiny()), chunk_size=8), padded_batch(), []
    for _ in range(2):
        mx.eval(nn.value_and_grad(model, default_loss)(model, *batch)[0])
        held.append(active())
    assert held[1] <= held[0]
