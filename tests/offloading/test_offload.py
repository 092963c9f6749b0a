"""A model whose frozen weights are on disk gives what it gives in memory, in far less."""

import copy
import gc
import os
import pickle
import resource
import weakref
from functools import partial
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import pytest
from language_models import (
    assert_agree,
    default_loss,
    loss_and_gradients,
    padded_batch,
    tiny,
    with_lora,
)
from mlx.optimizers import SGD, Adam
from mlx.utils import tree_flatten
from published import saved_as_published
from ranks import on_ranks
from support import assert_close, frozen_copy

from mlx_nn_utils import lm, make_eval_step, make_train_step, offload_inplace, policies
from mlx_nn_utils._mlx.tracing import is_evaluated
from mlx_nn_utils.commands.measuring import measure
from mlx_nn_utils.offloading.weights import bytes_on_disk, on_disk

WIDTH, BLOCKS = 512, 24


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.dropout = nn.Linear(WIDTH, WIDTH).freeze(), nn.Dropout(0.1)
        self.scale = mx.ones(WIDTH)

    def __call__(self, x):
        return x + self.dropout(mx.tanh(self.base(x * self.scale))) / 4


def tower(folder=None, layer=Block):
    mx.random.seed(0)
    model = nn.Sequential(*(layer() for _ in range(BLOCKS)))
    return model.load_weights(f"{folder}/weights.safetensors") if folder else model


@pytest.fixture
def folder(tmp_path):
    tower().save_weights(f"{tmp_path}/weights.safetensors")
    return tmp_path


SIZE = BLOCKS * WIDTH * (WIDTH + 1) * 4
X = mx.random.normal((8, WIDTH), key=mx.random.key(0))


def mean_square(model, x):
    return model(x).square().mean()


def trained(model, steps=2, **options):
    step = make_train_step(model, mean_square, Adam(0.01), **options)
    mx.random.seed(1)
    return step, [step(X).loss for _ in range(steps)]


def total_peak(run):
    gc.collect()
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    result = run()
    return result, mx.get_peak_memory() - before


def bytes_read(run):
    def so_far():
        return int(Path("/proc/self/io").read_text().split()[1])

    if not Path("/proc/self/io").exists():
        pytest.skip("only Linux counts the bytes that are read")
    before = so_far()
    run()
    return so_far() - before


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compile": False},
        {"micro_batches": 4},
        {"remat_policy": policies.dots_saveable},
        {"update_in_backward": True, "max_grad_norm": 0.1, "micro_batches": 2},
        {"memory_budget": SIZE // 5},
        {"memory_budget": SIZE // 4, "micro_batches": 2},
    ],
    ids=lambda options: " ".join(options),
)
def test_a_step_takes_a_fraction_of_the_weights(options, folder):
    def run():
        model = offload_inplace(tower(folder), folder)
        return model, *trained(model, **options)

    (model, step, losses), peak = total_peak(run)
    assert peak < SIZE / 3
    plain = tower(folder)
    assert_close(losses, trained(plain, **options | {"memory_budget": None})[1])
    assert_close(model.trainable_parameters(), plain.trainable_parameters())
    passes, read = 3 if "max_grad_norm" in options else 2, bytes_read(lambda: step(X))
    assert read == pytest.approx(passes * SIZE, rel=0.15)
    if step.plan:
        assert step.plan.bytes_read == pytest.approx(read, rel=0.02)
        assert step.plan.measured <= step.plan.budget


