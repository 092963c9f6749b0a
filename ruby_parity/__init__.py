"""Checks `mlx_nn_utils` against the Ruby gem `mlx`. Run it as `python -m ruby_parity`."""
