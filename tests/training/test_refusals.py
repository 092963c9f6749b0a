"""A step refuses what it can see to be wrong, changes nothing then, and lets all else pass."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.optimizers import SGD
from ranks import error_of, on_ranks
from support import Block, TokenModel, assert_close, frozen_copy, scalar_model, token_batch
from towers import MIB, mean_square, rows, tower

from mlx_nn_utils import chunked_loss, make_eval_step, make_train_step, policies, remat
from mlx_nn_utils.commands.measuring import measure
from mlx_nn_utils.training.step import trust_loss

pytestmark = pytest.mark.filterwarnings("error")

cross_entropy = nn.losses.cross_entropy
SPLIT = "micro_batches changes this loss"


def assert_refused(pattern, step, model, *batch):
    before = frozen_copy(model.parameters(), mx.random.state[0])
    for _ in range(2):
        with pytest.raises(ValueError, match=pattern):
            step(*batch)
    assert_close((model.parameters(), mx.random.state[0]), before, 0)


# The weight.

METRICS = {
    "accuracy": lambda logits, y, loss: ((logits.argmax(-1) == y).mean(),),
    "a count of 0": lambda logits, y, loss: ((logits.argmax(-1) == y + 99).sum(),),
    "perplexity": lambda logits, y, loss: (mx.exp(mx.stop_gradient(loss)),),
    "the loss": lambda logits, y, loss: (loss,),
    "two metrics": lambda logits, y, loss: ((logits.argmax(-1) == y).sum(), {"a": logits.max()}),
}


def with_second(second):
    def loss(model, tokens, mask):
        logits, y = model(tokens[:, :-1]), tokens[:, 1:]
        value = cross_entropy(logits, y).mean()
        return value, *second(logits, y, value)

    return loss


@pytest.mark.parametrize("name", METRICS)
@pytest.mark.parametrize("compiled", [True, False])
def test_a_metric_in_the_weights_place_is_refused(name, compiled):
    model, loss, batch = TokenModel(), with_second(METRICS[name]), token_batch(0)
    recomputed = {"remat_policy": policies.nothing_saveable, "micro_batches": 2}
    for options in ({}, recomputed, {"memory_budget": MIB}, {"update_in_backward": True}):
        step = make_train_step(model, loss, SGD(0.1), compile=compiled, **options)
        assert_refused(r"as a metric is.*\(loss, None, \{", step, model, *batch)
    for each in (model, TokenModel().freeze()):
        assert_refused("as a metric is", make_eval_step(each, loss, compile=compiled), each, *batch)


def test_a_metric_that_is_a_python_number_is_refused_too():
    model, batch = TokenModel(), token_batch(0)
    loss = with_second(lambda logits, y, _: ((logits.argmax(-1) == y).mean().item(),))
    assert_refused("a metric", make_train_step(model, loss, SGD(1), compile=False), model, *batch)
    loss = with_second(lambda logits, y, _: ((y > 3).mean().item(),))
    assert not make_train_step(model, loss, SGD(1), compile=False)(*batch).skipped


def masked(logits, y, mask):
    return (cross_entropy(logits, y) * mask).sum() / mx.maximum(mask.sum(), 1e-6), mask.sum()


def confident(model, x, y, mask):
    return masked(model(x), y, mx.stop_gradient(model(x)).max(-1) > 1)


def counted_in_chunks(model, x, y, mask):
    """Each chunk's count waits for the chunk before, and so for the model."""

    def parts(x, y, mask):
        return (cross_entropy(model(x), y) * mask).sum(), mask.sum()

    total, count = chunked_loss(parts, x, y, mask.astype(mx.float32), chunk_size=1)
    return total * mx.power(count, -1), count


