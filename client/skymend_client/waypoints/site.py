"""Collect the flights of one site from logs, in one local frame and with one height reference."""

from dataclasses import dataclass
from itertools import combinations, compress
from pathlib import Path
from typing import Literal

import numpy as np
from scipy.sparse.csgraph import connected_components

from skymend_client.flight_logs.flights import split_flights
from skymend_client.flight_logs.track import Track
from skymend_client.geometry.geodesy import LocalFrame, compute_distance_m
from skymend_client.waypoints.config import PLANNER
from skymend_client.waypoints.options import PlanOptions
from skymend_client.waypoints.resampling import ResampledFlight, resample_flight
from skymend_common.utils.errors import InputError

MAX_FLIGHTS = 500
MAX_FLIGHT_LENGTH_CELLS = 40_000
"""200 km at the default cell size."""
_UNRELIABLE_DATUM_FORMATS = ("GPX", "KML", "KMZ", "GeoJSON", "photos")
"""These specify sea level, but writers also store heights, ellipsoidal or uncorrected barometric altitudes."""


@dataclass(frozen=True, eq=False)
class Site:
    frame: LocalFrame
    flights: list[ResampledFlight]
    heights_above: Literal["take-off", "sea level"]
    warnings: list[str]

    @property
    def height_margin_m(self) -> float:
        """What has been added to the logged heights of `flights`."""
        return PLANNER.altitude_error_m if self.heights_above == "sea level" else 0.0


def build_site(logs: list[Track], options: PlanOptions) -> Site:
    warnings: list[str] = []
    tracks: list[Track] = []
    take_off_mask: list[bool] = []
    names_by_positions: dict[bytes, str] = {}
    for log in logs:
        name = get_short_name(log)
        dropped_counts = {"records without a fix": log.dropped_no_fix, "jumps": log.dropped_jumps}
        if dropped := [f"{count} {reason}" for reason, count in dropped_counts.items() if count]:
            warnings.append(f"{name}: dropped {' and '.join(dropped)}")
        # A duplicate log would confirm the errors of its original.
        key = np.round([log.lat, log.lon], 6).tobytes()
        if key in names_by_positions:
            warnings.append(f"{name} repeats {names_by_positions[key]}, so it counts once")
            continue
        names_by_positions[key] = name
        moving_tracks = [track for track in split_flights(log) if _compute_extent_m(track) > 2 * options.cell_m]
        tracks += moving_tracks
        take_off_mask += [_has_take_off_heights(log) for _ in moving_tracks]
        if not moving_tracks:
            warnings.append(f"{name} is left out: the drone never flew {2 * options.cell_m:g} m from its start")
    if not tracks:
        raise InputError(
            f"{format_names(logs)}: the drone stayed at one position, so there is no route. Pass logs of a flown route",
            code="route_no_movement",
        )
    _check_size(tracks, options.cell_m)
    _check_single_site(tracks)
    _check_take_offs(list(compress(tracks, take_off_mask)))

    heights_above, heights = _select_heights(tracks, take_off_mask, options, warnings)
    frame = LocalFrame.from_median(tracks[0].lat, tracks[0].lon)
    flights = [
        resample_flight(track, track_heights, frame, options.cell_m)
        for track, track_heights in zip(tracks, heights, strict=True)
    ]
    return Site(frame, flights, heights_above, warnings)


def _select_heights(
    tracks: list[Track], take_off_mask: list[bool], options: PlanOptions, warnings: list[str]
) -> tuple[Literal["take-off", "sea level"], list[np.ndarray | None]]:
    """Return the height reference, and each track's minimum heights to fly or None.

    `take_off_mask` marks the `tracks` whose heights are above the take-off point.
    """
    margin_m = PLANNER.altitude_error_m
    if any(take_off_mask):
        pairs = zip(tracks, take_off_mask, strict=True)
        return "take-off", [track.height_m if has_take_off else None for track, has_take_off in pairs]
    if options.height_m:
        rises = [
            np.zeros(len(track)) if track.altitude_m is None else track.altitude_m - _get_first_finite(track.altitude_m)
            for track in tracks
        ]
        if (max_rise_m := max(np.nan_to_num(rise).max() for rise in rises)) < margin_m:
            return "take-off", [None] * len(tracks)
        warnings.append(
            f"The logs rise by {max_rise_m:.0f} m from their first fix, so the mission rises from --height as they do"
        )
        return "take-off", [options.height_m + rise.clip(0) for rise in rises]
    if all(track.altitude_m is None for track in tracks):
        raise InputError(
            f"{format_names(tracks)}: no heights are logged, and a mission needs one. "
            "Pass --height METRES above take-off",
            code="route_no_heights",
        )
    if any(
        track.altitude_reference != "sea level" or track.altitude_m is None or track.format in _UNRELIABLE_DATUM_FORMATS
        for track in tracks
    ):
        raise InputError(
            f"{format_names(tracks)}: the altitudes start in the air, and their datum is uncertain. "
            "Pass --height METRES, or the take-off point's altitude with --home-altitude "
            "(0 if they are heights above take-off)",
            code="route_unknown_datum",
        )
    warnings.append(
        f"The logs do not show the take-off, so heights are above sea level, raised by {margin_m:g} m for GPS error, "
        "and there are no DJI or Litchi files. Pass --home-altitude or --height for heights above take-off"
    )
    return "sea level", [None if track.altitude_m is None else track.altitude_m + margin_m for track in tracks]


