"""Judging trained weights on held-out rows. It holds one model at a time, within the budget."""

from .comparing import Evaluation, compare
from .scoring import score

__all__ = ["Evaluation", "compare", "score"]