def test_a_budget_reads_ahead_where_it_has_room(folder, monkeypatch):
    model, started, start = offload_inplace(tower(folder), folder), [], mx.async_eval
    monkeypatch.setattr(mx, "async_eval", lambda x: start(x) or started.append(type(x) is list))
    least = trained(model, 0, memory_budget=1)[0].least_budget(X)
    for budget, reads in ((least + SIZE // BLOCKS // 2, 0), (least + 2 * SIZE // BLOCKS, 2)):
        step = trained(model, 1, memory_budget=budget)[0]
        assert sum(started) == pytest.approx(reads * BLOCKS, abs=2 * reads)
        assert ("a block ahead" in str(step.plan)) == bool(reads)
        assert step.plan.measured <= budget


def test_by_hand_and_in_evaluation(folder):
    model, plain = offload_inplace(tower(folder), folder).eval(), tower(folder).eval()
    run = partial(nn.value_and_grad(model, mean_square), model, X)
    assert measure(run).memory * 2**20 < SIZE / 3
    assert_close(run(), nn.value_and_grad(plain, mean_square)(plain, X))
    result, peak = total_peak(lambda: make_eval_step(model, mean_square)(X))
    assert peak < SIZE / 3
    assert_close(result.loss, mean_square(plain, X))
    with pytest.warns(UserWarning, match="reads them all"):
        gradients = mx.grad(lambda p: mean_square(model.update(p), X))(model.parameters())
    assert_close(gradients, mx.grad(lambda p: mean_square(plain.update(p), X))(plain.parameters()))
    model = offload_inplace(tower(folder), folder)
    with pytest.raises(ValueError, match=r"under mx.compile.*make_train_step"):
        mx.compile(model)(X)


def test_single_layers_are_read_one_at_a_time(tmp_path):
    layer = partial(nn.Linear, WIDTH, WIDTH)
    tower(layer=layer).save_weights(f"{tmp_path}/weights.safetensors")
    model = offload_inplace(tower(tmp_path, layer).freeze(), tmp_path / "weights.safetensors")
    assert measure(lambda: mx.grad(partial(mean_square, model))(X)).memory * 2**20 < SIZE / 3


def open_files():
    return len(os.listdir("/dev/fd"))


def test_few_files_are_open(folder):
    before = open_files()
    model = offload_inplace(tower(folder), folder)
    gradients = nn.value_and_grad(model, mean_square)(model, X)[1]
    assert open_files() - before < 10 < len(tree_flatten(gradients))


@pytest.mark.parametrize("is_chunked", [True, False])
def test_open_files_do_not_grow_with_micro_batches(is_chunked, tmp_path, monkeypatch):
    tiny("untied").save_weights(f"{tmp_path}/model.safetensors")
    model, load, counts = offload_inplace(with_lora(tiny("untied")), tmp_path), mx.load, []
    monkeypatch.setattr(mx, "load", lambda *args: counts.append(open_files()) or load(*args))
    loss = lm.make_loss(model) if is_chunked else default_loss
    gc.collect()
    before = open_files()
    make_train_step(model, loss, SGD(0.1), micro_batches=10)(
        *(mx.repeat(x, 5, 0) for x in padded_batch(5))
    )
    assert max(counts) - before < 8


def test_the_limit_on_open_files_is_raised_only_as_needed_and_put_back(folder):
    gc.collect()
    usual, before = resource.getrlimit(resource.RLIMIT_NOFILE), open_files()
    offload_inplace(tower(folder), folder)
    assert resource.getrlimit(resource.RLIMIT_NOFILE) == usual
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, low := (open_files() + 8, usual[1]))
        model = offload_inplace(tower(folder), folder)
        mx.eval([model(X) for _ in range(12)])
        del model
        gc.collect()
        assert resource.getrlimit(resource.RLIMIT_NOFILE) == low
        assert open_files() == before
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, usual)


def test_keep_holds_so_many_bytes(folder):
    before = mx.get_active_memory()
    model = offload_inplace(tower(folder), folder, keep=SIZE // 4 + 9)
    assert mx.get_active_memory() - before == pytest.approx(SIZE / 4, rel=0.05)
    assert (bytes_on_disk(model), bytes_on_disk(model.layers[-1])) == (SIZE * 3 / 4, 0)


def test_parameters_copies_and_saves_are_true_and_are_freed_again(folder):
    model = offload_inplace(tower(folder), folder)
    step = trained(model)[0]
    step.save(folder / "run")
    resident = mx.get_active_memory()
    model.save_weights(str(folder / "saved.npz"))
    truth = mx.load(str(folder / "saved.npz"))
    for other in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(dict(tree_flatten(other.parameters())), truth, 0)
    assert_close(truth["layers.3.base.weight"], tower().layers[3].base.weight, 0)
    del truth, other
    step.load(folder / "run")
    expected = step(X).loss
    assert mx.get_active_memory() < resident + SIZE / 10
    step.save(folder / "later")
    assert sum(file.stat().st_size for file in (folder / "later").iterdir()) < SIZE / 10
    resumed = trained(offload_inplace(tower(folder), folder), 0)[0]
    resumed.load(folder / "run")
    assert resumed(X).loss == expected


def replace(model):
    model.layers[1].base.weight = model.layers[1].base.weight * 2


def write_in_place(model):
    model.layers[1].base.weight[0] = 1


@pytest.mark.parametrize("change", [replace, write_in_place, lambda m: m.layers[1].unfreeze()])
@pytest.mark.parametrize("is_before", [True, False])
def test_a_weight_that_the_user_changes_is_no_longer_read(change, is_before, folder):
    model, plain = tower(folder), tower(folder)
    change(plain)
    if is_before:
        change(model)
    offload_inplace(model, folder)
    if not is_before:
        change(model)
    assert_close(trained(model)[1], trained(plain)[1])
    assert_close(model.layers[1].parameters(), plain.layers[1].parameters())


def overwrite(file):
    with file.open("r+b") as opened:
        opened.seek(-2 * 2**20, os.SEEK_END)
        opened.write(b"\1" * 2**20)


@pytest.mark.parametrize("damage", [overwrite, Path.unlink, lambda file: os.truncate(file, 2**20)])
@pytest.mark.parametrize("is_during", [False, True])
def test_a_damaged_file_is_named_and_the_step_stays_whole(damage, is_during, folder):
    model, optimizer, file = tower(folder), Adam(0.1), folder / "weights.safetensors"
    offload_inplace(model, folder)
    original, pending = file.read_bytes(), []

    def loss(model, x):
        value = mean_square(model, x)
        while pending:
            damage(pending.pop())
        return value

    step = make_train_step(model, loss, optimizer)
    step(X)
    before = frozen_copy(model.trainable_parameters(), optimizer.state)
    (pending.append if is_during else damage)(file)
    with pytest.raises(RuntimeError, match=r"weights.safetensors has been (changed|removed)"):
        step(X)
    assert_close((model.trainable_parameters(), optimizer.state), before, 0)
    file.write_bytes(original)
    offload_inplace(model, folder)
    assert not step(X).skipped


@pytest.mark.parametrize("is_during", [False, True])
def test_a_change_of_status_is_told_from_a_write_that_hides_its_time(is_during, folder):
    model, file, pending = (
        offload_inplace(tower(folder), folder),
        folder / "weights.safetensors",
        [],
    )

    def loss(model, x):
        while pending:
            pending.pop()()
        return mean_square(model, x)

    def hidden_write():
        status = file.stat()
        overwrite(file)
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))

    evaluate, do = make_eval_step(model, loss), pending.append if is_during else lambda f: f()
    expected = evaluate(X).loss
    do(partial(file.chmod, 0o600))
    assert evaluate(X).loss == expected
    assert bytes_read(lambda: evaluate(X)) < 1.1 * SIZE
    do(hidden_write)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"weights.safetensors has been changed"):
            evaluate(X)


