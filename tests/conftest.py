import functools
import os

import mlx.core as mx
import pytest
from kernels import private_kernels
from scripts import SMOL_LM

from mlx_nn_utils import make_train_step

# On a GPU, products in TF32 would round differently for each shape. MLX reads this at first use.
os.environ["MLX_ENABLE_TF32"] = "0"


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"Tested on MLX {mx.__version__}, {mx.default_device()}.")


@pytest.fixture(autouse=True, scope="session")
def _private_kernels():
    with private_kernels():
        yield


@pytest.fixture(autouse=True)
def _seeded():
    mx.random.seed(0)


@pytest.fixture(scope="session")
def two_blocks(tmp_path_factory):
    """Give a model folder with the real weights of the first two blocks of SmolLM2."""
    utils = pytest.importorskip("mlx_lm.utils")
    try:
        model, tokenizer, config = utils.load(SMOL_LM, return_config=True)
    except OSError as error:
        pytest.skip(f"{SMOL_LM} cannot be downloaded: {error}")
    del model.model.layers[2:]
    model.set_dtype(mx.float32)
    folder = tmp_path_factory.mktemp("two_blocks")
    utils.save_model(folder, model)
    utils.save_config({**config, "num_hidden_layers": 2}, folder / "config.json")
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(params=[True, False], ids=["compiled", "eager"])
def make(request):
    return functools.partial(make_train_step, compile=request.param)
