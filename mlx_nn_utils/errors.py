"""The base of the errors that a caller may word in its own way."""


class ErrorWithReason(Exception):
    """Its message is the class's ``wording`` around the ``reason``, which is the cause alone."""

    wording = "{}"

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return self.wording.format(self.reason)
