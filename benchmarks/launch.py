"""Run a module as ``python -m`` does, and then write MLX's total peak into a file.

Usage: python -m benchmarks.launch FILE MODULE [WORD...]. It imports MLX alone, so that a peer's
Python can run it.
"""

import runpy
import sys
from pathlib import Path

import mlx.core as mx


def main() -> None:
    _, file, module, *words = sys.argv
    peaks, reset = [0], mx.reset_peak_memory

    def note_and_reset() -> None:  # A trainer that resets the peak must not hide an earlier one.
        peaks.append(mx.get_peak_memory())
        reset()

    mx.reset_peak_memory = note_and_reset
    sys.argv = [module, *words]
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    finally:
        Path(file).write_text(str(max(*peaks, mx.get_peak_memory())))


if __name__ == "__main__":
    main()
