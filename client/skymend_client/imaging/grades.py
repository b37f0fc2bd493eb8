"""The damage paper's measures of a mask: the damage ratio, its grade and threshold rule, and the greening rate."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from skymend_client.imaging.morphology import get_surface_type, segment_vegetation
from skymend_common.utils.errors import InputError

GRADE_NAMES = {1: "slight", 2: "moderate", 3: "heavy", 4: "severe"}
PAPER_THRESHOLDS = {"roof": 0.10, "road": 0.25, "lawn": 0.25, "other": 0.25}


def compute_damage_ratio(mask: np.ndarray) -> float:
    """Return the fraction of `mask` that is true."""
    return int(np.count_nonzero(mask)) / mask.size


def compute_grade(ratio: float) -> int:
    """Return 1 for a `ratio` below 0.25, 2 below 0.5, 3 below 0.75, and otherwise 4."""
    return min(int(ratio * 4), 3) + 1


def compute_greening_rate(image: np.ndarray) -> float:
    """Return the fraction of the RGB `image` that vegetation covers."""
    return compute_damage_ratio(segment_vegetation(image))


@dataclass(frozen=True)
class RatioRule:
    """The damage paper's rule: an object is damaged if its damage ratio reaches a threshold."""

    thresholds: Mapping[str, float] = field(default_factory=dict)
    """Thresholds by object name or surface type, in lower case. The paper's values are the defaults."""

    @classmethod
    def parse(cls, settings: Iterable[str]) -> "RatioRule":
        """Parse `settings` such as "roof=0.05" or "road=15%"."""
        thresholds = {}
        for setting in settings:
            name, _, text = (part.strip() for part in setting.rpartition("="))
            try:
                value = float(text.removesuffix("%").replace(",", ".")) / (100 if text.endswith("%") else 1)
            except ValueError:
                value = -1
            if not name or not 0 < value <= 1:
                raise InputError(
                    "a threshold must be an object name and a fraction in (0, 1], as in roof=0.1 or roof=10%, "
                    f"got {setting!r}",
                    code="threshold_invalid",
                )
            thresholds[name.casefold()] = value
        return cls(thresholds)

    def check(self, objects: Iterable[str]) -> None:
        """Raise `InputError` for a threshold that applies to none of `objects`, since it would have no effect."""
        names = sorted({name for label in objects for name in (label.casefold(), get_surface_type(label))})
        if unknown_name := next((name for name in self.thresholds if name not in names), None):
            raise InputError(
                f"the model has no object {unknown_name!r} to set a threshold for: choose from {', '.join(names)}",
                code="threshold_unknown_object",
            )

    def threshold(self, object_name: str) -> float:
        """Return the threshold of `object_name`, or else that of its surface type."""
        thresholds = {**PAPER_THRESHOLDS, **self.thresholds}
        return thresholds.get(object_name.casefold(), thresholds[get_surface_type(object_name)])

    def damaged(self, object_name: str, ratio: float) -> bool:
        """Return whether the damage `ratio` reaches the threshold of `object_name`."""
        return ratio >= self.threshold(object_name)
