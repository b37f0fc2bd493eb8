"""Generated flights over a known route, with GPS drift and pilot errors."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.signal import lfilter

from skymend_client.flight_logs.table import write_table
from skymend_client.flight_logs.track import Track
from skymend_client.geometry.geodesy import LocalFrame
from skymend_client.waypoints.lines import compute_arc_lengths, sample_at_distances

ORIGIN = (47.998, 9.0)
ROUTE_M = 1300.0


def _scale_route(points: np.ndarray) -> np.ndarray:
    return (points - points[0]) * ROUTE_M / compute_arc_lengths(points)[-1]


def build_lawnmower_route(lane_count: int, lane_length_m: float, lane_spacing_m: float) -> np.ndarray:
    return np.array(
        [(lane_length_m * ((lane + end) % 2), lane * lane_spacing_m) for lane in range(lane_count) for end in (0, 1)]
    )


_ANGLES = np.linspace(0, 2 * np.pi, 400)
ROUTES = {
    "loop": _scale_route(np.array([(0, 0), (330, 0), (330, 150), (210, 210), (210, 340), (0, 340), (0, 0)])),
    "lawnmower": _scale_route(build_lawnmower_route(6, 190, 32)),
    "figure-eight": _scale_route(np.column_stack([np.sin(_ANGLES), np.sin(2 * _ANGLES) / 2])),
    "river": _scale_route(np.column_stack([_ANGLES, 0.6 * np.sin(1.5 * _ANGLES)])),
    "laps": _scale_route(np.array([(0, 0), *[(150, 0), (75, 120), (0, 0)] * 3])),
}
"""Routes of 1.3 km, in metres east and north of the take-off."""


@dataclass(frozen=True)
class FlightProfile:
    fix_count: int = 2834
    """Per flight, so that six flights hold 17,000 fixes."""
    height_m: float = 30.0
    speed_m_s: float = 5.0
    drift_m: float = 2.5
    """Root mean square of the GPS error over the ground."""
    drift_time_constant_s: float = 20.0
    """The correlation time of that error, which is a first-order Gauss-Markov process."""
    excursion_count: int = 2
    excursion_range_m: tuple[float, float] = (20.0, 50.0)
    battery_percent_per_minute: float = 4.0


def generate_flights(
    route_m: np.ndarray,
    origin: tuple[float, float] = ORIGIN,
    flight_count: int = 6,
    seed: int = 0,
    profile: FlightProfile | None = None,
) -> list[Track]:
    """Flights along `route_m` ([k, 2] east and north of `origin`, or [k, 3] with heights), from take-off to landing."""
    rng = np.random.default_rng(seed)
    profile = profile or FlightProfile()
    frame = LocalFrame(*origin)
    route = np.asarray(route_m, float)
    if route.shape[1] == 2:
        route = np.column_stack([route, np.full(len(route), profile.height_m)])
    return [_simulate_flight(route, frame, profile, rng, f"flight-{number + 1}") for number in range(flight_count)]


def write_flights(
    output_directory: Path,
    route_m: np.ndarray = ROUTES["loop"],
    origin: tuple[float, float] = ORIGIN,
    flight_count: int = 6,
    seed: int = 0,
    profile: FlightProfile | None = None,
) -> list[Path]:
    """Write the flights of `generate_flights` as CSV logs in `output_directory`, and return their paths."""
    tracks = {
        output_directory / f"{track.name}.csv": track
        for track in generate_flights(route_m, origin, flight_count, seed, profile)
    }
    for path, track in tracks.items():
        write_table(track, path)
    return list(tracks)


def _simulate_flight(
    route: np.ndarray, frame: LocalFrame, profile: FlightProfile, rng: np.random.Generator, name: str
) -> Track:
    length = compute_arc_lengths(route)[-1]
    distance = np.linspace(0, length, int(2 * length))
    path = sample_at_distances(route, distance)
    for _ in range(profile.excursion_count):
        amplitude_m = rng.uniform(*profile.excursion_range_m)
        span_m = min(rng.uniform(2, 3) * amplitude_m, length / 4)
        start = rng.uniform(0.05 * length, 0.95 * length - span_m)
        east, north = np.diff(sample_at_distances(route, np.array([start, start + span_m]))[:, :2], axis=0)[0]
        normal = np.array([-north, east, 0]) / max(np.hypot(east, north), 1e-9) * rng.choice([-1, 1])
        path += np.outer(amplitude_m * np.sin(np.pi * np.clip((distance - start) / span_m, 0, 1)) ** 2, normal)

    path = np.vstack([path[0] * (1, 1, 0), path, path[-1] * (1, 1, 0)])
    speed = profile.speed_m_s * rng.uniform(0.9, 1.1)
    arrival_times_s = compute_arc_lengths(path * (1, 1, speed / 2.5)) / speed  # It climbs and descends at 2.5 m/s.
    time_s = np.linspace(0, arrival_times_s[-1], profile.fix_count)
    positions_m = np.column_stack([np.interp(time_s, arrival_times_s, axis) for axis in path.T])

    correlation = np.exp(-time_s[1] / profile.drift_time_constant_s)
    innovations = rng.normal(size=positions_m.shape)
    innovations[1:] *= np.sqrt(1 - correlation**2)
    drift = lfilter([1], [1, -correlation], innovations, axis=0) * (*[profile.drift_m / np.sqrt(2)] * 2, 0.4)
    lat, lon = frame.to_degrees(positions_m + drift)
    return Track(
        name,
        "generated",
        lat,
        lon,
        time_s,
        height_m=positions_m[:, 2] + drift[:, 2] - drift[0, 2] * np.exp(-time_s / profile.drift_time_constant_s),
        battery_percent=100 - time_s / 60 * profile.battery_percent_per_minute,
    )