def test_a_file_that_changes_after_the_trace_is_noticed(folder):
    model = offload_inplace(tower(folder), folder)

    def loss(model, x):
        value = mean_square(model, x)
        overwrite(folder / "weights.safetensors")
        return value

    with pytest.raises(RuntimeError, match="has been changed"):
        make_eval_step(model, loss)(X)


def test_what_cannot_be_offloaded_is_named(folder):
    other = tower().apply(lambda x: x + 1)
    for model, place, error, message in (
        (other, folder, ValueError, r"layers.\d.base.weight differs"),
        (nn.Sequential(tower()), folder, ValueError, "is not there"),
        (nn.Linear(2, 2), folder, ValueError, "no frozen weight"),
        (tower(), folder / "nowhere", FileNotFoundError, "no safetensors file"),
    ):
        with pytest.raises(error, match=message):
            offload_inplace(model, place)
    assert_close(other.parameters(), tower().apply(lambda x: x + 1).parameters(), 0)
    with pytest.raises(ValueError, match="number of bytes"):
        offload_inplace(tower(), folder, keep="1GB")


def on_a_rank(group, folder):
    model = offload_inplace(tower(folder), folder).eval()
    step = make_train_step(model, mean_square, SGD(1.0), shard_state=True)
    peak = total_peak(lambda: step(X[group.rank() :: 2]))[1]
    return model.trainable_parameters(), peak


@pytest.mark.slow
def test_two_ranks(folder):
    plain = tower(folder).eval()
    make_train_step(plain, mean_square, SGD(1.0))(X)
    for weights, peak in on_ranks(2, on_a_rank, folder):
        assert_close(weights, plain.trainable_parameters())
        assert peak < SIZE / 3


@pytest.mark.parametrize(
    ("kind", "quantize", "how"),
    [
        ("tied", False, "before"),
        ("tied", True, "dora after"),
        ("untied", True, "after, streamed"),
        ("untied", False, "dora before, plain loss"),
        ("experts", True, "before, streamed"),
        ("learned positions", False, "after, plain loss"),
        ("state space", False, "before, streamed"),
    ],
)
def test_language_models(kind, quantize, how, tmp_path):
    load = saved_as_published(kind, tmp_path, quantize)
    from mlx_lm.tuner.utils import linear_to_lora_layers

    def adapt(model):
        mx.random.seed(1)
        if "dora" not in how:
            return with_lora(model)
        linear_to_lora_layers(model.freeze(), -1, {"rank": 2, "scale": 2, "dropout": 0}, True)
        return model.train()

    plain, model = adapt(load()), load().freeze()
    if "before" in how:
        offload_inplace(adapt(model), tmp_path)
    else:
        adapt(offload_inplace(model, tmp_path))
    if "streamed" in how:
        lm.stream_inplace(model, chunk_size=6)
    loss = default_loss if "plain" in how else lm.make_loss(model, chunk_size=8)
    truth = loss_and_gradients(plain, default_loss, *padded_batch())
    resting = [slot.get() for slot, _ in on_disk(model)]
    assert_agree(loss_and_gradients(model, loss, *padded_batch()), truth)
    assert not any(map(is_evaluated, resting))
    model(padded_batch()[0])
    assert bytes_on_disk(model) == sum(x.nbytes for _, x in tree_flatten(load().parameters()))