WEIGHTS = {
    "a mask": lambda model, x, y, mask: masked(model(x), y, mask),
    "fractions": lambda model, x, y, mask: masked(model(x), y, mask / 100),
    "a size": lambda model, x, y, mask: (cross_entropy(model(x), y).mean(), y.size),
    "confident rows": confident,
    "recomputed": lambda model, x, y, mask: remat(masked)(model(x), y, mask),
    "compiled": lambda model, x, y, mask: mx.compile(masked)(model(x), y, mask * 1.0),
    "chunks": counted_in_chunks,
    "vouched for": lambda model, x, y, mask: (
        model(x).mean(),
        (model(x) > -1e9).mean() * len(x),
        {},
    ),
}


@pytest.mark.parametrize("name", WEIGHTS)
def test_a_true_weight_gives_the_whole_batchs_update(make, name):
    model, loss, (tokens, mask) = TokenModel(), WEIGHTS[name], token_batch(0)
    batch = tokens[:, :-1], tokens[:, 1:], mask
    (value, weight, *_), gradients = nn.value_and_grad(model, loss)(model, *batch)
    expected = model.embed.weight - gradients["embed"]["weight"]
    result = make_eval_step(model, loss, micro_batches=3, **make.keywords)(*batch)
    assert_close([result.loss, float(result.weight)], [value, float(weight)])
    make(model, loss, SGD(1.0), micro_batches=3, remat_policy=policies.dots_saveable)(*batch)
    assert_close(model.embed.weight, expected)


def test_a_first_batch_that_is_all_masked_is_skipped_and_the_next_is_checked(make):
    model, x = nn.Linear(4, 4), mx.random.normal((8, 4))
    step = make(model, lambda m, x, k: (summed(m, x), k.sum()), SGD(0.1), micro_batches=2)
    assert step(x, mx.zeros(8)).skipped
    assert not step(x[:1], mx.ones(1)).skipped
    assert_refused(SPLIT, step, model, x, mx.ones(8))


# Micro-batches.


def summed(model, x):
    return model(x).square().sum()


def contrastive(model, x):
    y = model(x)
    y = y / mx.linalg.norm(y, axis=-1, keepdims=True)
    return cross_entropy(y @ y.T, mx.arange(len(x))).mean()


def uncounted(model, x):
    mask = x[:, :1] > 0
    return (mx.exp(3 * x[:, :1]) * mask).sum() / mx.maximum(mask.sum(), 1) + 0 * model(x).sum()


def noisy(loss, draw=mx.random.normal, size=0.3):
    return lambda model, x: loss(model, x + size * draw(x.shape))


def from_numpy(shape):
    return mx.array(np.random.normal(size=shape))


WRONG = [summed, contrastive, uncounted, noisy(summed), noisy(contrastive)]


@pytest.mark.parametrize("loss", [*WRONG, noisy(summed, from_numpy)])
def test_a_loss_that_micro_batches_change_is_refused(make, loss):
    model, x = Block(4), mx.random.normal((16, 4))
    assert_refused(SPLIT, make(model, loss, SGD(0.01), micro_batches=4), model, x)
    assert_refused(SPLIT, make_eval_step(model, loss, micro_batches=4), model, x)
    assert not trust_loss(make(model, loss, SGD(0.01), micro_batches=4))(x).skipped


def heavy_tailed(model, x):
    return mean_square(model, x) * mx.exp(2 * mx.random.normal(()))


def with_own_key(model, x):
    return mean_square(model, x + mx.random.normal(x.shape, key=mx.random.key(1)))


def zero_on_average(model, x):
    return (model(x) * mx.random.normal(x.shape)).mean()


@pytest.mark.parametrize(
    "loss", [mean_square, noisy(mean_square, size=3), heavy_tailed, with_own_key, zero_on_average]
)
def test_a_mean_is_never_refused_for_its_noise_and_keeps_its_draws(loss):
    def trained(wrap):
        mx.random.seed(seed)
        model, x = Block(4), mx.random.normal((4, 4))
        wrap(make_train_step(model, loss, SGD(0.01), micro_batches=2, compile=False))(x)
        return model.parameters(), mx.random.state[0]

    for seed in range(8):  # noqa: B007
        assert_close(trained(lambda step: step), trained(trust_loss), 0)


