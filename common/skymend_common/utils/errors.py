"""Errors that a user can correct. Each has a stable code and a one-line message with the cause and a hint."""


class SkymendError(Exception):
    """Base class of the errors that commands report without a traceback.

    `code` identifies the cause, such as `log_no_position`. Programs match on it, since messages may be reworded.
    """

    exit_code = 1

    def __init__(self, *args: object, code: str = "unspecified") -> None:
        super().__init__(*args)
        self.code = code


class InputError(SkymendError):
    """A file, directory or option is invalid."""

    exit_code = 2


class FleetError(SkymendError):
    """A connection, certificate, minimum count or secure aggregation failed."""

    exit_code = 3


class SetupError(SkymendError):
    """An extra, a backbone or a device is not available."""

    exit_code = 4
