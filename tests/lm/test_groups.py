"""A shared prompt and a model without its adapters, against the plain model on whole rows."""

import gc

import mlx.core as mx
import mlx.nn as nn
import pytest
from language_models import KINDS, VOCABULARY, assert_agree, loss_and_gradients, tiny, with_lora
from mlx.optimizers import SGD
from mlx.utils import tree_map

from mlx_nn_utils import checkpoint_inplace, lm, make_eval_step, make_train_step, policies
from mlx_nn_utils.commands.measuring import measure
from mlx_nn_utils.lm import slices
from mlx_nn_utils.lm.prefixes.frozen import remembered
from mlx_nn_utils.lm.prefixes.sharing import Sharing


def batch_of(p=13, c=9, group=3, rows=2):
    prompts = mx.random.randint(1, VOCABULARY, (rows, p), key=mx.random.key(p))
    completions = mx.random.randint(1, VOCABULARY, (rows, group, c), key=mx.random.key(c))
    return prompts, completions, completions % 5 > 0


def plain(model, prompts, completions, mask):
    rows = mx.concatenate([mx.repeat(prompts[:, None], completions.shape[1], 1), completions], 2)
    logits = model(rows.flatten(0, 1)[:, :-1])[:, prompts.shape[1] - 1 :]
    return -nn.losses.cross_entropy(logits, completions.flatten(0, 1)).reshape(mask.shape) * mask


def loss_of(group):
    def loss(model, *batch):
        return (group(model, *batch) * mx.cos(batch[1])).mean(), None

    return loss


def each_block(model, **settings):
    for block in model.layers:
        checkpoint_inplace(block, **settings)


SAVINGS = {
    "plain": lambda model: None,
    "checkpointed": each_block,
    "matmuls kept": lambda model: each_block(model, policy=policies.dots_saveable),
    "trunk checkpointed": lambda model: checkpoint_inplace(model.model),
    "streamed": lambda model: lm.stream_inplace(model, chunk_size=4),
}


def check(model, saving="plain", batch=None, compiled=False):
    batch = batch or batch_of()
    truth = loss_and_gradients(model, loss_of(plain), *batch)
    SAVINGS[saving](model)
    group = lm.make_group_log_probs(model, chunk_size=16)
    assert_agree(loss_and_gradients(model, loss_of(group), *batch, compiled=compiled), truth)
    assert_agree(group(model, *batch), plain(model, *batch))


QUICK = ("windowed", "gated delta", "shared keys")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("saving", ["checkpointed", "streamed"])
@pytest.mark.parametrize(
    "kind", [k if k in QUICK else pytest.param(k, marks=pytest.mark.exhaustive) for k in KINDS]
)
def test_values_and_gradients_are_those_of_whole_rows(kind, saving):
    check(tiny(kind), saving)


@pytest.mark.filterwarnings("ignore:.*recomputed together")
@pytest.mark.parametrize("saving", SAVINGS)
def test_it_compiles_under_each_saving(saving):
    check(with_lora(tiny()), saving, compiled=True)


@pytest.mark.exhaustive
def test_a_long_recurrence_shares_its_graphs(monkeypatch):
    monkeypatch.setattr(slices, "_LONG", 8)
    check(tiny("gated delta"), "streamed")


@pytest.mark.parametrize("sizes", [(1, 1, 1), (1, 4, 2), (3, 2, 2), (6, 1, 3), (4, 3, 3)])
def test_the_shortest_prompts_and_completions(sizes):
    check(tiny("windowed"), batch=batch_of(*sizes))


@pytest.mark.parametrize("saving", ["plain", "checkpointed", "streamed"])
def test_it_saves_memory_and_leaves_nothing_behind(saving):
    model, batch = with_lora(tiny(num_hidden_layers=4)), batch_of(128, 8, 8, 1)
    lm.stream_inplace(model, chunk_size=64) if saving == "streamed" else SAVINGS[saving](model)
    log_probs, group = lm.make_log_probs(model), lm.make_group_log_probs(model)

    def whole(model, prompts, completions, _):
        rows = mx.concatenate([mx.repeat(prompts, 8, 0), completions[0]], 1)
        return log_probs(model, rows)[:, -8:]

    def peak(fn):
        return measure(lambda: nn.value_and_grad(model, loss_of(fn))(model, *batch)).memory

    assert peak(group) < 0.5 * peak(whole)
    gc.collect()
    before = mx.get_active_memory()
    peak(group)
    gc.collect()
    assert mx.get_active_memory() <= before + 1024


