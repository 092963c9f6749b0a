"""The command line: ``python -m mlx_nn_utils``, or ``mlx-nn-utils``.

It only parses and prints, and is the only part that prints. Nothing imports it.
"""
