"""Sharing MLX's compiled CPU kernels between processes that run at the same time.

MLX writes a kernel in place, so a process that shares its folder can load half a file.
"""

import os
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

SHARED = Path(os.environ.setdefault("MLX_TEST_KERNELS", tempfile.gettempdir()), "mlx-test-kernels")


@contextmanager
def private_kernels():
    """Give this process a folder with the finished kernels, and hand in new ones at the end."""
    SHARED.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TMPDIR"] = folder
        _link_kernels(SHARED, Path(folder, "mlx"))
        yield
        _link_kernels(Path(folder, "mlx"), SHARED)


def _link_kernels(source, target):
    for folder in source.glob("*/cpu"):
        twin = target / folder.relative_to(source)
        twin.mkdir(parents=True, exist_ok=True)
        for kernel in folder.glob("*.so"):
            with suppress(FileExistsError):
                os.link(kernel, twin / kernel.name)
