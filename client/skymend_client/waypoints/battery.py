"""Estimate a drone's speed and battery drain from its logs."""

from dataclasses import dataclass

import numpy as np

from skymend_client.missions.mission import CAPTURE_HOLD_S, TARGET_HOLD_S
from skymend_client.waypoints.config import FLIGHT_MODEL
from skymend_client.waypoints.lines import compute_arc_lengths, interpolate_line
from skymend_client.waypoints.options import PlanOptions
from skymend_client.waypoints.resampling import ResampledFlight


@dataclass(frozen=True)
class Performance:
    speed_m_s: float
    drain_percent_per_s: float | None
    budget_s: float
    """The maximum duration of a sortie. Without battery data it is assumed, and `drain_percent_per_s` is None."""

    def estimate_duration_s(self, waypoints: np.ndarray, target_count: int, is_above_take_off: bool) -> float:
        """Return the time from take-off to landing to fly [n, 3] `waypoints` and photograph `target_count` targets."""
        model = FLIGHT_MODEL
        rises_m = np.diff(waypoints[:, 2])
        distances_m = np.linalg.norm(np.diff(waypoints[:, :2], axis=0), axis=1)
        # The drone stops at every waypoint, as DJI's do, so on a short leg it never reaches `speed_m_s`.
        peak_speeds = np.sqrt(distances_m * model.acceleration_m_s2).clip(1e-6, self.speed_m_s)
        horizontal_s = distances_m / peak_speeds + peak_speeds / model.acceleration_m_s2
        legs_s = np.maximum(horizontal_s, np.maximum(rises_m / model.climb_m_s, -rises_m / model.descent_m_s))
        climb_m, descent_m = abs(waypoints[[0, -1], 2]) if is_above_take_off else (model.default_height_m,) * 2
        flight_s = legs_s.sum() + climb_m / model.climb_m_s + descent_m / model.descent_m_s
        return float(flight_s + (2 * TARGET_HOLD_S + CAPTURE_HOLD_S) * target_count)


def estimate_performance(flights: list[ResampledFlight], options: PlanOptions) -> Performance:
    """Use the median cruising speed and upper-quartile battery drain of `flights`, unless `options` override them."""
    speeds = []
    drains = []
    for flight in flights:
        time_s = flight.track.time_s
        charge = flight.track.battery_percent
        if time_s is None or np.ptp(time_s) < 5:
            continue
        sample_times = np.linspace(time_s[0], time_s[-1], max(2, int(np.ptp(time_s) / 2)))
        distances_m = compute_arc_lengths(interpolate_line(flight.positions[:, :2], time_s, sample_times))
        ground_speeds = np.diff(distances_m) / np.diff(sample_times)
        speeds += ground_speeds[ground_speeds > 1].tolist()
        if charge is not None and (has_charge := np.isfinite(charge)).sum() > 2 and np.ptp(time_s[has_charge]) > 30:
            drain = -np.polyfit(time_s[has_charge] - time_s[0], charge[has_charge], 1)[0]
            if drain * np.ptp(time_s[has_charge]) >= 2:  # Battery gauges have a resolution of 1%.
                drains.append(drain)
    median_speed = FLIGHT_MODEL.default_speed_m_s
    if speeds:  # Weighting by speed gives the median over distance, which slow turns do not lower.
        median_speed = float(np.quantile(speeds, 0.5, weights=speeds, method="inverted_cdf"))
    speed_m_s = options.speed_m_s or round(min(median_speed, FLIGHT_MODEL.max_default_speed_m_s), 1)
    usable_percent = options.charge_percent - options.reserve_percent
    if options.endurance_min:
        drain = 100 / (60 * options.endurance_min)
    elif drains:  # Flying faster than the logs is assumed to save no energy per metre.
        drain = float(np.percentile(drains, 75)) * max(1, speed_m_s / median_speed)
    else:  # A flight that landed safely is assumed to have used two thirds of its battery.
        max_duration_s = max(flight.track.duration_s or flight.length_m / median_speed for flight in flights)
        endurance_s = max(FLIGHT_MODEL.default_endurance_s, 1.5 * max_duration_s)
        return Performance(speed_m_s, None, endurance_s * usable_percent / 100)
    return Performance(speed_m_s, drain, usable_percent / drain)
