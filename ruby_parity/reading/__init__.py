"""Reads and checks cases, or draws random ones, and lowers them to the runners' programs.

It touches only JSON files: it starts no process, and imports no other folder of the harness.
"""
