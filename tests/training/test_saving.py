"""Saved runs, in this process and in real others."""

import fcntl
import json
import os
import resource
import shutil
import signal
import time
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest
from mlx.utils import tree_flatten
from ranks import error_of, on_ranks
from support import OPTIMIZERS, Block, assert_close, frozen_copy, scalar_model

from mlx_nn_utils import make_train_step

pytestmark = pytest.mark.filterwarnings("error")


class Run:
    """Dropout, BatchNorm inside and outside, a buffer, a tie, a frozen base and a schedule."""

    def __init__(self, seed=0, optimizer=None, width=8, rank=0, compile=False):
        mx.random.seed(0)
        base = nn.Linear(8, 8).freeze()
        mx.random.seed(seed)
        self.model = model = scalar_model(base=base, block=Block(batch_norm=True))
        model.head, model.twin, model.mean = nn.Linear(8, width), nn.Linear(8, width), mx.array(0.0)
        model.freeze(keys="mean", recurse=False)
        if seed == 0:
            model.twin.weight = model.head.weight
        self.outside, self.rank = nn.BatchNorm(8, affine=False), rank
        self.optimizer = optimizer or optim.Adam(optim.cosine_decay(0.05, 10))
        self.step = make_train_step(model, self.loss, self.optimizer, compile=compile)
        mx.random.seed(100 * seed + rank)

    def loss(self, model, x):
        h = model.block(model.base(self.outside(x)))
        model.mean = 0.9 * model.mean + 0.1 * mx.stop_gradient(h.mean())
        return (model.head(h - model.mean) * model.twin(x)).square().mean()

    def train(self, steps):
        for i in steps:
            self.step(mx.random.normal((4, 8), key=mx.random.key(10 * i + self.rank)))
        return self

    def state(self):
        trees = self.model.parameters(), self.outside.parameters(), self.optimizer.state
        return frozen_copy(*trees, mx.random.state[0])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_resumed_run_ends_on_the_same_bits(name, tmp_path):
    run = Run(optimizer=OPTIMIZERS[name]()).train(range(3))
    run.step.save(tmp_path / "new" / "run", {"step": 3, "note": "été"})
    expected = run.train(range(3, 6)).state()
    resumed = Run(seed=1, optimizer=OPTIMIZERS[name]())
    assert resumed.step.load(str(tmp_path / "new" / "run")) == {"step": 3, "note": "été"}
    assert resumed.model.twin.weight is resumed.model.head.weight
    assert_close(resumed.train(range(3, 6)).state(), expected, 0)


def part_of_a_run(group, folder, first, last):
    run = Run(seed=min(first, 1), rank=group.rank(), compile=group.size() == 1)
    own = Path(folder, "elsewhere" if group.rank() else "")  # Only the first rank needs the disk.
    if first:
        assert run.step.load(own) == first
    loaded = run.state()
    run.train(range(first, last)).step.save(own, last)
    return loaded, run.state()


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.slow
def test_in_new_processes_and_on_another_number_of_ranks(size, tmp_path):
    whole = on_ranks(size, part_of_a_run, tmp_path / "whole", 0, 6)
    on_ranks(size, part_of_a_run, tmp_path / "parts", 0, 3)
    resumed = on_ranks(size, part_of_a_run, tmp_path / "parts", 3, 6)
    assert_close([end for _, end in resumed], [end for _, end in whole], 0)
    other_size = 3 if size == 1 else 1
    others = [loaded for loaded, _ in on_ranks(other_size, part_of_a_run, tmp_path / "parts", 6, 7)]
    for loaded in others:
        assert_close(loaded[:3], whole[0][1][:3], 0)
    assert len({tuple(loaded[3]) for loaded in others}) == len(others)


def stored_names(folder):
    return set(mx.load(str(next(folder.glob("weights-*.safetensors")))))


def test_a_frozen_base_is_not_written_but_what_was_trained_is(tmp_path):
    run = Run().train([0])
    run.model.block.freeze()
    run.train([1]).step.save(tmp_path)
    names = stored_names(tmp_path)
    assert {"block.mlp.layers.0.weight", "mean", "head.weight"} <= names
    assert not {"base.weight", "twin.weight"} & names
    again = Run(seed=1)
    again.model.block.freeze()
    again.step.load(tmp_path)
    again.step.save(tmp_path)
    assert (stored_names(tmp_path), len(list(tmp_path.iterdir()))) == (names, 3)
    other = Run(seed=2)
    other.model.block.freeze()
    other.model.base.weight += 1
    before = frozen_copy(other.model.parameters(), other.optimizer.state)
    with pytest.raises(ValueError, match=r"^.load. The frozen base.weight has other") as error:
        other.step.load(tmp_path)
    assert (error.value.weight, error.value.reason[:10]) == ("base.weight", "The frozen")
    assert_close((other.model.parameters(), other.optimizer.state), before, 0)


