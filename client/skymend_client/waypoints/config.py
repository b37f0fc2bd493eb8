"""Thresholds and hyperparameters of the waypoint pipeline.

"The development flights" are the generated flights with seeds below 200, and the real AMOVFLY and UBC flights of
docs/benchmarks/waypoints.md. Lengths in points refer to resampled flights, whose points are half a cell apart.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class AutoencoderConfig:
    """The patch autoencoder. Tuned on the development flights."""

    patch_radius_cells: tuple[int, int, int] = (2, 2, 1)
    """Cells on each side of the centre: east, north, up."""
    latent_size: int = 12
    sample_count: int = 6000
    step_count: int = 300
    batch_size: int = 128
    learning_rate: float = 0.02
    empty_logit: float = -5.0
    """The output logit of every cell for an empty input patch."""
    inlier_threshold: float = 0.2
    min_inlier_fraction_3d: float = 0.7
    """At or below this inlier fraction, a reconstruction without heights is also tried."""
    min_inlier_ratio_2d: float = 1.3
    """The reconstruction without heights is used if it has more than this many times as many inliers."""


@dataclass(frozen=True)
class AlignmentConfig:
    """Sequence alignment of a flight to a line. A perfect match scores 1. Tuned on the development flights."""

    stride: int = 2
    """Every `stride`-th point is aligned, and `refine_matches` restores the full resolution."""
    stretch_cost: float = 0.4
    gap_cost: float = 3.0
    min_extra_chain_score: float = 10.0
    """For each chain after the first, such as the rest of a loop that the flight entered elsewhere."""
    max_index_step: int = 10
    """A larger step between consecutive matches is a discontinuity."""
    smoothing_sigma_points: int = 4


@dataclass(frozen=True)
class ConsensusConfig:
    """Estimation of the common route. Tuned on the development flights."""

    reference_count: int = 3
    """Number of flights to try as the reference."""
    search_radius_cells: float = 2.5
    """The maximum distance between two fixes of the same position."""
    min_run_points: int = 6
    """Flights that match for fewer points have only crossed."""
    min_omission_m: float = 200.0
    """A longer segment that two flights have in common is part of the route, even if the others omit it."""
    cut_margins_points: tuple[int, ...] = (30, 12, 7)
    """The maximum margin around an outlier segment, per iteration. Small margins help if every flight has errors."""
    turn_cost: float = 6.0
    """A turn of one radian costs as much as this many points that only one flight flew."""
    max_parallel_angle_deg: float = 15.0
    same_lane_cells: float = 0.4
    """Visits to a cell that are at most this far apart give one candidate."""


@dataclass(frozen=True)
class AveragingConfig:
    """Averaging of the aligned flights. Tuned on the development flights."""

    same_level_m: float = 2.5
    max_interpolated_gap_m: float = 200.0
    level_jump_cost: float = 1e4
    climb_cost: float = 10.0
    corner_radius_points: int = 3
    min_corner_sharpness: float = 0.4


@dataclass(frozen=True)
class BaselineConfig:
    """The comparison methods. `dense_threshold` is the paper's. The other values have no tuning set."""

    dense_threshold: float = 0.8
    dense_learning_rate: float = 0.01
    lloyd_iterations: int = 30


@dataclass(frozen=True)
class FlightModelConfig:
    """Assumed multirotor performance, for what the logs do not show. Not tuned on a data set."""

    default_speed_m_s: float = 5.0
    max_default_speed_m_s: float = 15.0
    """Logs of a fixed-wing aircraft or a race must not make the default too fast to stop at a corner."""
    climb_m_s: float = 2.5
    descent_m_s: float = 1.5
    acceleration_m_s2: float = 2.5
    default_endurance_s: float = 25 * 60
    default_height_m: float = 50.0


@dataclass(frozen=True)
class PlannerConfig:
    """Defaults and safety margins. Not tuned on a data set: chosen from the errors of GPS and barometers."""

    default_tolerance_m: float = 2.0
    min_default_reach_m: float = 20.0
    min_height_m: float = 3.0
    """Barometers drift, so a lower logged height may have been on the ground, even if it is far below zero."""
    single_flight_margin_m: float = 0.5
    """Added to heights that come from one flight, whose barometer drift no other flight averages out.

    It is about one standard deviation of that drift in the generated flights (0.4 m).
    """
    altitude_error_m: float = 15.0
    """The difference between the GPS altitudes of one position on two days."""
    same_take_off_m: float = 15.0
    """Take-offs that are further apart may be at different levels, such as a street and a roof."""
    max_ground_height_m: float = 5.0
    """A log whose first height is above this begins in the air."""
    same_site_m: float = 1000.0
    min_lap_count: int = 4
    """Fewer similar laps may be the turns of a tight spiral."""
    lap_height_drift_m: float = 1.0
    """The barometer drift between laps."""


AUTOENCODER = AutoencoderConfig()
ALIGNMENT = AlignmentConfig()
CONSENSUS = ConsensusConfig()
AVERAGING = AveragingConfig()
BASELINES = BaselineConfig()
FLIGHT_MODEL = FlightModelConfig()
PLANNER = PlannerConfig()
