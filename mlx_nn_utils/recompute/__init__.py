"""Exact recomputation."""
