"""How much of the observed ground got a damage verdict, and why the rest did not."""

import math
from collections.abc import Collection
from enum import Enum

from skymend_common.model.labels import UNKNOWN

NON_SURFACE_OBJECTS = ("other", UNKNOWN)


class UnassessedReason(Enum):
    """Why an object's ground got no damage verdict. The values are shown in the report."""

    UNKNOWN_OBJECT = "The model does not recognise it"
    NOT_INSPECTED = "It is not a surface that is inspected"
    NO_DAMAGE_LABELS = "The model was trained on no damage of it"
    UNSUPPORTED_VIEW = "The model cannot judge it at this scale, or it is unlike the training images"


def get_unassessed_reason(object_name: str, assessable_objects: Collection[str] | None) -> UnassessedReason:
    """Return why ground of `object_name` has no verdict. `assessable_objects` is None if every surface can get one."""
    if object_name == UNKNOWN:
        return UnassessedReason.UNKNOWN_OBJECT
    if object_name in NON_SURFACE_OBJECTS:
        return UnassessedReason.NOT_INSPECTED
    if assessable_objects is not None and object_name not in assessable_objects:
        return UnassessedReason.NO_DAMAGE_LABELS
    return UnassessedReason.UNSUPPORTED_VIEW


def format_assessed_fraction(fraction: float) -> str:
    """Return `fraction` as a percentage, rounded down so that it reads 100% only if it is, and 0% likewise."""
    if 0 < fraction < 0.001:
        return "under 0.1%"
    per_mille = math.floor(round(1000 * fraction, 6))
    return f"{per_mille / 10:g}%" if per_mille < 100 else f"{per_mille // 10}%"


def describe_assessed_fraction(fraction: float | None) -> str:
    """Return the sentence that qualifies a repair list, of whose observed ground `fraction` got a verdict."""
    if not fraction:
        return "Not assessed: none of the ground seen got a damage verdict."
    remainder = "" if fraction == 1 else " The rest was not assessed."
    return f"Assessed: {format_assessed_fraction(fraction)} of the ground seen got a damage verdict.{remainder}"