def test_it_trains_under_the_least_budget():
    model, batch = with_lora(tiny(num_hidden_layers=4)), batch_of(96, 16, 4)
    _, gradients = loss_and_gradients(model, loss_of(plain), *batch)
    before, loss = model.trainable_parameters(), loss_of(lm.make_group_log_probs(model))
    least = make_train_step(model, loss, SGD(1.0), memory_budget=2**30).least_budget(*batch)
    step = make_train_step(model, loss, SGD(1.0), memory_budget=int(1.2 * least))
    step(*batch)
    assert_agree(tree_map(mx.subtract, before, model.trainable_parameters()), gradients, 1e-3)
    assert set(step.plan.ways.values()) != {"keep"}
    assert step.plan.measured <= 1.2 * least


class Peeking(nn.Module):
    """Lets each token see the later ones."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def __call__(self, *args, **kwargs):
        y = self.inner(*args, **kwargs)
        return y + y.mean(1, keepdims=True)


@pytest.mark.parametrize("place", ["block", "embedding"])
def test_a_model_that_cannot_share_takes_whole_rows_and_says_so(place):
    model = tiny("untied")
    if place == "block":
        model.layers[1].mlp = Peeking(model.layers[1].mlp)
    else:
        model.model.embed_tokens = Peeking(model.model.embed_tokens)
    with pytest.warns(UserWarning, match=r"again for each row: block \d gives another"):
        check(model)


def test_a_model_with_other_blocks_takes_whole_rows():
    group, other = lm.make_group_log_probs(tiny()), tiny(num_hidden_layers=3)
    with pytest.warns(UserWarning, match="other blocks"):
        assert_agree(group(other, *batch_of()), plain(other, *batch_of()))


def test_bad_shapes_are_named():
    model, (prompts, completions, mask) = tiny(), batch_of()
    group = lm.make_group_log_probs(model)
    for bad in (
        (prompts[0], completions),
        (prompts[:1], completions),
        (prompts * 1.0, completions),
    ):
        with pytest.raises(ValueError, match=r"\(batch, p\) and \(batch, group, c\)"):
            group(model, *bad)
    with pytest.raises(ValueError, match="the completions' shape"):
        group(model, prompts, completions, mask[0])


def adapted(kind="tied", use_dora=False, keys=None):
    model = tiny(kind).freeze()
    settings = {"rank": 2, "scale": 2.0, "dropout": 0.0, "keys": keys}
    pytest.importorskip("mlx_lm.tuner.utils").linear_to_lora_layers(model, -1, settings, use_dora)
    trainable = model.trainable_parameters()
    return model.update(tree_map(lambda x: x + 0.05 * mx.random.normal(x.shape), trainable))


@pytest.mark.parametrize(
    ("kind", "use_dora", "keys"),
    [
        ("tied", False, ["model.embed_tokens", "mlp.up_proj"]),
        ("tied", True, ["model.embed_tokens", "mlp.up_proj"]),
        ("experts", False, None),
    ],
)
def test_without_adapters_is_the_base_and_puts_all_back(kind, use_dora, keys):
    model, tokens = adapted(kind, use_dora, keys), batch_of()[0]
    compiled = mx.compile(lambda tokens: model(tokens), inputs=model.state)
    tuned, modules = compiled(tokens), model.named_modules()
    with pytest.raises(KeyError), lm.without_adapters(model):  # noqa: PT012
        with lm.without_adapters(model):
            assert mx.array_equal(model(tokens), tiny(kind)(tokens))
        assert_agree(compiled(tokens), tiny(kind)(tokens))
        assert not mx.allclose(model(tokens), tuned, atol=1e-3)
        raise KeyError
    assert_agree(model(tokens), tuned)
    assert [(k, id(m)) for k, m in model.named_modules()] == [(k, id(m)) for k, m in modules]


@pytest.mark.parametrize("saving", ["checkpointed", "streamed"])
def test_without_adapters_in_and_around_a_compiled_step(saving):
    model, base, batch = adapted(use_dora=True), tiny(), batch_of()
    gain = plain(base, *batch)
    truth = loss_and_gradients(model, lambda m: (((plain(m, *batch) - gain) ** 2).mean(), None))
    SAVINGS[saving](model)
    group, before = lm.make_group_log_probs(model), model.trainable_parameters()

    def loss(model, *batch):
        ours = group(model, *batch)
        with lm.without_adapters(model):
            return ((ours - group(model, *batch)) ** 2).mean()

    result = make_train_step(model, loss, SGD(1.0), memory_budget=2**30)(*batch)
    assert_agree((result.loss, tree_map(mx.subtract, before, model.trainable_parameters())), truth)
    evaluate = make_eval_step(model, lambda model, *batch: group(model, *batch).mean())
    assert_agree(evaluate(*batch).loss, plain(model, *batch).mean())
    with lm.without_adapters(model):
        assert_agree(evaluate(*batch).loss, gain.mean())


def test_a_model_without_adapters_is_not_its_own_reference():
    with pytest.raises(ValueError, match="no LoRA or DoRA"), lm.without_adapters(tiny()):
        pass


def plain_loss(model, prompts, completions, mask):
    rows = mx.concatenate([mx.repeat(prompts[:, None], completions.shape[1], 1), completions], 2)
    rows, mask = rows.flatten(0, 1), mask.flatten(0, 1)
    losses = nn.losses.cross_entropy(model(rows[:, :-1]), rows[:, 1:])[:, -mask.shape[1] :]
    return (losses * mask).sum() / mask.sum(), mask.sum()


@pytest.mark.parametrize(
    ("kind", "saving", "width"),
    [("windowed", "checkpointed", 21), ("shared keys", "streamed", 21), ("tied", "plain", 9)],
)
def test_the_loss_of_a_group_counts_a_shared_target_for_each_row(kind, saving, width):
    model, (prompts, completions, _) = tiny(kind), batch_of()
    batch = prompts, completions, mx.random.bernoulli(0.4, (2, 3, width))
    truth = loss_and_gradients(model, plain_loss, *batch)
    SAVINGS[saving](model)
    loss = lm.make_group_loss(model, chunk_size=16)
    assert_agree(loss_and_gradients(model, loss, *batch), truth)
    assert loss(model, *batch)[1] == batch[2].sum()
    everything = mx.ones((2, 3, 21), mx.bool_)
    assert_agree(loss(model, prompts, completions)[0], plain_loss(model, *batch[:2], everything)[0])
    with pytest.raises(ValueError, match="one entry for each target"):
        loss(model, prompts, completions, everything[..., 1:])


@pytest.mark.parametrize("sizes", [(1, 1, 1), (1, 4, 2), (3, 1, 2), (4, 2, 3)])
def test_the_loss_of_the_shortest_groups(sizes):
    model, (prompts, completions, _) = tiny(), batch_of(*sizes)
    mask = mx.ones((2, sizes[2], sizes[0] + sizes[1] - 1), mx.bool_)
    truth = plain_loss(model, prompts, completions, mask)[0]
    assert_agree(lm.make_group_loss(model)(model, prompts, completions)[0], truth)


def test_only_blocks_that_are_frozen_and_draw_nothing_are_remembered():
    model, tokens = with_lora(tiny(num_hidden_layers=4)), batch_of()[0][0]
    hooks = Sharing.of(model, pytest.fail).hooks

    def count(room=2**30):
        return len(remembered(model, hooks, tokens, room).known)

    assert count() == 0
    for block in model.layers[:3]:
        block.freeze()
    assert count() == 3
    assert count(remembered(model, hooks, tokens, 2**30).nbytes - 1) == 2
    model.layers[1].mlp.up_proj.dropout = nn.Dropout(0.5)
    key = mx.random.state[0].tolist()
    assert count() == 1
    assert mx.random.state[0].tolist() == key
    model.model.embed_tokens.unfreeze()
    assert count() == 0
