"""The errors that stop the harness with exit status 2."""


class HarnessError(Exception):
    """The comparison could not run. The message names the cause and the cure."""


class FieldError(HarnessError):
    """One field of a JSON file is wrong. The file's reader adds the file's name."""

    def __init__(self, field: str, cause: str) -> None:
        super().__init__(f"{field}: {cause}")
