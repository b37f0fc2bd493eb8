"""The thresholds of asset detection, assignment and scoring."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from skymend_client.inspection.results.record import AssetKind

ASSET_KINDS: dict[str, AssetKind] = {"roof": "building", "road": "road section", "lawn": "lawn"}
"""By surface type."""


@dataclass(frozen=True)
class AssetConfig:
    """Chosen by viewing the assets of `village` and `survey`."""

    tolerance_m: float = 3.0
    """A defect that overlaps no asset belongs to the nearest within this distance, which allows for GPS error."""
    road_tolerance_m: float = 6.0
    """The same for an imported road, whose width is an estimate."""
    min_overlap_ratios: Mapping[str, float] = field(
        default_factory=lambda: {"building": 0.6, "road section": 0.0, "lawn": 0.0}
    )
    """A defect is shared with each asset that holds at least this ratio of its largest overlap."""

    section_length_m: float = 50.0
    section_length_frames: float = 2.0
    """Without a position, a section's length in sides of a frame."""
    min_areas_m2: Mapping[str, float] = field(
        default_factory=lambda: {"building": 12.0, "road section": 20.0, "lawn": 20.0}
    )
    min_cell_count: int = 6
    """A smaller region of cells is an asset only if it holds a defect."""
    min_duplicate_overlap: float = 0.2
    """Two tracked roofs are one building if their convex hulls overlap by this fraction of the smaller."""
    max_fragment_sightings: int = 2
    max_fragment_ratio: float = 0.35
    """An intact roof that is so rarely seen, and so much smaller than one beside it, is a part of that one."""
    building_margin_m: float = 2.5
    """Roof cells within this distance of a tracked roof are its parallax fringe."""
    min_building_compactness: float = 0.18
    """An untracked roof fills this fraction of its bounding circle, as one does that is 7 times as long as wide."""

    min_kind_fraction: float = 0.7
    """An imported polygon of no stated kind is a building, unless this fraction of it is road or lawn."""
    default_road_width_m: float = 7.0
    max_road_half_width_m: float = 12.0
    max_import_distance_m: float = 500.0
    """Imported assets that are farther from the ground seen get no row."""

    crack_strip_m: float = 0.6
    """A crack affects a strip this wide: the manual counts cracks within 0.3 m as adjacent."""
    severity_weights: Mapping[str, float] = field(default_factory=lambda: {"low": 0.5, "moderate": 1.0, "high": 2.0})
    unoutlined_fraction: float = 0.01
    """The fraction of a tile that counts as damaged where it was classified so, but has no mask."""
    min_scored_fraction: float = 0.5
    """An asset without defects gets a condition only if this fraction of it was assessed."""


ASSET_CONFIG = AssetConfig()
