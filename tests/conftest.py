import mlx.core as mx
import pytest


@pytest.fixture(autouse=True)
def _seeded():
    mx.random.seed(0)
