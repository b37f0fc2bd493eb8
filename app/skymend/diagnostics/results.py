"""The results of diagnostic checks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from skymend_common.utils.errors import SkymendError


class Note(str):
    """A check result that is informative, and is not a failure."""


@dataclass(frozen=True)
class Check:
    """The result of one diagnostic check."""

    name: str
    state: Literal["ok", "note", "failed"]
    detail: str
    """One line. For a failure, it gives the cause and a hint."""
    exit_code: int = 0

    @classmethod
    def from_function(cls, name: str, check_function: Callable[[], str]) -> "Check":
        """Call `check_function`, and convert its return value or its error into a result."""
        try:
            detail = check_function()
        except SkymendError as error:
            return cls(name, "failed", str(error), error.exit_code)
        except OSError as error:
            cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
            return cls(name, "failed", f"{cause}: restore it, or run this as the user who owns it", 1)
        return cls(name, "note" if isinstance(detail, Note) else "ok", str(detail))


@dataclass(frozen=True)
class Checkup:
    """The results of `doctor`, in the order in which the checks ran."""

    checks: tuple[Check, ...]

    @property
    def failed(self) -> list[Check]:
        """The checks that failed."""
        return [check for check in self.checks if check.state == "failed"]

    @property
    def ok(self) -> bool:
        """Whether no check failed."""
        return not self.failed
