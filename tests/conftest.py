import functools
import gc
import json
import os
import shutil

import mlx.core as mx
import pytest
from finetuning import SIZES, write_data
from kernels import fuse, private_kernels
from scripts import ROOT, SMOL_LM

from mlx_nn_utils import make_train_step

# On a GPU, products in TF32 would round differently for each shape. MLX reads this at first use.
os.environ["MLX_ENABLE_TF32"] = "0"


def pytest_addoption(parser):
    parser.addoption(
        "--exhaustive", action="store_true", help="add the long sweeps, and always fuse"
    )


def pytest_collection_modifyitems(config, items):
    if not config.getoption("exhaustive"):
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"Tested on MLX {mx.__version__}, {mx.default_device()}.")


@pytest.fixture(autouse=True, scope="session")
def _private_kernels():
    fuse(False)
    with private_kernels():
        yield


@pytest.fixture(autouse=True, scope="session")
def _private_state(tmp_path_factory):
    """Runs record their reward functions there."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """Measuring memory collects garbage often. Spare it the objects of all imported modules."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _compile_mode(request):
    fuse(request.config.getoption("exhaustive") or request.node.get_closest_marker("fused"))


@pytest.fixture(autouse=True)
def _seeded():
    mx.random.seed(0)


@pytest.fixture(scope="session")
def smol_lm():
    """Give the folder of SmolLM2-135M. In CI, a failed download is a failure."""
    pytest.importorskip("mlx_lm")
    from examples.smol_lm import download

    try:
        return download()
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"{SMOL_LM} cannot be downloaded: {error}")


@pytest.fixture(scope="session")
def two_blocks(smol_lm, tmp_path_factory):
    """Give a model folder with the real weights of the first two blocks of SmolLM2."""
    utils = pytest.importorskip("mlx_lm.utils")
    model, tokenizer, config = utils.load(smol_lm, return_config=True)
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


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """Give a function that gives the folder of a small random Llama."""
    pytest.importorskip("mlx_nn_utils.finetune")
    from mlx_lm import utils
    from mlx_lm.models import llama

    @functools.cache
    def folder_of(dtype="float32", seed=0):
        folder = tmp_path_factory.mktemp("small")
        shutil.copytree(ROOT / "tests/stored/tiny-model", folder, dirs_exist_ok=True)
        config = json.loads((folder / "config.json").read_text()) | SIZES
        mx.random.seed(seed)
        model = llama.Model(llama.ModelArgs.from_dict(config))
        model.set_dtype(getattr(mx, dtype))
        utils.save_model(folder, model)
        utils.save_config(config, folder / "config.json")
        return str(folder)

    return folder_of


@pytest.fixture
def flags(small, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_data()
    text = "--data . --train --batch-size 2 --num-layers 2 --iters 5 --steps-per-eval 2"
    return ["--model", small(), *text.split(), "--val-batches", "1", "--learning-rate", "1e-3"]
