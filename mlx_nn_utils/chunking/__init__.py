"""Heads that are too large to hold whole: chunked losses, cut points and their reductions.

Each is a thin layer on the engine, and evaluates nothing.
"""
