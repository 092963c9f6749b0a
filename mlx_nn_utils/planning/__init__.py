"""Measuring a model's blocks, and choosing how to run each within a budget.

It evaluates one block at a time, and leaves all state as it was.
"""
