"""Reconstruct a site, fuse a later flight onto it, and render views of it."""

import importlib.util
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from skymend_client.flight_logs.track import LogOptions
from skymend_client.fusion.route_views import Flight, Tour, render_route_views
from skymend_client.fusion.viewer import write_viewer
from skymend_client.inspection.results.storage import load_inspection
from skymend_client.mapping.core import storage
from skymend_client.mapping.core.storage import Map
from skymend_client.mapping.core.workspace import compute_digest, get_file_signature
from skymend_client.sources.factory import FlightLog
from skymend_client.sources.frame import Rig
from skymend_common.utils.errors import InputError, SetupError
from skymend_common.utils.progress import ProgressCallback, no_op_progress

__all__ = ["Flight", "FusionResult", "Map", "Tour", "fuse", "make_map", "render_views"]

_MAP_EXTRA_MODULES = "pycolmap", "laspy", "lazrs", "trimesh"
PathLike = Path | str


@dataclass(frozen=True)
class FusionResult:
    """The page that `fuse` wrote, and the number of video frames that it shows."""

    page: Path
    frames: int = 0
    registered: int = 0
    """The number of frames that were matched with the map. The others are positioned by the log alone."""


def make_map(
    sources: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    detail: str = "medium",
    gcp: PathLike | None = None,
    log: PathLike | None = None,
    offset_s: float | None = None,
    log_options: LogOptions | None = None,
    focal_35mm: float | None = None,
    photos: PathLike | None = None,
    progress: ProgressCallback = no_op_progress,
) -> Map:
    """Reconstruct a site from `sources` by structure from motion, and write the map to the directory `out`.

    `sources` are photo directories or videos, or an OpenDroneMap or COLMAP project to import.

    - `detail` is `"low"`, `"medium"` or `"high"`, and sets the resolution of the DSM and the orthophoto.
    - `gcp` is a file of ground control points.
    - `log` is a video's flight log, read with `log_options`. The video starts `offset_s` seconds into it.
    - `focal_35mm` is the 35 mm equivalent focal length, in millimetres.
    - `photos` is the image directory of an imported project.
    """
    if missing_modules := [name for name in _MAP_EXTRA_MODULES if not importlib.util.find_spec(name)]:
        raise SetupError(
            f"mapping needs the map extra ({missing_modules[0]} is missing): pip install 'skymend[map]'",
            code="map_extra_missing",
        )
    from skymend_client.mapping import pipeline, sparse_pipeline

    paths = tuple(map(_require_path, [sources] if isinstance(sources, str | os.PathLike) else sources))
    if not paths:
        raise InputError("sources must not be empty: give a directory of photos, or a video", code="map_no_sources")
    flight_log = FlightLog(_require_optional_path(log), offset_s, log_options or LogOptions())
    capture = sparse_pipeline.Capture(paths, flight_log, focal_35mm)
    gcp_path = _require_optional_path(gcp)
    photo_directory = _require_optional_path(photos)
    return pipeline.make_map(capture, Path(out), detail, gcp_path, photo_directory, progress, write_viewer)


def fuse(
    site_map: Map | PathLike,
    *,
    video: PathLike | None = None,
    inspection: PathLike | None = None,
    log: PathLike | None = None,
    offset_s: float | None = None,
    log_options: LogOptions | None = None,
    focal_35mm: float | None = None,
    out: PathLike | None = None,
    progress: ProgressCallback = no_op_progress,
) -> FusionResult:
    """Write the 3D view of `site_map`, with the reviewed defects of `inspection` and with `video` projected onto it.

    `log`, `offset_s`, `log_options` and `focal_35mm` describe the video, as in `make_map`. `out` is the HTML file to
    write, by default `view.html` in the map's directory.
    """
    site_map = _as_map(site_map)
    page_path = Path(out or site_map.folder / storage.VIEW_FILE)
    if page_path.suffix.lower() != ".html":
        raise InputError(f"--out must end in .html, got {page_path}", code="fuse_output_not_html")
    if log and not video:
        raise InputError(f"--log {log} positions the frames of a video: add --video", code="fuse_log_without_video")
    loaded_inspection = load_inspection(Path(inspection)) if inspection else None
    registered_video = None
    stills_directory = None
    if video:
        from skymend_client.fusion.registered_video import register_video
        from skymend_client.mapping.inputs.video import SurveyVideoSource

        video_digest = compute_digest(get_file_signature(_require_path(video)))
        stills_directory = page_path.with_name(f"{page_path.stem}-stills-{video_digest[:8]}")
        flight_log = FlightLog(_require_optional_path(log), offset_s, log_options or LogOptions())
        source = SurveyVideoSource(Path(video), flight_log, Rig(focal_35mm), progress)
        registered_video = register_video(site_map, source, stills_directory, focal_35mm, progress)
    write_viewer(site_map, page_path, loaded_inspection, registered_video)
    # Remove the stills of videos that this page showed before.
    for directory in page_path.parent.glob(f"*-stills-{'[0-9a-f]' * 8}"):
        if directory != stills_directory and directory.name[:-8] == f"{page_path.stem}-stills-":
            shutil.rmtree(directory)
    if not registered_video:
        return FusionResult(page_path)
    return FusionResult(page_path, registered_video.frame_count, registered_video.registered_count)


def render_views(
    site_map: Map | PathLike,
    out: PathLike,
    *,
    route: PathLike | None = None,
    log_options: LogOptions | None = None,
    flight: Flight | None = None,
    progress: ProgressCallback = no_op_progress,
) -> Tour:
    """Render geotagged views of `site_map` into the directory `out`, and list them in `views.csv`.

    `route` is a GeoJSON line, or a flight log that is read with `log_options`. Without it, the views follow lanes over
    the whole map. `flight` sets the virtual camera.
    """
    return render_route_views(
        _as_map(site_map), _require_optional_path(route), log_options, flight or Flight(), Path(out), progress
    )


def _as_map(site_map: Map | PathLike) -> Map:
    return site_map if isinstance(site_map, Map) else Map.load(site_map)


def _require_path(path: PathLike) -> Path:
    if not Path(path).exists():
        raise InputError(f"{path} does not exist: check the path", code="path_not_found")
    return Path(path)


def _require_optional_path(path: PathLike | None) -> Path | None:
    return None if path is None else _require_path(path)
