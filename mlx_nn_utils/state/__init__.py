"""Capturing the Python state that a function can reach, and putting it back."""
