"""Recomputing functions, modules, loops and stacks of layers.

Each is a thin layer on the engine, and evaluates nothing. Users' pickles name these files.
"""
