"""The command line: ``python -m mlx_nn_utils``, or ``mlx-nn-utils``.

It uses the library as a user would, and is the only part that prints. Nothing imports it.
"""
