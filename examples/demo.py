"""Teach SmolLM2-135M to answer as a ship's parrot, and set it beside the base. Run bin/demo."""

import argparse
import sys
from pathlib import Path

from mlx_nn_utils.commands.cli import main

from .smol_lm import SMOL_LM

DATA = Path(__file__).parent / "data"
FLAGS = (
    "--train --train-on replies --iters 24 --batch-size 2 --num-layers 16 --learning-rate 5e-5 "
    "--steps-per-report 6 --memory-budget 1GB --overwrite"
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the command.")
    parser.add_argument("--adapter-path", default="build/demo")
    own, others = parser.parse_known_args()
    folder = ["--adapter-path", own.adapter_path]
    flags = ["--model", SMOL_LM, "--data", str(DATA), *FLAGS.split(), *others]
    status = main(["lora", *folder, *flags])
    sys.exit(status or main(["eval", *folder]))
