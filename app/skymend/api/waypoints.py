"""Summarise flight logs and plan missions from them, entirely on this computer."""

import logging
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from skymend_client.flight_logs.reading import read_log
from skymend_client.flight_logs.summary import plot_track, summarize_track
from skymend_client.flight_logs.track import LogOptions, Track
from skymend_client.waypoints.options import PlanOptions
from skymend_common.utils.errors import InputError
from skymend_common.utils.progress import ProgressCallback, no_op_progress

__all__ = ["LogOptions", "PlanOptions", "Track", "compare_waypoints", "read_log", "track", "waypoints"]
logger = logging.getLogger(__name__)

_NON_LOG_SUFFIXES = {".md", ".html", ".geojson", ".png", ".pdf", ".plan", ".waypoints", ".param", ".lrf"}
_DEFAULT_CLEARANCE_M = 5.0


def track(path: Path | str, *, plot: Path | str | None = None, reading: LogOptions | None = None) -> dict[str, Any]:
    """Summarise the flight log at `path`, read with the options `reading`, and plot it to the file `plot` if given.

    `read_log` returns the fixes themselves.
    """
    flight_track = read_log(path, reading)
    if plot:
        plot_track(flight_track, Path(plot))
    return summarize_track(flight_track) | {"plot": plot and str(plot)}


def waypoints(
    logs: Iterable[Path | str | Track] | Path | str,
    out: Path | str,
    options: PlanOptions | None = None,
    *,
    reading: LogOptions | None = None,
    targets: Path | str | None = None,
    no_fly: Sequence[Path | str] = (),
    revisit: Path | str | None = None,
    defects: Collection[str] = (),
    objects: Collection[str] = (),
    min_grade: int = 1,
    site_map: Path | str | None = None,
    clearance_m: float = _DEFAULT_CLEARANCE_M,
    tallest_m: float | None = None,
    progress: ProgressCallback = no_op_progress,
) -> dict[str, Any]:
    """Plan a route with `options`, write its candidates, missions and `map.html` to `out`, and return the summary.

    - `logs` are log files, directories of them, or tracks. `reading` holds the options for parsing them.
    - `targets` is a GeoJSON or CSV file of positions to visit, and `no_fly` are GeoJSON files of polygons to avoid.
    - `revisit` is an inspection's directory or its `defects.geojson`, filtered by `defects` (ids), `objects` and
      `min_grade`. Without `logs`, the mission then follows the inspection's own flight.
    - With `site_map`, a route that passes within `clearance_m` of the map's surface is rejected. `tallest_m` bounds the
      height of whatever the map did not measure.
    """
    from skymend_client.waypoints.outputs import delete_missions_in_zones, write_plan
    from skymend_client.waypoints.planner import plan_route
    from skymend_client.waypoints.targets import read_defects, read_no_fly, read_targets

    options = options or PlanOptions()
    zones = options.no_fly + tuple(zone for path in no_fly for zone in read_no_fly(Path(path)))
    if delete_missions_in_zones(Path(out), zones):  # First, since the new plan may be rejected.
        logger.warning("The previous missions in %s enter a no-fly zone, and were deleted", out)
    warnings = []
    sources = _as_source_list(logs)
    added_targets = read_targets(Path(targets)) if targets else ()
    if revisit:
        defects_path = Path(revisit) / "defects.geojson" if Path(revisit).is_dir() else Path(revisit)
        defect_ids = [str(defect_id) for defect_id in defects]
        defect_targets, unlocated_ids = read_defects(defects_path, defect_ids, objects, min_grade)
        added_targets += defect_targets
        if unlocated_ids:
            warnings.append(f"Left out, since they have no position: defects {', '.join(unlocated_ids)}")
        if not sources and defects_path.with_name("track.csv").is_file():
            sources = [defects_path.with_name("track.csv")]
    elif defects or objects or min_grade > 1:
        raise InputError(
            "--defect, --object and --min-grade filter the defects of an inspection: give one with --revisit",
            code="waypoints_filter_without_revisit",
        )
    if not site_map and (tallest_m is not None or clearance_m != _DEFAULT_CLEARANCE_M):
        raise InputError(
            "--clearance and --tallest are checked against a map: give one with --map",
            code="waypoints_clearance_without_map",
        )
    options = replace(options, targets=options.targets + added_targets, no_fly=zones)

    tracks, skip_warnings = _read_tracks(sources, reading, progress)
    warnings += skip_warnings
    plan = plan_route(tracks, options, progress)
    warnings += plan.notes
    if site_map:
        from skymend_client.fusion.clearance import check_missions
        from skymend_client.mapping.core.storage import Map

        missions = [sortie.mission for sorties in plan.sorties.values() for sortie in sorties]
        min_clearance_m, clearance_warnings = check_missions(Map.load(site_map), missions, clearance_m, tallest_m)
        warnings += clearance_warnings
    # These were logged while the tracks were read, so they are only written to the summary.
    track_warnings = [f"{Path(flight.name).name}: {note}" for flight in tracks for note in flight.notes]
    summary = write_plan(replace(plan, notes=track_warnings + warnings), Path(out)) | {"out": str(out)}
    if site_map:
        summary["clearance_m"] = min_clearance_m
    for warning in warnings:
        logger.warning("%s", warning)
    return summary


