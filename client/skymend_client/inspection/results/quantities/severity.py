"""Name a measured defect's type, and rate its severity.

Roads follow chapter 1 of FHWA's Distress Identification Manual (FHWA-HRT-13-092), as far as an image allows.
"""

import math
from dataclasses import dataclass

from skymend_client.imaging.grades import compute_grade
from skymend_client.imaging.morphology import get_surface_type
from skymend_client.inspection.results.record import SEVERITIES, Defect, Measurement, Severity

ROAD_DAMAGE_TYPES = ("longitudinal crack", "transverse crack", "oblique crack", "alligator crack", "pothole", "repair")
DAMAGE_TYPES = {"road": ROAD_DAMAGE_TYPES, "roof": ("collapse", "roof damage"), "lawn": ("bare ground",)}
"""The built-in types by surface type. The last is the default, except on roads."""
_PATTERN_TYPES = {"network": "alligator crack", "hole": "pothole", "patch": "repair", "collapse": "collapse"}


@dataclass(frozen=True)
class SeverityConfig:
    """Each pair holds the values above which a defect is moderate, and high. None is tuned on data."""

    crack_widths_m: tuple[float, float] = (0.006, 0.019)
    """The manual's limits for longitudinal and transverse cracks."""
    min_random_cracking_fraction: float = 0.4
    """A crack with this fraction of its length in branches has adjacent random cracking, so is at least moderate."""
    min_complete_pattern_loops: int = 3
    """Alligator cracks that enclose this many pieces form a complete pattern, which is at least moderate."""
    pothole_diameters_m: tuple[float, float] = (0.2, 0.45)
    """The manual rates a pothole by its depth, which an image does not show."""
    damaged_fractions: tuple[float, float] = (0.10, 0.25)
    """Of a roof or a lawn. They are the two thresholds of the damage paper."""
    assumed_metres_per_pixel: float = 0.005
    """Without a position: about the finest ground sample distance of a survey, so sizes are rarely overstated."""
    max_axis_deviation_deg: float = 30
    """A crack within this angle of the road is longitudinal, and one within it of the normal is transverse."""


SEVERITY_CONFIG = SeverityConfig()


def get_damage_types(object_name: str) -> tuple[str, ...]:
    """Return the built-in types of damage to `object_name`. A user may give any other."""
    return DAMAGE_TYPES.get(get_surface_type(object_name), ("damage",))


def get_metres_per_unit(is_located: bool) -> float:
    """Return the size of one plane unit for thresholds. No quantity is ever reported with the assumed value."""
    return 1.0 if is_located else SEVERITY_CONFIG.assumed_metres_per_pixel


def name_damage_type(defect: Defect, measurement: Measurement, road_direction_deg: float | None = None) -> str:
    """Return the type of `defect`. `road_direction_deg`, from a centre line, overrides that of `measurement`."""
    if defect.reviewed_type:
        return defect.reviewed_type
    if road_direction_deg is None:
        road_direction_deg = measurement.road_direction_deg
    if defect.learned_type:
        return defect.learned_type
    if measurement.pattern in _PATTERN_TYPES:
        return _PATTERN_TYPES[measurement.pattern]
    if measurement.direction_deg is None:
        return "road damage" if get_surface_type(defect.object) == "road" else get_damage_types(defect.object)[-1]
    if road_direction_deg is None:
        return "crack"
    deviation_deg = abs((measurement.direction_deg - road_direction_deg + 90) % 180 - 90)
    if deviation_deg <= SEVERITY_CONFIG.max_axis_deviation_deg:
        return "longitudinal crack"
    return "transverse crack" if 90 - deviation_deg <= SEVERITY_CONFIG.max_axis_deviation_deg else "oblique crack"


def get_reviewed_severity(defect: Defect) -> Severity | None:
    """Return the severity that a user gave `defect`, directly or as a grade, which was the only scale of 0.2.0."""
    is_graded = defect.grade_reviewed or (
        defect.review != "unreviewed" and defect.grade != compute_grade(defect.damage_ratio)
    )
    return defect.reviewed_severity or (SEVERITIES[min(defect.grade, 3) - 1] if is_graded else None)


def rate_damaged_fraction(fraction: float) -> Severity:
    """Return the severity of a roof or a lawn of which `fraction` is damaged."""
    return SEVERITIES[_count_exceeded(fraction, SEVERITY_CONFIG.damaged_fractions)]


def rate_road_distress(defect: Defect, measurement: Measurement, damage_type: str) -> Severity:
    """Return the severity of the road `defect`, which has `measurement` and `damage_type`."""
    config = SEVERITY_CONFIG
    metres_per_unit = get_metres_per_unit(defect.located)
    if damage_type == "repair" or not defect.outlined:  # Distress within a patch is listed separately.
        return "low"
    if damage_type == "pothole":
        diameter_m = 2 * (defect.outline.area / math.pi) ** 0.5 * metres_per_unit
        return SEVERITIES[_count_exceeded(diameter_m, config.pothole_diameters_m)]
    if measurement.centre_line is None and damage_type != "alligator crack":
        return rate_damaged_fraction(defect.damage_ratio)
    level = _count_exceeded((measurement.width or measurement.min_width) * metres_per_unit, config.crack_widths_m)
    if damage_type == "alligator crack":
        # Wide cracks stand for spalling, which makes a complete pattern high.
        is_complete = measurement.loop_count >= config.min_complete_pattern_loops or measurement.centre_line is None
        return SEVERITIES[max(level, 1) if is_complete else min(level, 1)]
    has_random_cracking = measurement.branch_fraction >= config.min_random_cracking_fraction
    return SEVERITIES[max(level, has_random_cracking)]


def _count_exceeded(value: float, limits: tuple[float, float]) -> int:
    return sum(value > limit for limit in limits)
