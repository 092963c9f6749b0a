"""``finetune.train`` from Python."""

import gc
import json
import re
import signal
import threading
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import mlx.core as mx
import numpy as np
import pytest
from finetuning import adapters, metrics, ours, row
from support import active, assert_close

finetune = pytest.importorskip("mlx_nn_utils.finetune")
pytestmark = pytest.mark.slow

TRAIN, VALID = [row("text", i) for i in range(6)], [row("text", i) for i in range(6, 10)]


@pytest.fixture
def config(flags):
    sizes = {"batch_size": 2, "num_layers": 2, "iters": 5, "steps_per_eval": 2, "val_batches": 1}
    return finetune.Config(model=Path(flags[1]), data=".", learning_rate=1e-3, **sizes)


def test_rows_from_python_give_the_commands_adapters_and_print_nothing(config, flags, capsys):
    from datasets import Dataset

    expected = ours(*flags, folder="command")
    capsys.readouterr()
    for name, kind in {"list": list, "generator": iter, "dataset": Dataset.from_list}.items():
        run = finetune.train(config.replace(adapter_path=name), kind(TRAIN), kind(VALID))
        assert_close(adapters(name), expected, 0)
        assert run.metrics == metrics(name)
    assert capsys.readouterr() == ("", "")


def test_it_runs_in_a_thread(config):
    finetune.train(config.replace(adapter_path="main"))
    thread = threading.Thread(target=finetune.train, args=(config,))
    thread.start()
    thread.join()
    assert_close(adapters("adapters"), adapters("main"), 0)


def process_state():
    gc.collect()
    mx.set_memory_limit(limit := mx.set_memory_limit(1))
    handlers = list(map(signal.getsignal, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)))
    return limit, handlers, mx.random.state[0].tolist(), np.random.get_state()[1].tolist()


def test_it_leaves_nothing_behind(config):
    config = config.replace(memory_budget="1GB", fine_tune_type="full", mlx_lm_batches=True)
    before, memory = process_state(), active()
    run = finetune.train(config)
    run.evaluate()
    with pytest.raises(finetune.Error, match="--overwrite"):
        finetune.train(config)
    assert process_state() == before
    assert active() - memory < 4096


def test_the_config_is_frozen_and_checked(config):
    with pytest.raises(ValueError, match="frozen"):
        config.iters = 1
    with pytest.raises(finetune.Error, match="Did you mean iters"):
        finetune.Config(itrs=1)
    with pytest.raises(finetune.Error, match="batch_size cannot be 0"):
        config.replace(batch_size=0)
    with pytest.raises(finetune.Error, match="must be rows"):
        finetune.train(config, "train.jsonl")
    with pytest.raises(finetune.Error, match="row 2"):
        finetune.train(config, [TRAIN[0], {"txt": "a"}])


def test_an_opened_run_has_its_options_and_loads_as_in_mlx_lm(config):
    from mlx_lm import load

    config = config.replace(rank=2, epochs=1)
    assert finetune.train(config).config == config
    run, tokens = finetune.Run.open("adapters"), mx.array([[5, 6, 7]])
    assert run.config.as_json() == config.as_json()
    assert_close(run.load()[0](tokens), load(config.model, adapter_path="adapters")[0](tokens), 0)


def test_a_run_whose_folder_was_overwritten_says_so(config):
    old = finetune.train(config := config.replace(iters=1))
    finetune.train(config.replace(overwrite=True, lora_parameters={"scale": 2}))
    with pytest.raises(finetune.Error, match="has been replaced"):
        old.evaluate()


def test_a_model_on_the_hub_is_looked_up_once_for_its_tokenizer_and_once_whole(config, monkeypatch):
    asked = []
    folder = lambda name, **_: asked.append(name) or Path(config.model)  # noqa: E731
    monkeypatch.setattr("mlx_lm.utils.snapshot_download", folder)
    finetune.train(config.replace(model="someone/looked-up-once", iters=1)).evaluate()
    assert asked == ["someone/looked-up-once"] * 2


def test_all_who_watch_give_a_validation_one_number(config, flags, monkeypatch, capsys):

    from tensorboardX.proto.event_pb2 import Event

    logged = []
    wandb = SimpleNamespace(init=dict, log=lambda values, step: logged.append((step, values)))
    monkeypatch.setattr("mlx_lm.tuner.callbacks.wandb", wandb)
    ours(*flags, "--report-to", "wandb,tensorboard")
    in_file = [(line["iteration"], line["val_loss"]) for line in metrics() if "val_loss" in line]
    assert [iteration for iteration, _ in in_file] == [0, 2, 4, 5]
    printed = re.findall(r"Iter (\d+): val loss ([\d.]+)", capsys.readouterr().out)
    assert printed == [(str(iteration), f"{loss:.3f}") for iteration, loss in in_file]
    assert [(step, x["val_loss"]) for step, x in logged if "val_loss" in x] == in_file
    (file,) = Path("adapters/tensorboard").iterdir()
    records, scalars = file.read_bytes(), []
    while records:  # Each has its length, a checksum, its bytes and another checksum.
        size = int.from_bytes(records[:8], "little")
        event, records = Event.FromString(records[12 : 12 + size]), records[16 + size :]
        scalars += [
            (event.step, x.simple_value) for x in event.summary.value if x.tag == "val_loss"
        ]
    assert scalars == in_file


def test_each_save_draws_the_curves_so_far(config):
    points = []

    def look(event):
        if isinstance(event, finetune.events.Saved):
            curves = ElementTree.parse("adapters/metrics.svg").findall(".//{*}polyline")
            points.append([len(curve.get("points").split()) for curve in curves])

    run = finetune.train(config.replace(save_every=2, steps_per_report=1), callbacks=[look])
    assert points == [[2, 2], [4, 3], [5, 4]]
    times = [line["time"] for line in run.metrics]
    assert times == sorted(times)
    assert json.loads(Path("adapters/run/saved-run.json").read_text())["extra"]["format"] == 2


@pytest.mark.fused
def test_a_run_with_fused_kernels_gives_the_adapters_of_one_without(config):
    config = config.replace(num_layers=1, iters=2, max_seq_length=8, optimizer="sgd")
    finetune.train(config)
    mx.disable_compile()
    finetune.train(config.replace(adapter_path="plain"))
    assert_close(adapters("adapters"), adapters("plain"), 1e-4)
