"""Runs scripts as a user would, alone or under mlx.launch."""

import os
import socket
import subprocess
import sys
from pathlib import Path

from ranks import end

ROOT = Path(__file__).parents[1]
SMOL_LM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run(*arguments, cwd, ranks=1, status=0):
    """Run Python with these arguments, and give all that it printed."""
    command = [sys.executable, *map(str, arguments)]
    if ranks > 1:
        launcher = Path(sys.executable).with_name("mlx.launch")
        options = ["--backend", "ring", "-n", str(ranks), "-p", str(free_port())]
        # Ranks that share MLX's cache of CPU kernels can load one that is half written.
        command = [launcher, *options, "--env", "MLX_DISABLE_COMPILE=1", "--", *command]
    with subprocess.Popen(
        command,
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output = process.communicate(timeout=600)[0]
        finally:
            end(process)
    assert process.returncode == status, output
    assert "Traceback" not in output, output  # mlx.launch exits with 0 when its ranks fail.
    return output


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]
