"""Reward functions: the built-in ones, finding the user's, and calling them as TRL does.

It knows texts and columns, and neither the model nor the loss.
"""

from .calling import Completed, Progress, Rewards, Scores

__all__ = ["Completed", "Progress", "Rewards", "Scores"]