def test_rows_that_belong_together_pass_if_the_micro_batches_keep_them_so():
    def preference(model, x):
        return nn.softplus(model(x)[0::2] - model(x)[1::2]).mean()

    model, x = nn.Linear(4, 1), mx.random.normal((12, 4))
    assert_close(make_eval_step(model, preference, micro_batches=2)(x).loss, preference(model, x))


@pytest.mark.parametrize("is_frozen", [False, True])
def test_under_the_least_budget_a_sum_is_refused_and_a_mean_stays_within(is_frozen):
    def step_for(loss, budget):
        options = {"micro_batches": 2, "memory_budget": budget, "compile": False}
        return make_train_step(model, loss, SGD(0.1), **options)

    model, x = tower((512, 512, 512, 8)), rows()
    for layer in model.layers[:-1] if is_frozen else ():
        layer.freeze()
    budget = step_for(mean_square, 1).least_budget(x)
    step = step_for(mean_square, budget)
    assert max(measure(lambda: step(x).loss).memory * MIB, step.plan.measured) <= budget
    assert_refused(SPLIT, step_for(summed, budget), model, x)


def on_each_rank(group):
    def gathering(model, x):
        return mean_square(model, x) + 0 * mx.distributed.all_sum(x.sum(), group=group)

    def outcome(loss, count, **options):
        mx.random.seed(0)
        step = make_train_step(Block(4), loss, SGD(0.1), **{"micro_batches": 4, **options})
        mx.random.seed(group.rank())
        return error_of(step, mx.random.normal((count, 4)))

    last = group.rank()
    wrong = [outcome(loss, 16) for loss in WRONG] + [outcome(summed, 1 + 7 * last)]
    wrong += [outcome(summed, 8, averager=False), outcome(summed, 8, micro_batches=1 + last)]
    right = [outcome(noisy(gathering, size=last), 8), outcome(mean_square, 1 + 7 * last)]
    right += [outcome(noisy(gathering, size=last), 8, averager=False)]
    right += [
        outcome(noisy(gathering), 4 + 4 * last),
        outcome(mean_square, 8, memory_budget=MIB * last or None),
    ]
    return wrong, right


@pytest.mark.slow
def test_ranks_refuse_a_split_together():
    for wrong, right in on_ranks(2, on_each_rank):
        assert all(text.startswith("ValueError") and SPLIT in text for text in wrong), wrong
        assert set(right) == {"no error"}


# Rows.


def test_unclear_rows_are_refused_where_they_matter():
    def by_entry(model, entries):
        return model.w * mx.stack([entry.max() for entry in entries]).mean()

    def by_field(model, fields, *_):
        return model.w * (fields[0] * fields[1]).mean()

    model, parts = scalar_model(w=mx.array(1.0)), [mx.arange(4.0), mx.arange(4.0)]
    step = make_train_step(model, by_entry, SGD(0.0), micro_batches=2)
    assert_refused("a list of like arrays.*Stack it", step, model, parts)
    assert_refused("a list of like arrays", make_eval_step(model, by_entry), model, parts)
    step = make_eval_step(model, lambda m, table, x: m.w * x.mean())
    assert_refused(r"the lengths \[2, 4\].*\(loss, rows\)", step, model, mx.ones(2), mx.ones(4))
    assert make_train_step(model, by_entry, SGD(0.0))(parts).loss.item() == 3
    assert make_train_step(model, by_field, SGD(0.0), micro_batches=2)(parts).loss.item() == 3.5
    assert make_eval_step(model, by_field)(tuple(parts), mx.ones(9)).weight.item() == 4


# Ties and copies.


def all_weights(model):
    return sum(x.sum() for _, x in nn.utils.tree_flatten(model.parameters()))


