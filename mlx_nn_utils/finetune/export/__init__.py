"""From a run to the model that is shipped: merged and checked, or as an adapter for PEFT.

It reads a run and its base model a block at a time, and writes only at the place that it is given.
"""

from .exporting import FORMATS, Exported, export

__all__ = ["FORMATS", "Exported", "export"]
