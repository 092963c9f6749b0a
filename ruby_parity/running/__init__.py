"""Gets a side's outcomes for a case: from runner processes, or from the gem's recordings.

It may import reading/. Only this folder starts processes, and only its runners/ load MLX.
"""
