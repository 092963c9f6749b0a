"""Checks `mlx_nn_utils` against the Ruby gem `mlx`. Run it as `python -m ruby_parity`.

From the top: cli.py, judging/, running/, reading/. Each imports only from those below it.
cases/ and ledger.json are data.
"""
