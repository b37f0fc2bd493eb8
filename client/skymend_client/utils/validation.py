"""Range validation of numeric options."""

from functools import cache
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from skymend_common.utils.errors import InputError

_BOUND_NAMES = {"ge": "at least", "gt": "greater than", "le": "at most", "lt": "less than"}


def validate_range(option: str, value: float | None, **bounds: float) -> None:
    """Raise `InputError` if the `value` of `option` is NaN or outside `bounds` (pydantic's `ge`, `gt`, `le`, `lt`).

    None, an option that was not given, is valid.
    """
    if value is None:
        return
    try:
        _get_validator(**bounds).validate_python(value)
    except ValidationError:
        constraint = " and ".join(f"{_BOUND_NAMES[name]} {bound:g}" for name, bound in bounds.items())
        raise InputError(f"{option} must be {constraint}, got {value}", code="option_out_of_range") from None


@cache
def _get_validator(**bounds: Any) -> TypeAdapter[float]:
    return TypeAdapter(Annotated[float, Field(**bounds)])
