import abc
import copy

import mlx.core as mx
import mlx.nn as nn
from support import count_operations

from mlx_nn_utils import checkpoint_inplace
from mlx_nn_utils.modules.hooks import Level, hooked, set_hook


def test_higher_levels_run_outside_whatever_the_order_of_setting():
    module = nn.Identity()
    set_hook(module, Level.KEEP, lambda call, x: f"keep({call(x)})")
    with hooked([module], Level.RECOMPUTE, lambda call, x: f"recompute({call(x)})"):
        assert module("x") == "keep(recompute(x))"
    assert module("x") == "keep(x)"
    set_hook(module, Level.KEEP, None)
    assert (module("x"), type(module)) == ("x", nn.Identity)


def test_a_registry_of_subclasses_sees_no_new_class():
    registry = []

    class Registered(nn.Module, abc.ABC):
        def __init_subclass__(cls, *, key):
            registry.append(key)

    class Layer(Registered, key="layer"):
        def __call__(self, x):
            return 2 * x

    assert checkpoint_inplace(Layer())(mx.array(1.0)).item() == 2
    assert registry == ["layer"]


def test_a_copy_goes_through_the_modules_own_setstate():
    class Restored(nn.Identity):
        def __setstate__(self, state):
            vars(self).update(state, restored=True)

    assert copy.deepcopy(checkpoint_inplace(Restored())).restored


def test_quantizing_keeps_a_layer_checkpointed():
    model = nn.Sequential(checkpoint_inplace(nn.Linear(64, 64)), nn.Linear(64, 64))
    nn.quantize(model)
    assert all(isinstance(layer, nn.QuantizedLinear) for layer in model.layers)
    outputs = [layer(mx.ones(64)) for layer in model.layers]
    assert [count_operations(y, "CustomTransforms") > 0 for y in outputs] == [True, False]
