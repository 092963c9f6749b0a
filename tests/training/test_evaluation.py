import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.optimizers import SGD
from support import Block, Tally, TokenModel, assert_close, frozen_copy, token_batch, token_loss

from mlx_nn_utils import make_eval_step, make_train_step

pytestmark = pytest.mark.parametrize("compile", [True, False])


@pytest.mark.parametrize("pieces", [1, 3])
def test_a_set_adds_up_to_the_plain_loss_in_eval_mode(compile, pieces):
    model, (tokens, mask) = TokenModel(dropout=0.5), token_batch(0, rows=12)
    mask[8:] = False
    evaluate = make_eval_step(model, token_loss, micro_batches=pieces, compile=compile)
    result = sum(evaluate(tokens[i : i + 4], mask=mask[i : i + 4]) for i in (8, 0, 4))
    loss, count, metrics = token_loss(model.eval(), tokens, mask)
    assert_close(tuple(result), (loss, count.astype(mx.float32), metrics))


def test_every_module_is_left_as_it_was(compile):
    model, outside, x = Block(batch_norm=True), Block(batch_norm=True), mx.random.normal((4, 8))
    model.mlp.eval()
    model.seen = mx.array(0)

    def loss(model, x, fail=False):
        model.seen += 1
        return model(outside(x)).mean(), None, {"seen": model.seen, "ok": 1 / (not fail)}

    def state():
        modes = [module.training for module in (*model.modules(), *outside.modules())]
        return frozen_copy(model.parameters(), outside.parameters(), modes)

    before, evaluate = state(), make_eval_step(model, loss, micro_batches=2, compile=compile)
    result = evaluate(x)
    with pytest.raises(ZeroDivisionError):
        evaluate(x, fail=True)
    assert_close(state(), before, 0)
    assert_close(
        [result.loss, result.metrics["seen"]], [model.eval()(outside.eval()(x)).mean(), 1.0]
    )


def test_it_follows_training_and_causes_no_new_trace(compile):
    tally, model, x = Tally(), nn.Linear(1, 1), mx.ones((2, 1))

    def loss(model, x):
        tally.tick()
        return model(x).square().mean()

    step = make_train_step(model, loss, SGD(0.1), compile=compile)
    evaluate = make_eval_step(model, loss, compile=compile)
    for _ in range(3):
        assert_close(evaluate(x).loss, step(x).loss)
    assert tally.read() == (2 if compile else 6)


def test_errors_name_the_eval_step(compile):
    with pytest.raises(ValueError, match=r"\[make_eval_step\].*scalar mean loss"):
        make_eval_step(Block(), lambda m, x: m(x), compile=compile)(mx.ones((2, 8)))
    evaluate = make_eval_step(Block(), lambda m, x: (m(x).sum(), 1, {"y": m(x)}), compile=compile)
    with pytest.raises(ValueError, match="in two batches"):
        evaluate(mx.ones((2, 8))) + evaluate(mx.ones((3, 8)))
