"""Random object graphs and random functions over them, against the plain call."""

import dataclasses
import random
import types

import mlx.core as mx
import pytest
from mlx.optimizers import SGD
from support import Tally, assert_unchanged_by, scalar_model

from mlx_nn_utils import make_train_step, remat


class Plain:
    def pick(self):
        return self.wanted


@dataclasses.dataclass(slots=True)
class Slots:
    wanted: object = None
    unread: object = None


class Watched(list):
    """Unread state, which notes in a way that no snapshot can undo if anything rewrites it."""

    rewrites = Tally()

    def clear(self):
        self.rewrites.tick()
        super().clear()


def holder(rng, child, unread):
    """Give an object around ``child``, code to read it from ``{}``, and code to assign it."""
    kind = rng.choice(["plain", "slots", "namespace", "class", "python module", "dict", "list"])
    if kind == "dict":
        return (
            {"wanted": child, "unread": unread},
            rng.choice(["{}['k']", "{}.get('k')"]),
            "{}['k']",
        )
    if kind == "list":
        return [child], rng.choice(["{}[0]", "next(iter({}))"]), "{}[-1]"
    node = {
        "plain": Plain,
        "slots": Slots,
        "namespace": types.SimpleNamespace,
        "class": lambda: type("Settings", (), {}),
        "python module": lambda: types.ModuleType("settings"),
    }[kind]()
    node.wanted, node.unread = child, unread
    reads = ["{}.wanted", "{}.wanted", "(lambda node: node.wanted)({})"]
    return node, rng.choice(reads + ["{}.pick()"] * (kind == "plain")), "{}.wanted"


class World:
    """Some roots, each a chain of holders that ends in a number or an array, and code over them."""

    def __init__(self, seed):
        rng = random.Random(seed)
        self.globals, self.unread, self.places = {"mx": mx, "tally": Tally()}, [], []
        lines = ["def fn(x):", "    tally.tick()"]
        for root in range(rng.randint(1, 4)):
            value = 1.5  # Each new number is another kernel to compile.
            node, read, place = mx.array(value) if rng.random() < 0.6 else value, "{}", "{}"
            # What has escaped gives up all its items, so only a constant path may skip a dict's.
            for _ in range(rng.randint(1, 4)):
                self.unread.append(Watched())
                node, outer_read, outer_place = holder(rng, node, self.unread[-1])
                read, place = read.format(outer_read), place.format(outer_place)
            read, place = (
                c.format(f"root{root}").replace("'k'", "'wanted'") for c in (read, place)
            )
            if not self.is_constant_path(read):
                self.drop_unread_items(node)
            self.globals[f"root{root}"] = node
            self.places.append(place)
            lines.append(f"    x = mx.sin(x * {read})")
            if rng.random() < 0.3 and "[-1]" not in place:
                lines.append(f"    {place} = {read} * 0.9")
                self.writes = True
        exec("\n".join([*lines, "    return x[0]"]), self.globals)
        self.fn = self.globals["fn"]

    writes = False

    @staticmethod
    def is_constant_path(read):
        return not any(part in read for part in ("lambda", "pick", "[0]", "iter"))

    def drop_unread_items(self, node):
        while not isinstance(node, (float, mx.array)):
            if isinstance(node, dict):
                del node["unread"]
            node = (
                node[0]
                if type(node) is list
                else node["wanted"]
                if type(node) is dict
                else node.wanted
            )

    def change_what_is_read(self):
        for place in self.places:
            exec(f"{place} = {place} + 0.25", self.globals)

    def change_what_is_unread(self):
        for unread in self.unread:
            unread.append(len(unread))

    def values(self):
        return [eval(place, self.globals) for place in self.places], list(map(list, self.unread))


@pytest.mark.parametrize("seed", range(60))
def test_remat_equals_the_plain_call(seed):
    def scenario(wrap):
        world = World(seed)

        def loss(x):
            y = wrap(world.fn)(x)
            world.change_what_is_read()
            world.change_what_is_unread()
            return y

        return mx.value_and_grad(loss)(mx.arange(3.0)), world.values()

    assert_unchanged_by(remat, scenario)
    assert Watched.rewrites.read() == 0


@pytest.mark.parametrize("seed", range(20))
def test_the_compiled_step_equals_the_plain_one(seed):
    def scenario(compile):
        world, model = World(seed), scalar_model(w=mx.arange(3.0))
        fn, losses = world.fn, []
        step = make_train_step(model, lambda m: fn(m.w), SGD(0.1), compile=compile)
        for _ in range(3):
            losses.append(step().loss)
            world.change_what_is_unread()
        assert world.writes or world.globals["tally"].read() == (1 if compile else 3)
        world.change_what_is_read()
        return losses, step().loss, model.w, world.values()

    assert_unchanged_by(True, scenario, plain=False)
    assert Watched.rewrites.read() == 0
