"""Summary statistics and a plot of a track."""

from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np

from skymend_client.flight_logs.flights import split_flights
from skymend_client.flight_logs.track import Track
from skymend_client.geometry.geodesy import LocalFrame
from skymend_common.utils.atomic import atomic_path
from skymend_common.utils.errors import InputError

_PLOT_SUFFIXES = (".png", ".svg", ".pdf", ".jpg")
_MAX_PLOTTED_FIXES = 20_000


def summarize_track(track: Track) -> dict[str, Any]:
    """Return JSON-serializable statistics of the whole `track` and of each flight in it."""
    return {
        "path": track.name,
        "format": track.format,
        "bbox": list(track.bbox),
        **_compute_statistics(track),
        "height_reference": None if track.height_m is None else track.height_reference,
        "fields": [name for name in track.series if name not in ("lat", "lon", "part", "photos")],
        "dropped_no_fix": track.dropped_no_fix,
        "dropped_jumps": track.dropped_jumps,
        "flights": [_compute_statistics(flight) for flight in split_flights(track)],
        "notes": list(track.notes),
    }


def _compute_statistics(track: Track) -> dict[str, Any]:
    def round_optional(value: float | None) -> float | None:
        return None if value is None else round(value, 2)

    start = None
    if track.clock_start and track.time_s is not None and abs(track.time_s[0]) < 1e10:
        start = (track.clock_start + timedelta(seconds=track.time_s[0])).isoformat(timespec="seconds")
    charge = np.empty(0) if track.battery_percent is None else track.battery_percent[np.isfinite(track.battery_percent)]
    return {
        "samples": len(track),
        "start": start,
        "duration_s": round_optional(track.duration_s),
        "length_m": round(float(track.steps_m.sum()), 1),
        "max_height_m": round_optional(track.max_height_m),
        "battery_percent": charge[[0, -1]].round().tolist() if charge.size else None,
    }


def plot_track(track: Track, path: Path) -> None:
    """Write to `path` a plot of the ground track, with one colour per flight, and of height and battery over time."""
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        raise InputError(
            f"{path}: a plot's name must end in one of {', '.join(_PLOT_SUFFIXES)}", code="plot_suffix_unsupported"
        )
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 5.5), layout="constrained")
    figure.suptitle(f"{Path(track.name).name} ({track.format})", parse_math=False)
    labels = {"height_m": f"Height above {track.height_reference} (m)", "battery_percent": "Battery (%)"}
    if track.height_m is None:
        labels["altitude_m"] = "Altitude (m)"
    series_names = [name for name in labels if name in track.series]
    axes = figure.subplot_mosaic([["map", name] for name in series_names] or [["map"]])
    frame = LocalFrame(track.lat[0], track.lon[0])
    for number, segment in enumerate([track, *split_flights(track)]):
        segment = segment.select(slice(None, None, len(segment) // _MAX_PLOTTED_FIXES + 1))
        colour = f"C{(number - 1) % 10}" if number else "0.75"
        label = f"Flight {number}" if 0 < number <= 10 else None
        axes["map"].plot(*frame.to_metres(segment.lat, segment.lon).T, color=colour, linewidth=1.2, label=label)
        for name in series_names:
            if segment.time_s is not None and track.time_s is not None:
                axes[name].plot((segment.time_s - track.time_s[0]) / 60, segment.series[name], color=colour)
            elif not number:
                axes[name].plot(np.r_[0, np.cumsum(segment.steps_m)], segment.series[name])
            axes[name].set(ylabel=labels[name], xlabel="Metres flown" if track.time_s is None else "Minutes")
    axes["map"].plot(0, 0, "k^", label=f"Start: {track.lat[0]:.5f}, {track.lon[0]:.5f}")
    axes["map"].set(xlabel="East (m)", ylabel="North (m)")
    axes["map"].set_aspect("equal", adjustable="datalim")
    axes["map"].legend(fontsize="small")
    with atomic_path(path) as temporary_path:
        figure.savefig(temporary_path, dpi=110)
