"""The command that takes the place of ``mlx_lm.lora``.

It is the only part of the library that imports mlx-lm, and only when it runs.
"""
