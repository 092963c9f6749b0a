import mlx.core as mx
import numpy as np
import pytest
from support import count_operations

from mlx_nn_utils._mlx.splitting import split_rows


@pytest.mark.parametrize("pieces", [1, 2, 10, 11, 20, 99, 100, 101, 257])
def test_splitting_is_numpys_and_pads_no_gradient(pieces):
    rng = np.random.default_rng(pieces)
    starts = sorted(rng.choice(np.arange(1, 300), pieces - 1, replace=False).tolist())
    x = mx.arange(300.0)
    assert [p.tolist() for p in split_rows(x, starts)] == [
        p.tolist() for p in np.split(np.arange(300.0), starts)
    ]
    gradient = mx.grad(lambda x: sum(p.square().sum() for p in split_rows(x, starts)))(x)
    assert count_operations(gradient, "Slice|SliceUpdate|Pad") == 0
    assert gradient.tolist() == (2 * x).tolist()
