import collections
import random

import mlx.core as mx
import mlx.nn as nn
import pytest

from mlx_nn_utils import merge, partition, trees

Pair = collections.namedtuple("Pair", "left right")
ODD = {"01": (1, []), "a.b": Pair(2, {}), 3: collections.OrderedDict(z=3, y=[None, 4]), "end": {}}


def random_tree(rng, depth=4):
    if depth == 0 or rng.random() < 0.2:
        return rng.choice([None, *range(9)])
    children = [random_tree(rng, depth - 1) for _ in range(rng.randrange(4))]
    keys = rng.sample(["0", "01", "a.b", "", 7], len(children))
    return rng.choice([children, tuple(children), dict(zip(keys, children, strict=True))])


def test_rebuilding_keeps_types_keys_and_empty_children():
    assert trees.leaves(ODD) == [1, 2, 3, None, 4]
    assert repr(trees.with_leaves(ODD, trees.leaves(ODD))) == repr(ODD)


@pytest.mark.parametrize("seed", range(30))
def test_merge_inverts_partition(seed):
    tree = random_tree(random.Random(seed))
    odd, even = partition(tree, lambda leaf: leaf % 2)
    assert all(leaf is None or leaf % 2 == 1 for leaf in trees.leaves(odd))
    assert all(leaf is None or leaf % 2 == 0 for leaf in trees.leaves(even))
    assert repr(merge(odd, even)) == repr(merge(even, odd)) == repr(tree)


def test_partition_by_path_and_by_builtin():
    params = nn.Sequential(nn.Linear(2, 2), nn.ReLU()).parameters()
    biases, rest = partition(params, lambda path, _: path == "layers.0.bias")
    assert biases["layers"][0]["bias"] is params["layers"][0]["bias"]
    assert (biases["layers"][0]["weight"], rest["layers"][0]["bias"]) == (None, None)
    assert partition([0, 1], bool) == ([None, 1], [0, None])


def test_merge_keeps_the_first_key_order():
    assert list(merge({"b": 1, "a": None}, {"a": 2, "b": None}).items()) == [("b", 1), ("a", 2)]


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"a": [mx.ones(2)]}, {"a": [mx.ones(2)]}, "Both trees hold a leaf at a.0"),
        ([1], [None, 2], "the root is a list of length 1 in one and a list of length 2"),
        ({"a": 1}, {"b": None}, r"keys \['a'\] in one"),
        ({"a": [1]}, {"a": None}, "a is a list of length 1 in one and a leaf"),
        ([1], (None,), "a tuple of length 1"),
    ],
)
def test_merge_rejects_trees_that_do_not_fit(first, second, message):
    with pytest.raises(ValueError, match=message):
        merge(first, second)


def test_partition_refuses_a_module():
    with pytest.raises(TypeError, match=r"parameters\(\)"):
        partition(nn.Linear(2, 2), bool)
