"""What a run trains for. Each objective has its rows, its batches and its loss.

The loop and the budget know only :class:`base.Objective`.
"""
