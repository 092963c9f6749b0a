"""What a call reads is followed, wherever its code is. What it does not read is left alone."""

import collections
import contextvars
import copy
import dataclasses
import enum
import functools
import importlib
import operator
import os
import sys
import threading
import time
import types
import warnings
import weakref

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.optimizers import SGD
from support import Tally, assert_close, assert_unchanged_by, scalar_model

from mlx_nn_utils import checkpoint_inplace, chunked_loss, make_train_step, opaque, remat, scan
from mlx_nn_utils.state.snapshot import Snapshot, snapshot_of_call


class Trainer:
    def __init__(self):
        self.scale, self.count, self.log, self.traces = 2.0, 0, [], Tally()
        self.data = [{"text": str(i)} for i in range(3000)]

    def loss(self, model, x):
        self.traces.tick()
        return mx.log(model.w * x * self.scale).sum()

    def fit(self):
        self.log.append(self.data[self.count])

    __call__ = loss


def helper(trainer, model, x):
    return trainer.loss(model, x)


LOSSES = {
    "method": lambda trainer: trainer.loss,
    "closure": lambda trainer: lambda m, x: trainer.loss(m, x),
    "callable": lambda trainer: trainer,
    "passed on": lambda trainer: functools.partial(helper, trainer),
}


@pytest.mark.parametrize("form", LOSSES)
def test_unread_attributes_cost_nothing_and_cause_no_trace(form):
    trainer, model = Trainer(), scalar_model(w=mx.array(1.0))
    loss = LOSSES[form](trainer)
    assert len(snapshot_of_call(loss).entries) < 50
    step = make_train_step(model, loss, SGD(0.0))
    for _ in range(3):
        step(mx.ones(1))
        trainer.fit()
        trainer.count += 1
    assert trainer.traces.read() == 1
    trainer.scale = 3.0
    assert step(mx.ones(1)).loss.item() == pytest.approx(np.log(3))


def summed_by_scan(fn):
    return lambda x: scan(lambda c, row: (c + fn(row), None), mx.array(0.0), x)[0]


REGIONS = {
    "remat": remat,
    "chunked_loss": lambda fn: lambda x: chunked_loss(fn, x, chunk_size=1),
    "scan": summed_by_scan,
}


@pytest.mark.parametrize("tool", [*REGIONS, "step"])
def test_a_thread_that_appends_loses_nothing(tool):
    trainer, model, stop = Trainer(), scalar_model(w=mx.array(1.0)), threading.Event()

    def append():
        while not stop.wait(1e-5):
            trainer.log.append(trainer.count)
            trainer.count += 1

    thread = threading.Thread(target=append)
    thread.start()
    try:
        for rows in range(1, 20):
            if tool == "step":
                make_train_step(model, trainer.loss, SGD(0.0))(mx.ones(1))
            else:
                mx.grad(REGIONS[tool](lambda x: trainer.loss(model, x)))(mx.ones(rows))
    finally:
        stop.set()
        thread.join()
    assert trainer.log == list(range(trainer.count)) != []


MODEL = None


class NamesTheModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 2)

    def __call__(self, x):
        return MODEL.norm(self.linear(x)) * MODEL.gain * (2 if MODEL.training else 1)


@pytest.mark.parametrize("tool", ["checkpoint_inplace", *REGIONS])
def test_blocks_that_name_a_global_model_cost_the_same_at_any_depth(tool, monkeypatch):
    sizes, of = opaque([]), Snapshot.of
    monkeypatch.setattr(Snapshot, "of", lambda found: sizes.append(len(found.entries)) or of(found))
    for depth in (2, 40):
        model = nn.Sequential(*(NamesTheModel() for _ in range(depth)))
        model.norm, model.gain = nn.RMSNorm(2), 0.5
        monkeypatch.setitem(globals(), "MODEL", model)
        for block in model.layers:
            if tool == "checkpoint_inplace":
                checkpoint_inplace(block)(mx.ones((1, 2)))
            else:
                REGIONS[tool](lambda x, block=block: block(x).sum())(mx.ones((1, 2)))
    assert len(sizes) == 42
    assert len(set(sizes)) == 1


PACKAGE = {
    "__init__": """
FACTOR = 2.0
def own_global(): return FACTOR
def relative():
    from . import config
    return config.FACTOR
class Holder:
    FACTOR = 2.0
    def __call__(self): return self.FACTOR
""",
    "config": "FACTOR = 2.0",
}


@pytest.fixture
def installed(tmp_path, monkeypatch):
    folder = tmp_path / "site-packages" / "their_package"
    folder.mkdir(parents=True)
    for name, code in PACKAGE.items():
        (folder / f"{name}.py").write_text(code)
    monkeypatch.syspath_prepend(folder.parent)
    monkeypatch.setenv("FACTOR", "2")
    SETTINGS[0] = 2.0
    importlib.import_module("their_package.config")
    yield sys.modules["their_package"]
    del sys.modules["their_package"], sys.modules["their_package.config"]


