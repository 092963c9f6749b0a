"""Executes cases in Python. runner.rb is its twin."""

import importlib
import json
import os
import platform
import sys
import time
import traceback
from collections import Counter
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn.layers.base import Module

from ruby_parity.running.runners import words


def evaluate(node: Any, scope: dict[str, Any]) -> Any:
    """Evaluates one node from `ruby_parity.reading.program`."""
    match node:
        case ["constant", value]:
            return value
        case ["variable", name]:
            return scope[name]
        case ["word", kind, name]:
            return words.look_up(kind, name)
        case ["array", dtype, shape, data]:
            return _array(dtype, shape, data)
        case ["dict", items]:
            return {key: evaluate(item, scope) for key, item in items.items()}
        case ["let", items, body]:
            for name, item in items.items():
                scope = {**scope, name: evaluate(item, scope)}
            return evaluate(body, scope)
        case ["fn", label, parameters, body]:
            return _function(label, parameters, body, scope)
        case ["call", callee, args, kwargs]:
            fn = evaluate(callee, scope)
            return fn(*[evaluate(arg, scope) for arg in args], **evaluate(["dict", kwargs], scope))
    raise ValueError(f"unknown node {node!r}")


def _function(label: str, parameters: list[str], body: Any, scope: dict[str, Any]) -> Any:
    def function(*args: Any, **kwargs: Any) -> Any:
        if sorted(parameters[len(args) :]) != sorted(kwargs) or len(args) > len(parameters):
            raise TypeError(f"{label} takes {parameters}")
        words.CALLS.put(label)
        return evaluate(body, {**scope, **dict(zip(parameters, args, strict=False)), **kwargs})

    return function


def _array(dtype_name: str, shape: list[int], data: str) -> mx.array:
    dtype = words.look_up("dtype", dtype_name)
    if not data:
        return mx.zeros(shape, dtype)
    flat = mx.view(mx.array(list(bytes.fromhex(data)), mx.uint8), dtype)
    array = mx.broadcast_to(flat.reshape([]), shape) if flat.size == 1 else flat.reshape(shape)
    mx.eval(array)
    return array


def _encode(value: Any) -> Any:
    if isinstance(value, mx.array):
        flat = mx.contiguous(value.reshape(-1))
        data = np.array(mx.view(flat, mx.uint8)).tobytes() if value.size else b""
        return f"{words.dtype_name(value)}[{','.join(map(str, value.shape))}] {data.hex()}"
    if isinstance(value, Module):
        return "<object>"
    if isinstance(value, dict):
        return {key: _encode(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_encode(item) for item in value]
    if isinstance(value, str):
        return f"'{value}'"
    return value if value is None or isinstance(value, int | float) else "<object>"


def _answer(request: dict[str, Any]) -> dict[str, Any]:
    mx.random.seed(request["seed"])
    try:
        reply = {"result": _encode(words.evaluate(evaluate(request["program"], {})))}
    except Exception as error:
        kind = "own" if type(error) is words.CaseError else "other"
        reply = {"error": kind, "message": traceback.format_exc(limit=-3)}
    calls = Counter(sorted(words.drain(words.CALLS)))
    return {**reply, "calls": calls, "averages": words.drain(words.AVERAGES)}


def _start(device: str, library: str, ranks: int) -> dict[str, Any]:
    words.use(importlib.import_module(library))
    mx.disable_compile()  # The gem's layers are not compiled, and the CPU would need a compiler.
    on_metal = device == "gpu" and mx.metal.is_available()
    mx.set_default_device(mx.Device(mx.gpu if on_metal else mx.cpu))
    return {
        "python": platform.python_version(),
        "mlx": version("mlx"),
        "device": "metal" if mx.default_device().type == mx.gpu else "cpu",
        "ranks": mx.distributed.init().size() if ranks > 1 else 1,
    }


def main(library: str, mailbox: str, device: str, ranks: str, harness: str) -> None:
    """Answers requests until the harness ends it, or is gone."""
    rank = os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ.get("MLX_RANK", "0")
    reply, number = _start(device, library, int(ranks)), 0
    while True:
        draft = Path(mailbox, f"{rank}.draft")
        draft.write_text(json.dumps(reply))
        draft.replace(Path(mailbox, f"{number}.{rank}.reply"))
        number += 1
        request = Path(mailbox, f"{number}.{rank}.request")
        while not request.exists():
            os.kill(int(harness), 0)  # Sends nothing, but raises if the harness was killed.
            time.sleep(0.002)
        reply = _answer(json.loads(request.read_text()))


if __name__ == "__main__":
    main(*sys.argv[1:])
