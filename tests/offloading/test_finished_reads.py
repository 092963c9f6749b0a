"""No operation is queued on the default stream, a Mac's GPU, while its input is being read."""

import io
import json
import os
import re
import struct
from collections import defaultdict

import mlx.core as mx
import mlx.nn as nn
import pytest
from language_models import default_loss, padded_batch
from mlx.optimizers import SGD
from published import saved_as_published

from mlx_nn_utils import lm, make_eval_step, make_train_step, offload_inplace
from mlx_nn_utils.offloading.weights import as_float32

ROWS = 2**15


class Lookup(nn.Module):
    def __init__(self, is_called):
        super().__init__()
        self.is_called, self.table = is_called, nn.Embedding(ROWS, 1024)

    def __call__(self, x):
        return self.table(x) if self.is_called else self.table.weight[x]


@pytest.mark.parametrize("is_called", [True, False])
def test_queueing_waits_for_a_long_read(is_called, tmp_path):
    size, file = 4 * 1024 * ROWS, tmp_path / "model.safetensors"
    entry = {"dtype": "F32", "shape": [ROWS, 1024], "data_offsets": [0, size]}
    header = json.dumps({"table.weight": entry}).encode()
    file.write_bytes(struct.pack("<Q", len(header)) + header)
    os.truncate(file, 8 + len(header) + size)
    model = Lookup(is_called).load_weights(str(file)).freeze()
    last_row = offload_inplace(model, file)(mx.array([ROWS - 1]))
    with file.open("r+b", buffering=0) as opened:
        opened.seek(-4, os.SEEK_END)
        mx.async_eval(last_row)
        opened.write(b"\1\1\1\x41")  # A read that is still running has not come this far.
    assert not last_row.any()


def early_users(arrays):
    """Name the operations that use a read, other than behind a queue full of idle ones."""
    graph, inputs, idle = io.StringIO(), defaultdict(list), defaultdict(set)
    mx.export_to_dot(graph, arrays)
    names = dict(re.findall(r'(\d+) \[label ="(\w+)', graph.getvalue()))
    for source, target in re.findall(r"(\S+) -> (\S+)", graph.getvalue()):
        inputs[target].append(source)
    early = {node for node, name in names.items() if name == "Load"}
    for node, sources in inputs.items():  # Each comes after its inputs.
        if early.isdisjoint(sources):
            continue
        before = idle[node] = set().union(*(idle[x] for x in sources if x in early))
        if names.get(node) == "Depends":
            before.add(node)
        # What joins the reads to the barrier has a few inputs. The barrier has two, or many.
        if not (node in before and len(before) > 130 and 2 < len(sources) < 130):
            early.add(node)
    return {names[node] for node in early & names.keys()}


@pytest.fixture
def early(monkeypatch):
    """Collect those of all evaluations, but for the casts and stacks of the stream for reads."""
    pytest.importorskip("mlx_nn_utils.finetune")
    found = set()

    def spying(evaluate):
        def spy(*arrays):
            found.update(early_users(arrays))
            evaluate(*arrays)

        return spy

    for name in ("eval", "async_eval"):
        monkeypatch.setattr(mx, name, spying(getattr(mx, name)))
    yield
    assert found - {"AsType", "ExpandDims", "Concatenate", "Depends"} == {"Load"}


def with_dora(model):
    from mlx_lm.tuner.utils import linear_to_lora_layers

    settings = {"rank": 2, "scale": 2, "dropout": 0, "keys": ["self_attn.q_proj"]}
    linear_to_lora_layers(model.freeze(), -1, settings, True)
    return model.train()


@pytest.mark.parametrize(("kind", "is_dora_first"), [("tied", True), ("experts", False)])
def test_each_use_of_a_weight_on_disk(kind, is_dora_first, tmp_path, early):
    model, batch = saved_as_published(kind, tmp_path, True)().freeze(), padded_batch(5)
    if is_dora_first:
        offload_inplace(with_dora(model), tmp_path)
    else:
        with_dora(offload_inplace(model, tmp_path))
    mx.eval(model(batch[0]))
    mx.eval(nn.value_and_grad(model, default_loss)(model, *batch))
    loss = lm.make_loss(model, chunk_size=8)
    make_eval_step(model, loss)(*batch)
    step = make_train_step(model, loss, SGD(0.1), micro_batches=2, memory_budget=2**30)
    step(*batch)
    assert "a block ahead" in str(step.plan)
    step.save(tmp_path / "run")


def test_each_use_of_a_pretrained_weight(tmp_path, early):
    saved_as_published("experts", tmp_path, True)
    from mlx_nn_utils.finetune.model import pretrained

    model = with_dora(pretrained.load_lazily(str(tmp_path), False))
    mx.eval(model.trainable_parameters())
    pretrained.read_weights(model, str(tmp_path), "float32", False)


def test_sanitizing_and_casting_stay_off_the_default_stream(tmp_path, monkeypatch):
    pytest.importorskip("mlx_nn_utils.finetune")
    saved_as_published("experts", tmp_path, False)
    from mlx_nn_utils.finetune.model import pretrained

    streams = []

    def noting(operation):
        def noted(*args):
            streams.append(mx.default_stream(mx.default_device()))
            return operation(*args)

        return noted

    monkeypatch.setattr(mx, "stack", noting(mx.stack))
    model = offload_inplace(pretrained.load_lazily(str(tmp_path), False).freeze(), tmp_path)
    stacks = len(streams)
    monkeypatch.setattr(mx.array, "astype", noting(mx.array.astype))
    as_float32(model.model.norm.weight)
    assert 0 < stacks < len(streams)
    assert mx.default_stream(mx.default_device()) not in streams