def test_slices_chunks_and_micro_batches_share_one_read(tmp_path):
    utils = pytest.importorskip("mlx_lm.tuner.utils")
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 10}
    sizes |= {"vocab_size": 1024}
    tiny(**sizes).save_weights(f"{tmp_path}/model.safetensors")
    size = os.path.getsize(tmp_path / "model.safetensors")
    model = tiny(**sizes).load_weights(f"{tmp_path}/model.safetensors").freeze()

    def run():
        offload_inplace(model, tmp_path)
        utils.linear_to_lora_layers(model, -1, {"rank": 1, "scale": 2, "dropout": 0}, True)
        lm.stream_inplace(model, chunk_size=12)
        step = make_train_step(model, lm.make_loss(model, chunk_size=8), SGD(0.1), micro_batches=2)
        step(*padded_batch())
        return step

    step, peak = total_peak(run)
    assert peak < size / 2
    assert bytes_read(lambda: step(*padded_batch())) == pytest.approx(2 * size, rel=0.1)


@pytest.mark.parametrize("kind", ["tied", pytest.param("untied", marks=pytest.mark.exhaustive)])
def test_generating_with_a_cache_takes_a_fraction_of_the_weights(kind, tmp_path):
    pytest.importorskip("mlx_lm")
    from mlx_lm.generate import BatchGenerator, generate_step

    def one(model):
        return [token for token, _ in generate_step(mx.array([1, 2, 3]), model, max_tokens=3)]

    def many(model):
        generator, tokens = BatchGenerator(model, max_tokens=3), []
        generator.insert([[1, 2, 3], [4, 5]])
        while responses := generator.next_generated():
            tokens += [(response.uid, response.token) for response in responses]
        generator.close()
        return tokens

    plain = tiny(kind, hidden_size=256, intermediate_size=1024, num_hidden_layers=10).eval()
    plain.save_weights(file := f"{tmp_path}/model.safetensors")
    model = offload_inplace(copy.deepcopy(plain).freeze(), tmp_path)
    for generate in (one, many):
        tokens, peak = total_peak(partial(generate, model))
        assert tokens == generate(plain)
        assert peak < os.path.getsize(file) / 3


def test_a_tied_head_is_read_after_the_blocks_and_once_for_all_micro_batches(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "vocab_size": 4096}
    tiny(**sizes, num_hidden_layers=3).save_weights(f"{tmp_path}/model.safetensors")
    model = offload_inplace(tiny(**sizes, num_hidden_layers=3).freeze(), tmp_path)
    peak = total_peak(lambda: mx.eval(model(mx.array([[1, 2]]))))[1]
    assert peak < bytes_on_disk(model.model.embed_tokens) + bytes_on_disk(model.layers[0]) / 2
    step = make_train_step(with_lora(model), default_loss, SGD(0.1), micro_batches=4)
    assert total_peak(lambda: step(*(mx.repeat(x, 2, 0) for x in padded_batch(5))))[1] < 2 * peak


def test_a_model_is_freed_after_its_steps(tmp_path):
    tiny().save_weights(f"{tmp_path}/model.safetensors")
    model = lm.stream_inplace(offload_inplace(with_lora(tiny()), tmp_path), chunk_size=6)
    make_train_step(model, lm.make_loss(model), SGD(0.1), memory_budget=2**30)(*padded_batch())
    block = weakref.ref(model.layers[0])
    del model
    gc.collect()
    gc.collect()
    assert block() is None


def test_shared_prompts_and_the_base_as_a_reference(tmp_path):
    tiny().save_weights(f"{tmp_path}/model.safetensors")
    model, plain = offload_inplace(with_lora(tiny()), tmp_path), with_lora(tiny())
    tokens = padded_batch(40)[0]

    def gain(model, log_probs, *batch):
        with lm.without_adapters(model):
            reference = log_probs(model, *batch)
        return (log_probs(model, *batch) - reference)[..., -8:].square().sum(), None

    rows = mx.concatenate([mx.repeat(tokens[:1, :33], 2, 0), tokens[:, 33:]], 1)
    truth = loss_and_gradients(plain, gain, lm.make_log_probs(plain), rows)
    batch = tokens[:1, :33], tokens[None, :, 33:]
    assert_agree(
        loss_and_gradients(model, gain, lm.make_group_log_probs(model), *batch), truth, 1e-3
    )
    assert not any(is_evaluated(slot.get()) for slot, _ in on_disk(model))
