"""Plants the fault named in PLANTED_FAULT, in every Python that has this folder on its path."""

import os

if fault := os.environ.get("PLANTED_FAULT"):
    import mlx.core as mx
    from mlx.utils import tree_map

    import mlx_nn_utils

    average = mlx_nn_utils.average_gradients

    def moved_boundary(*args, all_reduce_size, **kwargs):
        return average(*args, all_reduce_size=all_reduce_size + 1, **kwargs)

    def no_division(gradients, group):
        return tree_map(lambda mean: mean * group.size(), average(gradients, group))

    def no_shortcut_for_one_rank(gradients):
        return tree_map(lambda leaf: leaf / 1, gradients)

    def no_shortcut_for_no_parameters(model, fn):
        transformed = mx.value_and_grad(lambda params, *args: (model.update(params), fn(*args))[1])
        return lambda *args: transformed(model.trainable_parameters(), *args)

    def no_recomputation(module, fn):
        return fn

    def crash(tree):
        os.write(2, b"the last words of the runner\n")
        os._exit(9)

    name, replacement = fault.split("=")
    setattr(mlx_nn_utils, name, globals()[replacement])