def _get_first_finite(values: np.ndarray) -> float:
    return float(values[np.isfinite(values).argmax()])


def _check_take_offs(tracks: list[Track]) -> None:
    """Check that the heights of `tracks` are unambiguously in metres, and are measured from one level."""
    for track in tracks:
        if track.height_doubt:
            raise InputError(f"{get_short_name(track)}: {track.height_doubt}", code="route_ambiguous_heights")
    take_offs = [
        (_get_first_finite(track.altitude_m - track.height_m), track)
        for track in tracks
        if track.altitude_m is not None and track.height_m is not None and _get_first_finite(track.height_m) < 5
    ]
    take_offs = sorted((pair for pair in take_offs if np.isfinite(pair[0])), key=lambda pair: pair[0])
    for (lower_m, lower), (upper_m, upper) in combinations(take_offs, 2):
        if (
            upper_m - lower_m > PLANNER.altitude_error_m
            and compute_distance_m(lower.lat[0], lower.lon[0], upper.lat[0], upper.lon[0]) > 50
        ):
            raise InputError(
                f"{get_short_name(upper)} took off {upper_m - lower_m:.0f} m higher than {get_short_name(lower)}, so "
                "their heights are measured from different levels. Pass the logs of one take-off point",
                code="route_take_off_mismatch",
            )


def get_short_name(track: Track) -> str:
    """The drone service gives every flight's log the same name, so that of its directory identifies it."""
    path = Path(track.name)
    return (
        f"{path.parent.name}/{path.name}" if path.name.startswith("telemetry.tlog") and path.parent.name else path.name
    )


def format_names(tracks: list[Track]) -> str:
    """Return the short names of the first six `tracks`, and the count of the rest."""
    suffix = f" and {len(tracks) - 6} more" if len(tracks) > 6 else ""
    return ", ".join(map(get_short_name, tracks[:6])) + suffix


def _compute_extent_m(track: Track) -> float:
    return float(compute_distance_m(track.lat[0], track.lon[0], track.lat, track.lon).max())


def _has_take_off_heights(log: Track) -> bool:
    """Heights from the first fix count as above take-off only if `log` begins at the bottom of a steep climb."""
    if log.height_m is None or not np.nan_to_num(log.height_m).any():
        return False
    if log.height_reference == "take-off":
        return True
    if not (log.height_m > 4).any():
        return False
    airborne_index = int(np.argmax(log.height_m > 4))
    lift_off_index = np.flatnonzero(log.height_m[:airborne_index] < 1)[-1]
    indices = [0, airborne_index, -1]
    start_distance_m, climb_distance_m, end_distance_m = compute_distance_m(
        log.lat[lift_off_index], log.lon[lift_off_index], log.lat[indices], log.lon[indices]
    )
    lands_lower = end_distance_m < 30 and log.height_m[-1] < -8
    return bool(
        start_distance_m < 30
        and climb_distance_m < 2 * log.height_m[airborne_index]
        and np.nanmin(log.height_m[:airborne_index]) > -3
        and not lands_lower
    )


def _check_size(tracks: list[Track], cell_m: float) -> None:
    if len(tracks) > MAX_FLIGHTS:
        raise InputError(
            f"the logs may contain {MAX_FLIGHTS} flights at most, got {len(tracks)}. Pass fewer logs",
            code="route_too_many_flights",
        )
    for track in tracks:
        length_m = track.select(slice(None, None, max(1, len(track) // 20_000))).steps_m.sum()
        if length_m > MAX_FLIGHT_LENGTH_CELLS * cell_m:
            raise InputError(
                f"{track.name}: a flight may be {MAX_FLIGHT_LENGTH_CELLS:,} cells long, got {length_m / cell_m:,.0f}. "
                "Pass a larger --cell",
                code="route_flight_too_long",
            )


def _check_single_site(tracks: list[Track]) -> None:
    lat = np.array([track.lat[0] for track in tracks])
    lon = np.array([track.lon[0] for track in tracks])
    extents_m = np.array([_compute_extent_m(track) for track in tracks])
    gaps_m = compute_distance_m(lat[:, None], lon[:, None], lat, lon) - extents_m[:, None] - extents_m
    site_count, labels = connected_components(gaps_m < PLANNER.same_site_m)
    if site_count > 1:
        groups = [np.flatnonzero(labels == label) for label in range(min(site_count, 5))]
        descriptions = [
            f"{format_names([tracks[index] for index in group])} at {lat[group[0]]:.3f}, {lon[group[0]]:.3f}"
            for group in groups
        ]
        raise InputError(
            f"these logs are from {site_count} different sites: {'; '.join(descriptions)}. Pass one site at a time",
            code="route_multiple_sites",
        )
