"""Fitting a job into one figure for all of MLX's memory: its dtype, disk, slices and chunks.

There is one chooser. Training on given targets measures its costs, and all else estimates them.
"""

from .choosing import Fit, budget_of
from .estimated import Forecast, estimate_training
from .inference import Inference, RowSizes, estimate_inference, fit_inference
from .measured import Training, fit_training
from .placements import Placement
from .sampled import estimate_sampling, fit_sampling

__all__ = [
    "Fit",
    "Forecast",
    "Inference",
    "Placement",
    "RowSizes",
    "Training",
    "budget_of",
    "estimate_inference",
    "estimate_sampling",
    "estimate_training",
    "fit_inference",
    "fit_sampling",
    "fit_training",
]