def setter(owner, name="FACTOR"):
    return functools.partial(setattr, owner, name)


def imported_inside():
    import their_package.config

    return their_package.config.FACTOR


def imported_from():
    from their_package.config import FACTOR

    return FACTOR


def on_object(read, make=types.SimpleNamespace):
    def source(_):
        box = make(FACTOR=2.0)
        return functools.partial(read, box), setter(box)

    return source


def on_dict(read):
    def source(_):
        box = {"FACTOR": 2.0}
        return read(box), functools.partial(box.__setitem__, "FACTOR")

    return source


def context_variable(_):
    variable = contextvars.ContextVar("factor")
    return lambda: variable.get(2.0), variable.set


def thread_local(FACTOR):
    box = threading.local()
    box.FACTOR = FACTOR
    return box


@dataclasses.dataclass(slots=True)
class Slotted:
    FACTOR: float

    @property
    def factor(self):
        return self.FACTOR

    def __float__(self):
        return self.FACTOR


class Proxy:
    def __init__(self, **values):
        vars(self)["_target"] = types.SimpleNamespace(**values)

    def __getattr__(self, name):
        return getattr(self._target, name)

    def __setattr__(self, name, value):
        setattr(self._target, name, value)


SETTINGS = [2.0]


class Rebuilt:
    def __init__(self):
        self.factor = SETTINGS[0]

    def again(self):
        return type(self)().factor


def cached_object(cache):
    def source(_):
        settings = cache(lambda: {"FACTOR": 2.0})
        return lambda: settings()["FACTOR"], functools.partial(settings().__setitem__, "FACTOR")

    return source


def singleton(_):
    class Once(type):
        def __call__(cls):
            return made.setdefault(cls, super().__call__())

    class Settings(metaclass=Once):
        FACTOR = 2.0

    made = {}
    return lambda: Settings().FACTOR, setter(Settings())


def enum_member(_):
    task = enum.Enum("Task", "A B")
    task.A.FACTOR = 2.0
    return lambda: task(1).FACTOR, setter(task.A)


def registered_subclass(_):
    base = type("Base", (), {})
    plugin = type("Plugin", (base,), {"FACTOR": 2.0})
    return lambda: base.__subclasses__()[0].FACTOR, setter(plugin)


def subclass_of(base):
    def make(FACTOR):
        box = type("Own", (base,), {})()
        box.FACTOR = FACTOR
        return box

    return make


def held_by(hold, read):
    def source(_):
        box = subclass_of(object)(2.0)
        return functools.partial(read, hold(box)), setter(box)

    return source


def matched(box):
    match box:
        case Slotted(value):
            return value


def set_environment(value):
    os.environ["FACTOR"] = str(value)


SOURCES = {
    "its own global": lambda p: (p.own_global, setter(p)),
    "its class attribute": lambda p: (p.Holder(), setter(p.Holder)),
    "an object made inside": lambda p: (lambda: p.Holder()(), setter(p.Holder)),
    "a dotted name": lambda p: (lambda: p.config.FACTOR, setter(p.config)),
    "an import": lambda p: (imported_inside, setter(p.config)),
    "an import from": lambda p: (imported_from, setter(p.config)),
    "a relative import": lambda p: (p.relative, setter(p.config)),
    "import_module": lambda p: (
        lambda: importlib.import_module("their_package.config").FACTOR,
        setter(p.config),
    ),
    "os.environ": lambda _: (lambda: float(os.environ["FACTOR"]), set_environment),
    "os.getenv": lambda _: (lambda: float(os.getenv("FACTOR")), set_environment),
    "a ContextVar": context_variable,
    "a thread's own": on_object(lambda box: box.FACTOR, thread_local),
    "getattr": on_object(lambda box: getattr(box, "FACTOR", 0)),
    "a computed name": on_object(lambda box: getattr(box, "factor".upper())),
    "vars": on_object(lambda box: sum(vars(box).values())),
    "__dict__": on_object(lambda box: sum(box.__dict__.values())),
    "attrgetter": on_object(operator.attrgetter("FACTOR")),
    "a copy": on_object(lambda box: float(copy.copy(box)), Slotted),
    "astuple": on_object(lambda box: dataclasses.astuple(box)[0], Slotted),
    "a property": on_object(lambda box: box.factor, Slotted),
    "a special method": on_object(float, Slotted),
    "equality": on_object(lambda box: 2.0 if box == Slotted(2.0) else 5.0, Slotted),
    "its class, called": lambda _: (Rebuilt().again, functools.partial(SETTINGS.__setitem__, 0)),
    "a match": on_object(matched, Slotted),
    "__getattr__": on_object(lambda box: box.FACTOR, Proxy),
    "a cached object": cached_object(functools.cache),
    "a bounded cache's": cached_object(functools.lru_cache(maxsize=2)),
    "a singleton": singleton,
    "an enum's member": enum_member,
    "a subclass": registered_subclass,
    "a weak proxy": held_by(weakref.proxy, lambda proxy: proxy.FACTOR),
    "a weak value": held_by(lambda o: weakref.WeakValueDictionary(a=o), lambda d: d["a"].FACTOR),
    "np.vectorize": held_by(lambda o: np.vectorize(lambda x: o.FACTOR), lambda fn: float(fn(0))),
    "a thread's attribute": on_object(lambda box: box.FACTOR, subclass_of(threading.Thread)),
    "a float's attribute": on_object(lambda box: box.FACTOR, subclass_of(float)),
    "a view": on_dict(lambda box: functools.partial(sum, box.values())),
    "a key": on_dict(lambda box: lambda: box["FACTOR"]),
    "get": on_dict(lambda box: lambda: box.get("FACTOR", 0)),
    "a computed key": on_dict(lambda box: lambda: box.get("FAC" + "tor".upper())),
    "either of two": on_dict(lambda box: lambda: (box if len(os.sep) else {})["FACTOR"]),
    "a ChainMap": on_dict(lambda box: functools.partial(collections.ChainMap(box).get, "FACTOR")),
    "locals": on_dict(lambda box: lambda: box and locals()["box"]["FACTOR"]),
}