def test_a_frozen_weight_of_over_two_billion_entries_is_known_again(tmp_path):
    def step_beside(value):
        model = nn.Linear(1, 1)
        model.table = mx.broadcast_to(mx.array(value, mx.uint8), (2**16, 2**15 + 1))
        model.freeze(keys="table")
        return make_train_step(model, lambda m: m.weight.sum(), optim.SGD(0.1))

    step_beside(1).save(tmp_path, "same")
    assert step_beside(1).load(tmp_path) == "same"
    with pytest.raises(ValueError, match="frozen table"):
        step_beside(2).load(tmp_path)


@pytest.mark.parametrize("new_step", [False, True])
def test_stages_that_freeze_and_unfreeze(new_step, tmp_path):
    def build():
        mx.random.seed(0)
        return nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2))

    def step_for(model):
        parts = [optim.Adam(0.1), optim.SGD(0.1, momentum=0.9)]
        optimizer = optim.MultiOptimizer(parts, [lambda _, x: x.ndim == 2])
        return make_train_step(model, lambda m: m(mx.ones(2)).sum(), optimizer, compile=False)

    model, fresh = build(), build()
    step = step_for(model)
    step()
    for each in (model, fresh):
        each.layers[2].freeze()
    step = step_for(model) if new_step else step
    step()
    step.save(tmp_path)
    expected = step().loss, frozen_copy(model.parameters())
    model.unfreeze()
    step()
    model.layers[2].freeze()
    for each, resumed in ((model, step), (fresh, step_for(fresh))):
        resumed.load(tmp_path)
        assert_close((resumed().loss, [each.parameters()]), expected, 0)


def test_a_save_from_before_the_first_step_winds_a_run_back(tmp_path):
    model, x = Block(batch_norm=True), mx.random.normal((4, 8))
    step = make_train_step(model, lambda m, x: m(x).square().mean(), optim.Adam(0.1))
    step.save(tmp_path)
    first = [step(x).loss for _ in range(2)], frozen_copy(model.parameters())
    assert step.load(tmp_path) is None
    assert_close([[step(x).loss for _ in range(2)], [model.parameters()]], first, 0)


def test_every_dtype_and_an_empty_array(tmp_path):
    def build():
        model = scalar_model(w=mx.ones(2, mx.bfloat16), none=mx.zeros((0, 2)))
        with mx.stream(mx.cpu):
            model.buffers = [mx.zeros((), t) for t in (mx.float64, mx.bool_, mx.int64, mx.float16)]
        model.freeze(keys="buffers")
        return model, make_train_step(model, lambda m: m.w.sum(), optim.Adam(0.5), compile=False)

    (model, step), (fresh, other) = build(), build()
    step()
    model.buffers = [mx.ones((), x.dtype, stream=mx.cpu) for x in model.buffers]
    step.save(tmp_path)
    other.load(tmp_path)
    assert_close(fresh.parameters(), model.parameters(), 0)


def cut_short(pattern):
    def damage(folder):
        path = next(folder.glob(pattern))
        os.truncate(path, path.stat().st_size - 9)

    return damage


def flipped(folder):
    path = next(folder.glob("optimizer-*"))
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def edited(change):
    def damage(folder):
        index = json.loads((folder / "saved-run.json").read_text())
        change(index)
        (folder / "saved-run.json").write_text(json.dumps(index))

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (cut_short("weights-*"), r"weights-.* has \d+ bytes, but was saved with"),
        (cut_short("*.json"), "not a saved run's JSON"),
        (flipped, "optimizer-.* has other bytes"),
        (lambda folder: next(folder.glob("weights-*")).unlink(), "weights-.* is missing"),
        (edited(lambda index: index.update(format=2)), "format 2.*Upgrade"),
        (edited(lambda index: index.pop("extra")), "malformed.*extra"),
    ],
)
def test_a_damaged_save_changes_nothing(damage, message, tmp_path):
    Run().train([0]).step.save(tmp_path)
    damage(tmp_path)
    run = Run(seed=1).train([0, 1])
    before = run.state()
    with pytest.raises(ValueError, match=message):
        run.step.load(tmp_path)
    assert_close(run.state(), before, 0)