def bigram():
    model = scalar_model(embed=nn.Embedding(4, 4), head=nn.Linear(4, 4, bias=False))
    model.head.weight = model.embed.weight
    return model


@pytest.mark.parametrize("build", [Block, bigram, lambda: nn.Linear(2, 2, bias=False)])
@pytest.mark.parametrize("steps_before", [0, 1])
def test_a_trainable_copy_of_a_module_is_refused(build, steps_before):
    model = scalar_model(student=build(), teacher=build())
    step = make_train_step(model, lambda m: all_weights(m.student), SGD(0.1))
    for _ in range(steps_before):
        step()
    model.teacher.update(model.student.parameters())
    assert_refused("student and teacher .*Freeze.*tied=False.*tied=True", step, model)
    before = frozen_copy(model.teacher.freeze().parameters())
    step()
    assert_close([model.teacher.parameters()], before, 0)


def test_a_shared_weight_or_module_is_no_copy():
    model, shared = bigram(), Block()
    model.decoder, model.one, model.other = nn.Embedding(4, 4), nn.Linear(2, 2), nn.Linear(2, 2)
    model.decoder.weight, model.other.weight = model.embed.weight, model.one.weight
    model.left, model.right = nn.Sequential(shared), nn.Sequential(shared)
    before = model.embed.weight
    make_train_step(model, all_weights, SGD(1.0))()
    assert model.head.weight is model.embed.weight is model.decoder.weight
    assert_close(model.head.weight, before - 3)


def test_a_tie_that_was_lost_before_the_step_was_made_is_refused():
    model = bigram()
    model.set_dtype(mx.float16)
    assert_refused("head.weight equals embed", make_train_step(model, all_weights, SGD(1)), model)
    assert not make_train_step(model, all_weights, SGD(1.0), tied=False)().skipped
    model.embed.weight, model.head.weight = mx.zeros((4, 4)), mx.zeros((4, 4))
    assert not make_train_step(model, all_weights, SGD(1.0))().skipped


# MLX's own checkpointing.


def by_module(block):
    return lambda x: nn.utils.checkpoint(block)(x)


def made_before(block):
    def call(parameters, x):
        return block.update(parameters)(x)

    checkpointed = mx.checkpoint(call)
    return lambda x: checkpointed(block.trainable_parameters(), x)


def by_mlx_lm(block):
    block.__class__ = type("Own", (Block,), {})
    pytest.importorskip("mlx_lm.tuner.trainer").grad_checkpoint(block)
    return block


@pytest.mark.parametrize("wrap", [by_module, made_before, by_mlx_lm])
@pytest.mark.parametrize(("dropout", "has_norm"), [(0.2, False), (0.0, True), (0.0, False)])
def test_stock_checkpointing_is_refused_just_where_it_is_wrong(make, wrap, dropout, has_norm):
    def build(wrap):
        mx.random.seed(0)
        model = scalar_model(inner=Block(8, dropout, has_norm), outer=Block(batch_norm=True))
        inner = wrap(model.inner)
        return model, make(model, lambda m, x: m.outer(inner(x)).square().mean(), SGD(0.1))

    x = mx.random.normal((4, 8))
    model, step = build(wrap)
    if dropout or has_norm:
        assert_refused("MLX's own checkpointing.*Use checkpoint_inplace", step, model, x)
        return
    step(x), step(x)
    plain, step = build(lambda block: block)
    step(x), step(x)
    assert_close(model.parameters(), plain.parameters())


def test_a_gradient_rule_may_draw_random_numbers(make):
    shaken = mx.custom_function(lambda x: x)
    shaken.vjp(lambda x, cotangent, _: cotangent + mx.random.uniform(1, 2))
    step = make(scalar_model(w=mx.array(0.0)), lambda m: shaken(m.w), SGD(0.1))
    assert 2 <= step().grad_norm.item() <= 3
