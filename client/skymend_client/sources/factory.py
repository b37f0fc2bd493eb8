"""Detect the type of an input path, and open it as a source. Each type imports only the libraries that it needs."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from skymend_client.datasets.reviewed_files import REVIEWED_STEM
from skymend_client.flight_logs.reading import read_log
from skymend_client.flight_logs.track import LogOptions, Track
from skymend_client.imaging.file_names import (
    MEDIA_DIRECTORY_PATTERN,
    RAW_SUFFIX,
    STILL_SUFFIXES,
    SUBTITLE_SUFFIXES,
    UNSUPPORTED_IMAGE_SUFFIXES,
    find_sidecar,
    has_thermal_name,
    may_be_orthophoto,
)
from skymend_client.imaging.images import (
    create_segmentation_file_error,
    is_mask,
    is_segmentation_file,
    walk_files,
    walk_images,
)
from skymend_client.sources.frame import Rig, Source, create_thermal_error
from skymend_client.sources.tiling import Tiling
from skymend_common.utils.errors import InputError
from skymend_common.utils.progress import ProgressCallback, no_op_progress

_VIDEO_SUFFIXES = ".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpg", ".mts", ".ts", ".webm"


@dataclass(frozen=True)
class FlightLog:
    """The location of a video's telemetry, and how to read it."""

    path: Path | None = None
    """The default is the subtitles beside or inside the video."""
    offset_s: float | None = None
    """The time from the start of the log to the start of the video. The default is to estimate it."""
    options: LogOptions = field(default_factory=LogOptions)


def open_source(
    path: Path,
    log: FlightLog,
    rig: Rig,
    tiling: Tiling,
    *,
    every_frame: bool = False,
    worker_count: int = 1,
    progress: ProgressCallback = no_op_progress,
    preview: bool = False,
) -> Source:
    """Open the video, orthophoto, photo or directory of photos at `path`.

    With `preview`, a video's poses get no drift correction, and no warning is logged.
    """
    if not path.exists():
        raise InputError(
            f"{path} does not exist: give a video, a directory of photos, an orthophoto or a stream's address",
            code="source_not_found",
        )
    if not path.is_dir() and is_segmentation_file(path):
        raise create_segmentation_file_error(path)
    if not path.is_dir() and path.suffix.lower() not in STILL_SUFFIXES:
        from skymend_client.sources.decoding import Video
        from skymend_client.sources.video import VideoSource

        if has_thermal_name(path):
            raise create_thermal_error(path)
        video = Video(path, log.path if log.path and log.path.suffix.lower() in SUBTITLE_SUFFIXES else None)
        track, warning = _read_telemetry(path, log)
        source = VideoSource(video, track, log.offset_s, rig, every_frame, progress, quiet=preview)
        if not preview:
            source.correct_drift(worker_count, progress)
        if warning:
            source.add_position_warning(warning)
        return source
    if log.path or log.offset_s is not None:
        raise InputError(
            f"{path} is not a video, and images carry their own positions: omit --log and --offset",
            code="source_log_without_video",
        )
    if not path.is_dir() and is_orthophoto_file(path):
        from skymend_client.sources.orthophoto import OrthophotoSource

        if tiling.grid:
            raise InputError(
                f"{path} is an orthophoto, which has no frames to cut by --grid: use --tile-m",
                code="orthophoto_grid_unsupported",
            )
        return OrthophotoSource(path, tiling, quiet=preview)
    return _open_photos(path, rig, worker_count, progress, quiet=preview)


def is_orthophoto_file(path: Path) -> bool:
    """Return whether `path` is an orthophoto. GDAL is imported only if its name and its sidecars leave that open."""
    if not may_be_orthophoto(path):
        return False
    from skymend_client.sources.raster_files import is_orthophoto

    return is_orthophoto(path)


def _open_photos(path: Path, rig: Rig, worker_count: int, progress: ProgressCallback, quiet: bool) -> Source:
    from skymend_client.sources.photos import PhotoSource

    video_paths = find_videos(path) if path.is_dir() else []
    photo_paths = find_photos(path) if path.is_dir() else [path]
    if not photo_paths:
        hint = f"one video at a time, such as {video_paths[0]}" if video_paths else "a video, photos or an orthophoto"
        raise InputError(f"{path} contains no images: give {hint}", code="source_no_images")
    source = PhotoSource(path, photo_paths, rig, worker_count, progress, quiet=quiet)
    if not path.is_dir():
        return source
    raster_path = None if source.origin else next(filter(may_be_orthophoto, photo_paths), None)
    if raster_path and is_orthophoto_file(raster_path):
        raise InputError(
            f"{path} contains orthophotos, which are inspected one at a time: give {raster_path}, or a VRT of them",
            code="source_orthophoto_directory",
        )
    if video_paths:
        source.add_warning(f"The directory's videos ({len(video_paths)}) were not inspected. Give each on its own.")
    unused_paths = {file for files in walk_files(path) for file in files} - {*photo_paths}
    suffixes = [file.suffix.lower() for file in unused_paths]
    if duplicate_count := suffixes.count(RAW_SUFFIX):
        source.add_warning(f"DNG files ({duplicate_count}) were skipped, since each duplicates a photo of its name.")
    if raw_suffixes := [suffix for suffix in suffixes if suffix in UNSUPPORTED_IMAGE_SUFFIXES]:
        source.add_warning(
            f"Raw files ({len(raw_suffixes)}: {', '.join(sorted({*raw_suffixes}))}) were not inspected. "
            "Convert them to DNG or JPEG."
        )
    return source


def find_photos(directory: Path) -> list[Path]:
    """Return the images below `directory`, without masks and Skymend's own outputs."""
    return [path for path in walk_images(directory) if not (is_mask(path) or is_generated_image(path))]


def find_videos(directory: Path) -> list[Path]:
    """Return the videos below `directory`, without hidden files and Skymend's own outputs."""
    paths = []
    for parent, subdirectories, file_names in os.walk(directory):
        subdirectories[:] = [name for name in subdirectories if not name.startswith((".", "__MACOSX"))]
        paths += [Path(parent, name) for name in file_names if not name.startswith(".") and name != "annotated.mp4"]
    return sorted(path for path in paths if path.suffix.lower() in _VIDEO_SUFFIXES)


def is_generated_image(path: Path) -> bool:
    """Return whether an inspection or a review wrote `path`. Their output is often inside a flight's directory."""
    return bool(re.fullmatch(MEDIA_DIRECTORY_PATTERN, path.parent.name) or REVIEWED_STEM.fullmatch(path.stem))


def _read_telemetry(video_path: Path, log: FlightLog) -> tuple[Track | None, str | None]:
    """Return the video's track, or else a warning that says why it has none."""
    if log.path:
        return read_log(log.path, log.options), None
    try:
        return read_log(video_path, log.options), None
    except InputError as error:
        if log.offset_s is not None:
            raise
        if find_sidecar(video_path, *SUBTITLE_SUFFIXES):
            return None, f"Defects are given in pixels, since the subtitles cannot be used. {error}."
        return None, "There is no telemetry, so defects are given in pixels. Add --log for positions and areas."
