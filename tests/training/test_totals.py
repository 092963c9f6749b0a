"""The total peak of a full fine-tune, with its weights and its optimizer's state."""

import gc

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.optimizers import SGD, AdamW, clip_grad_norm
from support import active, assert_close

from mlx_nn_utils import lm, make_train_step, trees
from mlx_nn_utils.optimizers import AdamW8bit

llama = pytest.importorskip("mlx_lm.models.llama")
default_loss = pytest.importorskip("mlx_lm.tuner.trainer").default_loss

OPTIONS = {"update_in_backward": True, "max_grad_norm": 0.1, "micro_batches": 2}


def a_llama(blocks, width, vocabulary, tied=True):
    mx.random.seed(0)
    sizes = {"num_hidden_layers": blocks, "hidden_size": width, "intermediate_size": 3 * width}
    sizes |= {"num_attention_heads": 4, "vocab_size": vocabulary, "tie_word_embeddings": tied}
    return llama.Model(llama.ModelArgs(model_type="llama", rms_norm_eps=1e-5, **sizes))


def a_batch(rows, length):
    return mx.random.randint(0, 64, (rows, length + 1)), mx.array([[1, length]] * rows)


@pytest.mark.parametrize(("optimizer", "most"), [(AdamW8bit, 6.0), (AdamW, 7.0)])
@pytest.mark.parametrize(
    ("tied", "compiled", "length"),
    [
        (True, True, 2),
        pytest.param(True, False, 16, marks=pytest.mark.exhaustive),
        pytest.param(False, True, 16, marks=pytest.mark.exhaustive),
    ],
)
def test_the_bytes_of_a_weight_with_clipping_and_accumulation(
    optimizer, most, tied, compiled, length
):
    before, model = active(), a_llama(12, 256, 2048, tied)
    model.set_dtype(mx.bfloat16)
    mx.eval(model.parameters())
    count = sum(x.size for x in trees.leaves(model.parameters()))
    step = make_train_step(model, lm.make_loss(model), optimizer(1e-4), compile=compiled, **OPTIONS)
    mx.reset_peak_memory()
    assert not any(step(*a_batch(2, length)).skipped for _ in range(2))
    assert (mx.get_peak_memory() - before) / count < most
    assert optimizer is AdamW or (active() - before) / count < 2 + 3.2


@pytest.mark.parametrize("rows", [2, 3])
def test_the_weights_are_those_of_a_plain_clipped_step(rows):
    model, plain = a_llama(2, 32, 64), a_llama(2, 32, 64)
    options = OPTIONS | {"micro_batches": rows}
    step = make_train_step(model, lm.make_loss(model, chunk_size=4), SGD(1.0), **options)
    batch = a_batch(rows, 9)
    gradients, norm = clip_grad_norm(nn.value_and_grad(plain, default_loss)(plain, *batch)[1], 0.1)
    SGD(1.0).update(plain, gradients)
    assert float(step(*batch).grad_norm) == pytest.approx(float(norm), rel=1e-4)
    assert norm > 0.1
    assert_close(model.parameters(), plain.parameters(), 1e-5)


def test_planning_leaves_no_old_weights_behind():
    before, model = active(), a_llama(2, 128, 64)
    size = trees.nbytes(model.parameters())
    step = make_train_step(model, default_loss, SGD(0.1), memory_budget=2**26)
    gc.disable()
    try:
        step(*a_batch(1, 2))
        mx.synchronize()
        assert mx.get_active_memory() - before < 2.5 * size  # With the momentum.
    finally:
        gc.enable()
