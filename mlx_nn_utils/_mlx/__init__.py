"""Every reliance on what MLX does not document: handles, evaluation order, autodiff nodes, limits.

It knows arrays and nothing of modules or Python state. If MLX changes, look here first.
"""
