"""The train step and its parts.

It updates the user's model and optimizer, and is where this library evaluates.
"""
