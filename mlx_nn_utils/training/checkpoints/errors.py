"""Why a checkpoint cannot be loaded. Each error has its ``reason`` as a field."""


class _WithReason(Exception):
    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"[load] {self.reason}"


class NoCheckpointError(_WithReason, FileNotFoundError):
    """The folder holds no checkpoint."""


class LoadError(_WithReason, ValueError):
    """The checkpoint is damaged, too new, or from another model or optimizer."""


class OtherBaseError(LoadError):
    """The checkpoint was trained beside other frozen weights, of which ``weight`` names one."""

    def __init__(self, reason: str, weight: str = "") -> None:
        super().__init__(reason)
        self.weight = weight
