"""Runs that the release 5b09dfc saved with 16-bit state and no master weights go on.

That release wrote ``run-2-*`` after 20 steps of ``train``, and ``expected`` beside them: the weight
and the state that it held then.
"""

import mlx.core as mx
import pytest
from mlx.optimizers import Adam
from scripts import ROOT
from support import assert_close, scalar_model

from mlx_nn_utils import make_train_step


def build(dtype, **options):
    model = scalar_model(w=mx.linspace(0.5, 1, 256).astype(getattr(mx, dtype)))
    optimizer = Adam(4e-3, eps=1e-3)
    step = make_train_step(model, lambda m: m.w.square().sum() / 2, optimizer, **options)
    return model, optimizer, step


def train(step, count):
    assert not any(step().skipped for _ in range(count))


@pytest.mark.parametrize("master_weights", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_it_opens_whole_and_goes_on_as_in_float32(dtype, master_weights):
    folder = ROOT / "tests" / "stored" / f"run-2-{dtype}"
    model, optimizer, step = build(dtype, master_weights=master_weights)
    assert step.load(folder) == 20
    saved = mx.load(str(folder / "expected.safetensors"))
    assert_close({"w": model.w, **optimizer.state["w"]}, saved, 0)
    exact, its_optimizer, _ = build("float32")
    exact.w = saved.pop("w").astype(mx.float32)
    its_optimizer.state["w"] = {key: x.astype(mx.float32) for key, x in saved.items()}
    start = exact.w
    train(step, 3)
    for _ in range(3):
        its_optimizer.update(exact, {"w": exact.w})
    assert optimizer.step == 23
    assert_close((start - model.w).sum() / (start - exact.w).sum(), mx.array(1.0), 0.01)
    assert optimizer.state["w"]["v"].dtype == (mx.float32 if master_weights else mx.bfloat16)
