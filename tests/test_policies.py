import mlx.core as mx
import mlx.nn as nn
import pytest
from support import Block, count_operations

from mlx_nn_utils import checkpoint, checkpoint_inplace, policies, remat
from mlx_nn_utils.policies import save_only_these_names as names


class Erf(nn.Module):
    """Its slope needs only its input, on every MLX. Since 0.33 that of tanh needs its output."""

    def __call__(self, x):
        return mx.erf(x)


def redone(wrap):
    """Count the matrix products and the erf calls that ``wrap`` adds to a backward pass."""
    counts = []
    for candidate in (wrap, lambda block: block):
        block = Block()
        block.mlp.layers[1] = Erf()
        fn = candidate(block)
        result = nn.value_and_grad(block, lambda fn=fn: mx.sin(fn(mx.ones((2, 8)))).sum())()
        counts.append([count_operations(result, kind) for kind in ("Matmul|AddMM", "Erf")])
    return [ours - plain for ours, plain in zip(*counts, strict=True)]


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        (policies.nothing_saveable, [1, 1]),
        (policies.everything_saveable, [0, 0]),
        (policies.dots_saveable, [0, 1]),
        (names("mlp.layers.0"), [0, 1]),
        (names("norm"), [1, 1]),
        (lambda path, module: True, [0, 0]),
    ],
)
@pytest.mark.parametrize(
    "wrap",
    [
        remat,
        checkpoint,
        checkpoint_inplace,
        lambda block, policy: remat(lambda x: block(x), policy=policy),
        lambda block, policy: remat(lambda x: block(x), params=[block], policy=policy),
    ],
)
def test_kept_outputs_are_not_computed_again(wrap, policy, expected):
    assert redone(lambda block: wrap(block, policy=policy)) == expected


def test_keys_of_params_start_the_paths():
    policy = names("main.mlp.layers.0")
    assert redone(lambda b: remat(lambda x: b(x), params={"main": b}, policy=policy)) == [0, 1]


def test_dots():
    layers = [nn.Linear(1, 1), nn.QuantizedLinear(64, 1), nn.Conv2d(1, 1, 1), nn.LayerNorm(1)]
    assert [policies.dots_saveable("", layer) for layer in layers] == [True, True, True, False]


@pytest.mark.parametrize(
    "use",
    [
        lambda block, policy: checkpoint_inplace(block, policy=policy),
        lambda block, policy: checkpoint(block, policy=policy),
        lambda block, policy: remat(lambda x: block(x), policy=policy)(mx.ones(8)),
    ],
)
def test_a_path_that_matches_nothing_lists_near_matches(use):
    block = Block()
    with pytest.raises(ValueError, match=r"'mlp\.layer\.0'\. Near matches: \['mlp\.layers\.0'"):
        use(block, names("norm", "mlp.layer.0"))
    assert type(block) is Block


def test_paths_come_one_by_one():
    with pytest.raises(TypeError, match="string of its own"):
        names(["a", "b"])
