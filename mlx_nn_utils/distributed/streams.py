"""The stream that this library's collectives run on."""

import threading

import mlx.core as mx

_local = threading.local()


def communication_stream() -> mx.Stream | None:
    """Give a CPU stream that does no computing, or on CUDA leave the choice to the backend.

    All collectives share it: two streams on one connection would mix their messages. MLX never
    frees a stream, and ties it to the thread that made it.
    """
    if mx.default_device() == mx.gpu and not mx.metal.is_available():
        return None
    if not hasattr(_local, "stream"):
        _local.stream = mx.new_stream(mx.Device(mx.cpu))
    stream: mx.Stream = _local.stream
    return stream
