"""Working on one ``nn.Module``: hooks, repeated blocks, swapped parameters and tied weights.

It changes the instance that it is given, and never a class.
"""
