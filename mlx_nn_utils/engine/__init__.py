"""Exact recomputation: a region records one call, and a tape connects regions to MLX's graph.

It knows no model and no policy, and exports nothing: ``recompute`` and ``chunking`` are its faces.
"""
