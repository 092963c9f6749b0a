"""Why a checkpoint cannot be loaded. Each error has its ``reason`` as a field."""

from ...errors import ErrorWithReason


class NoCheckpointError(ErrorWithReason, FileNotFoundError):
    """The folder holds no checkpoint."""

    wording = "[load] {}"


class LoadError(ErrorWithReason, ValueError):
    """The checkpoint is damaged, too new, or from another model or optimizer."""

    wording = "[load] {}"


class OtherBaseError(LoadError):
    """The checkpoint was trained beside other frozen weights, of which ``weight`` names one."""

    def __init__(self, reason: str, weight: str = "") -> None:
        super().__init__(reason)
        self.weight = weight
