"""Thresholds for cleaning tracks and splitting them into flights."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CleaningConfig:
    """Outlier thresholds for fixes, timestamps and heights.

    They have no tuning set, and are checked on the 75 real logs of docs/benchmarks/waypoints.md.
    """

    position_slack_m: float = 25.0
    """Steps up to this length are never outliers, because old subtitles round positions to 11 m."""
    speed_bound_range_m_s: tuple[float, float] = (35.0, 150.0)
    """Clips the speed bound that is estimated from the log."""
    max_glitch_runs: int = 50
    """Number of runs of fixes to search for the end of a GPS glitch."""
    max_glitch_s: float = 30.0
    min_clock_jump_s: float = 5.0
    """A larger backward step of the clock is a restart, or an outlier if the next step reverses it."""
    min_height_spike_m: float = 50.0


@dataclass(frozen=True)
class SegmentationConfig:
    """Thresholds that separate flights.

    They have no tuning set, and are checked on the 75 real logs of docs/benchmarks/waypoints.md.
    """

    ground_height_m: float = 2.0
    """Heights within this of zero may be on the ground, because barometers drift by about this much per flight."""
    max_log_gap_s: float = 120.0
    max_untimed_step_m: float = 5000.0
    min_jump_m: float = 100.0
    home_radius_m: float = 30.0
    min_extent_m: float = 10.0


CLEANING = CleaningConfig()
SEGMENTATION = SegmentationConfig()
