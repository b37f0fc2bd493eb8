"""The exceptions that a caller can catch."""

from skymend_common.utils.errors import FleetError, InputError, SetupError, SkymendError

__all__ = ["FleetError", "InputError", "SetupError", "SkymendError"]