@pytest.mark.parametrize("source", SOURCES)
def test_a_change_before_backward_does_not_reach_the_gradient(source, installed):
    read, write = SOURCES[source](installed)

    def loss(x):
        y = remat(lambda x: x * x * read())(x)
        write(5.0)
        return y

    assert (mx.grad(loss)(mx.array(1.0)).item(), read()) == (4, 5)


@pytest.mark.parametrize("source", SOURCES)
def test_a_change_between_steps_reaches_the_compiled_loss(source, installed):
    read, write = SOURCES[source](installed)
    step = make_train_step(scalar_model(w=mx.array(1.0)), lambda m: m.w * read(), SGD(0.0))
    assert [step().loss.item(), step().loss.item()] == [2, 2]
    write(5.0)
    assert step().loss.item() == 5


def test_a_reloaded_function_is_traced_again():
    def loss(model):
        return model.w * 2

    step = make_train_step(scalar_model(w=mx.array(1.0)), loss, SGD(0.0))
    step()
    loss.__code__ = (lambda model: model.w * 5).__code__
    assert step().loss.item() == 5


@pytest.mark.parametrize("cached", [functools.cache, functools.lru_cache(maxsize=4)])
def test_a_cache_that_a_trace_fills_holds_real_values(cached):
    def scenario(compile):
        base = mx.arange(3.0)

        @cached
        def table(rows):
            return {"noise": base[:rows] + mx.random.normal((rows,))}

        def loss(model, x):
            return (model.w * x * table(len(x))["noise"]).sum()

        step = make_train_step(scalar_model(w=mx.array(1.0)), loss, SGD(0.1), compile=compile)
        return [step(mx.ones(rows)).loss for rows in (2, 2, 3, 2, 3)], table(2), table(3)

    assert_unchanged_by(True, scenario, plain=False)


def test_a_failed_trace_leaves_no_placeholder_in_a_cache():
    base = mx.ones(2)
    table = functools.cache(lambda: base * 2)
    with pytest.raises(ZeroDivisionError):
        make_train_step(nn.Linear(1, 1), lambda _: table().sum() + 1 / 0, SGD(0.1))()
    assert table().tolist() == [2, 2]


def test_a_seeded_generator_and_an_opaque_clock_draw_no_warning():
    clock = opaque(lambda: time.time())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        y = remat(lambda x: clock() and x * np.random.default_rng(0).random())(mx.array(1.0))
    assert_close(y, np.random.default_rng(0).random())


@pytest.mark.parametrize("mark", ["object", "class", "list"])
def test_an_opaque_object_causes_no_trace(mark):
    class Notes:
        def __init__(self):
            self.items = []

    notes, tally = Notes(), Tally()
    opaque({"object": notes, "class": Notes, "list": notes.items}[mark])

    def loss(model):
        tally.tick()
        return model.w * (len(notes.items) >= 0)

    step = make_train_step(scalar_model(w=mx.array(1.0)), loss, SGD(0.0))
    for i in range(3):
        notes.items.append(i)
        step()
    assert (tally.read(), notes.items) == (1, [0, 1, 2])


def test_an_assert_under_pytest_leads_nowhere():
    def fn(x):
        assert x.ndim == 1
        return x

    assert len(snapshot_of_call(fn).entries) < 30


def test_spawned_generators_are_wound_back():
    def scenario(wrap):
        rng = np.random.default_rng(0)
        fn = wrap(lambda x: x * rng.spawn(1)[0].random())
        return mx.grad(fn)(mx.array(1.0)), fn(mx.array(1.0))

    assert_unchanged_by(remat, scenario)


def test_trainable_weights_cannot_be_made_opaque():
    with pytest.raises(ValueError, match="Linear has trainable weights"):
        opaque(nn.Linear(1, 1))
    frozen = nn.Linear(1, 1).freeze()
    assert len(snapshot_of_call(opaque(frozen)).arrays) == 1
