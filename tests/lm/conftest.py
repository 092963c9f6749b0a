import mlx.core as mx
import pytest


@pytest.fixture(autouse=True)
def _without_kernels(request):
    """Spare the C++ compiler each model's activations, except where compiling is the point."""
    if "compiled" in request.node.name:
        yield
        return
    mx.disable_compile()
    yield
    mx.enable_compile()