def compare_waypoints(
    logs: Iterable[Path | str | Track] | Path | str,
    options: PlanOptions | None = None,
    *,
    reading: LogOptions | None = None,
    progress: ProgressCallback = no_op_progress,
) -> list[dict[str, Any]]:
    """Run the waypoint paper's comparison on `logs`, and return one row per method. No file is written.

    `logs` and `reading` are as in `waypoints`. Of `options`, `cell_m`, `dense_steps` and `seed` are used.
    """
    from skymend_client.waypoints.comparison import compare_methods
    from skymend_client.waypoints.site import build_site

    options = options or PlanOptions()
    tracks, skip_warnings = _read_tracks(_as_source_list(logs), reading, progress)
    # Both metrics are horizontal, so any height will do.
    site = build_site(tracks, replace(options, height_m=options.height_m or 30))
    for warning in skip_warnings:
        logger.warning("%s", warning)
    return [
        {
            "method": result.method,
            "candidates": len(result.candidates),
            "summed_distance_m": round(result.summed_distance_m),
            "path_m": round(result.path_m),
        }
        for result in compare_methods(site.flights, options, progress)
    ]


def _as_source_list(logs: Iterable[Path | str | Track] | Path | str) -> list[Path | str | Track]:
    return [logs] if isinstance(logs, Path | str | Track) else list(logs)


def _read_tracks(
    sources: list[Path | str | Track], log_options: LogOptions | None, progress: ProgressCallback
) -> tuple[list[Track], list[str]]:
    """Return the tracks of `sources`, and a warning for each file that was skipped.

    An unreadable file is an error if `sources` names it, and is skipped if it is only inside a directory of `sources`.
    """
    if not sources:
        raise InputError(
            "a mission follows ground that was flown, and no flight is given: give the flight's log",
            code="waypoints_no_logs",
        )
    tracks = [source for source in sources if isinstance(source, Track)]
    paths = [Path(source) for source in sources if not isinstance(source, Track)]
    files = [(file, file == path) for path in paths for file in _list_logs(path)]
    errors = []
    for file_number, (file, is_explicit) in enumerate(files, 1):
        progress("Reading logs", file_number, len(files))
        try:
            tracks.append(read_log(file, log_options))
        except InputError as error:
            if is_explicit:
                raise
            errors.append(error)
    if not tracks:
        raise errors[0]
    return tracks, [f"Skipped {error}" for error in errors]


def _list_logs(path: Path) -> list[Path]:
    """Return the logs at `path`. A directory of photos is one log, and any other directory holds one log per file."""
    if not path.is_dir():
        return [path]
    from skymend_client.imaging.file_names import IMAGE_SUFFIXES

    files = [file for file in sorted(path.iterdir()) if file.is_file() and not file.name.startswith(".")]
    if (path / "route.geojson").exists():  # The missions of an earlier run are plans, not flights.
        files = [file for file in files if not file.name.startswith(("mission.", "mission-", "summary.json"))]
    return [file for file in files if file.suffix.lower() not in _NON_LOG_SUFFIXES | IMAGE_SUFFIXES] or [path]
