"""The model of a run: its files, its shapes, its adapters and its vocabulary.

It reads the base model and trained weights, and writes nothing.
"""