@pytest.mark.parametrize(
    ("options", "change", "message"),
    [
        ({"width": 4}, None, r"head.weight is float32 \(4, 8\) here, and float32 \(8, 8\)"),
        ({}, lambda m: m.head.set_dtype(mx.float16), "head.weight is float16"),
        ({}, lambda m: m.base.unfreeze(), "base.weight is trainable here"),
        ({}, lambda m: setattr(m, "more", mx.ones(1)), "more is not in the save"),
        ({}, lambda m: m.twin.pop("bias"), "twin.bias is only in the save"),
        ({"optimizer": optim.AdamW(0.1)}, None, "AdamW here, and Adam in the save"),
    ],
)
def test_another_model_or_optimizer_changes_nothing(options, change, message, tmp_path):
    Run().train([0]).step.save(tmp_path)
    run = Run(seed=1, **options)
    if change:
        change(run.model)
    before = run.state()
    with pytest.raises(ValueError, match=message):
        run.step.load(tmp_path)
    assert_close(run.state(), before, 0)


def test_no_save_and_an_extra_that_is_no_json(tmp_path):
    with pytest.raises(FileNotFoundError, match="holds no saved run"):
        Run().step.load(tmp_path)
    with pytest.raises(TypeError, match="extra must be something that JSON holds"):
        Run().step.save(tmp_path, {"loss": mx.array(1.0)})
    assert not list(tmp_path.iterdir())


def test_a_save_of_format_1_opens_whole(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "stored" / "run-1", tmp_path / "run")
    index = folder / "saved-run.json"
    index.write_bytes(b"\xef\xbb\xbf" + index.read_bytes().replace(b"\n", b"\r\n"))
    model, optimizer = scalar_model(a=mx.zeros(2), b=mx.zeros(2)), optim.SGD(1.0, momentum=0.5)
    step = make_train_step(model, lambda m: (m.a + m.b).sum(), optimizer)
    assert step.load(folder) == {"step": 1}
    step()
    assert (model.a is model.b, model.a.tolist(), optimizer.step.item()) == (True, [-1.25] * 2, 2)


def large():
    model = scalar_model(w=mx.zeros(2**18))
    return model, make_train_step(model, lambda m: m.w.sum(), optim.SGD(1.0), compile=False)


def saving_until_killed(_, folder, delay):
    _, step = large()
    for number in range(1, 10**6):
        step()
        step.save(folder, number)
        if number == 1:
            signal.setitimer(signal.ITIMER_REAL, delay)  # By default, its signal ends the process.
            deadline = time.monotonic() + 20
        assert time.monotonic() < deadline


def saving_on_a_full_disk(_, folder):
    _, step = large()
    step()
    step.save(folder, 1)
    step()
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**19, 2**19))
    return error_of(step.save, folder, 2)


def assert_whole(folder):
    model, step = large()
    number = step.load(folder)
    assert {x.min().item() for _, x in tree_flatten(model)} == {-number} == {model.w.max().item()}
    return number


@pytest.mark.parametrize("delay", [0.003 * i + 0.02 for i in range(8)])
@pytest.mark.slow
def test_a_kill_during_save_leaves_a_whole_save(delay, tmp_path):
    assert on_ranks(1, saving_until_killed, tmp_path, delay, may_die=True) == [None]
    assert assert_whole(tmp_path) >= 1


@pytest.mark.slow
def test_a_full_disk_leaves_the_previous_save(tmp_path):
    (error,) = on_ranks(1, saving_on_a_full_disk, tmp_path)
    assert error.startswith("OSError: [save] Cannot write")
    assert (assert_whole(tmp_path), len(list(tmp_path.iterdir()))) == (1, 3)


def test_on_macos_each_file_is_sent_to_the_disk(tmp_path, monkeypatch):
    flushed = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda fd, how: flushed.append((os.fstat(fd).st_ino, how)))
    large()[1].save(tmp_path)
    assert set(flushed) == {(path.stat().st_ino, 51) for path in [tmp_path, *tmp_path.iterdir()]}
