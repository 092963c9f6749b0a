"""Measuring a computation's time, memory and error, and naming what it ran on."""

import gc
import platform
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any, NamedTuple

import mlx.core as mx

from .._mlx.limits import memory_limit
from ..trees import leaves


class Cost(NamedTuple):
    """The time to build and evaluate, in ms, and the peak above what was resident, in MiB."""

    time: float
    memory: float


def measure(build: Callable[[], Any], start: Callable[[], None] = lambda: None) -> Cost:
    """Evaluate what ``build`` gives. ``start`` is called just before, as to line up ranks."""
    gc.collect()
    start()
    mx.synchronize()
    mx.reset_peak_memory()
    resident, began = mx.get_active_memory(), time.perf_counter()
    mx.eval(build())
    elapsed = time.perf_counter() - began
    return Cost(elapsed * 1e3, max(mx.get_peak_memory() - resident, 1) / 2**20)


def least_memory(build: Callable[[], Any]) -> float:
    """Give the peak in MiB when no memory is to spare. See Note [Late frees]."""
    with memory_limit(1):
        return measure(build).memory


def relative_error(result: Any, reference: Any) -> float:
    """Give the norm of the difference over the reference's norm, summed over a tuple's parts."""
    if isinstance(reference, tuple):
        return sum(map(relative_error, result, reference))
    ours, theirs = ([x.astype(mx.float32) for x in leaves(t)] for t in (result, reference))
    difference = sum(float((a - b).square().sum()) for a, b in zip(ours, theirs, strict=True))
    return float((difference / sum(float(b.square().sum()) for b in theirs)) ** 0.5)


def describe_setting() -> str:
    """Name MLX's and Python's versions, the system and the default device."""
    device = mx.default_device()
    name = mx.device_info(device).get("device_name", platform.machine())
    backend = "CPU" if device == mx.cpu else "Metal" if mx.metal.is_available() else "CUDA"
    system = f"macOS {release}" if (release := platform.mac_ver()[0]) else platform.system()
    return (
        f"MLX {version('mlx')}, Python {platform.python_version()}, {system}. "
        f"Device: {backend} ({name})."
    )
