"""Each reliance on what MLX does not document. A failure here means that MLX has changed."""

import mlx.core as mx
import pytest

from mlx_nn_utils._mlx.handles import (
    alias,
    is_tracing_error,
    node_id,
    overwrite,
    random_key,
    set_random_key,
)


@pytest.mark.parametrize("shape", [(), (1,), (0,), (1, 1, 3), (2, 3)])
@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16, mx.bool_, mx.uint64])
def test_overwrite_moves_one_handle_and_adds_no_node(shape, dtype):
    array, value = mx.zeros(shape, dtype), mx.ones(shape, dtype)
    old = alias(array)
    assert old is not array
    assert node_id(old) == node_id(array) != node_id(value)
    overwrite(array, value)
    assert node_id(array) == node_id(value) != node_id(old)
    assert (array.all().item(), old.any().item()) == (True, False)


def test_node_id_follows_writes_but_not_evaluation():
    array = mx.zeros(3) + 1
    old = alias(array)
    mx.eval(array)
    assert node_id(array) == node_id(old)
    array[0] = 2
    assert node_id(array) != node_id(old)


def test_setting_the_random_key_repeats_the_draws():
    key = random_key()
    draws = [mx.random.uniform().item() for _ in range(2)]
    later = random_key()
    later_value = later.tolist()
    set_random_key(key)
    assert [mx.random.uniform().item() for _ in range(2)] == draws
    assert later.tolist() == later_value


@pytest.mark.parametrize("evaluate", [mx.eval, mx.async_eval])
def test_evaluating_while_compiling_is_recognised(evaluate):
    with pytest.raises(ValueError, match="eval") as caught:
        mx.compile(lambda x: evaluate(x + 1))(mx.ones(1))
    assert is_tracing_error(caught.value)
    assert not is_tracing_error(ValueError("another"))
