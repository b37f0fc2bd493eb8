"""Find the separate flights in a footage directory, and the flight log that belongs to each video."""

import functools
import os
from dataclasses import dataclass
from datetime import UTC
from pathlib import Path

from skymend_client.imaging.file_names import IMAGE_SUFFIXES
from skymend_common.utils.errors import InputError

LOOSE_PHOTOS_NAME = "loose-photos"
_VIDEO_SUFFIXES = {".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpg", ".mts", ".ts", ".webm"}
_TIFF_SUFFIXES = {".tif", ".tiff"}
_LOG_SUFFIXES = {".bin", ".csv", ".gpx", ".log", ".tlog", ".ulg"}
_MAX_UTC_OFFSET_S = 14 * 3600
_MAX_LOG_CANDIDATES = 3


@dataclass(frozen=True)
class Footage:
    name: str
    """The name of its inspection directory."""
    source: Path | None
    """None for photos that lie beside other footage, and so have no directory of their own."""
    files: list[Path]

    @property
    def is_video(self) -> bool:
        return bool(self.source and self.source.suffix.lower() in _VIDEO_SUFFIXES and self.source.is_file())


def list_files(root: Path, excluded_directory: Path) -> list[Path]:
    """Return the files below `root` that are not hidden, or in `excluded_directory`."""
    paths = []
    for parent, directory_names, file_names in os.walk(root, followlinks=False):
        directory_names[:] = [
            name for name in directory_names if not name.startswith(".") and Path(parent, name) != excluded_directory
        ]
        paths += [Path(parent, name) for name in file_names if not name.startswith(".")]
    return sorted(path for path in paths if path.is_file())


def list_footage(directory: Path, output_directory: Path) -> list[Footage]:
    """Return each video below `directory`, and each orthophoto, directory of photos and the loose photos in it."""
    entries = sorted(
        path for path in directory.iterdir() if not (path.name.startswith(".") or output_directory.is_relative_to(path))
    )
    footage = []
    for entry in entries:
        files = list_files(entry, output_directory) if entry.is_dir() else [entry]
        for path in files:
            if path.suffix.lower() in _VIDEO_SUFFIXES and path.name != "annotated.mp4":
                subtitles = [sidecar for suffix in (".srt", ".SRT") if (sidecar := path.with_suffix(suffix)).exists()]
                footage.append(Footage("-".join(path.relative_to(directory).parts), path, [path, *subtitles]))
        has_photos = entry.is_dir() and any(path.suffix.lower() in IMAGE_SUFFIXES for path in files)
        if has_photos or entry.suffix.lower() in _TIFF_SUFFIXES:
            footage.append(Footage(entry.name, entry, files))
    photos = [
        path for path in entries if path.suffix.lower() in set(IMAGE_SUFFIXES) - _TIFF_SUFFIXES and path.is_file()
    ]
    if photos and (footage or output_directory.is_relative_to(directory)):
        return [*footage, Footage(LOOSE_PHOTOS_NAME, None, photos)]
    return [Footage(directory.name, directory, photos)] if photos else footage


def link_photos(photos: list[Path], directory: Path) -> None:
    """Make `directory` hold exactly a symbolic link to each of `photos`."""
    directory.mkdir(parents=True, exist_ok=True)
    for path in directory.iterdir():
        if path.is_symlink():
            path.unlink()
    for photo in photos:
        (directory / photo.name).symlink_to(photo)


def find_video_logs(video: Path, logs: list[Path]) -> list[Path]:
    """Return the logs that may be of the flight in `video`, from the most likely, out of `logs` and those beside it.

    `skymend inspect` rejects one that it cannot align. A video with positions in its subtitles needs none.
    """
    if _read_log_span(video, _get_signature(video)):
        return []
    neighbours = [path for path in sorted(video.parent.iterdir()) if path.suffix.lower() in _LOG_SUFFIXES]
    spans = {path: span for path in (*neighbours, *logs) if (span := _read_log_span(path, _get_signature(path)))}
    namesakes = [path for path in spans if path.stem.lower() == video.stem.lower()]
    start_s, duration_s = _read_video_span(video, _get_signature(video))
    if namesakes or not duration_s:
        return namesakes
    # Without a common clock, only motion aligns a log, and the repeated flights of one route all match it.
    undated = [path for path, (log_start_s, _) in spans.items() if start_s is None or log_start_s is None]
    ranks = {path: float(_MAX_UTC_OFFSET_S) for path in undated if len(spans) == 1}
    for path, (log_start_s, log_duration_s) in spans.items():
        if start_s is not None and log_start_s is not None:
            overlap_s = min(start_s + duration_s, log_start_s + log_duration_s) - max(start_s, log_start_s)
            if overlap_s > -_MAX_UTC_OFFSET_S:  # Cameras often write local time as UTC.
                ranks[path] = -overlap_s if overlap_s > 0 else _measure_zone_error_s(log_start_s - start_s)
    return sorted(ranks, key=ranks.__getitem__)[:_MAX_LOG_CANDIDATES]


def _measure_zone_error_s(difference_s: float) -> float:
    """Return how far `difference_s` is from a whole number of half hours."""
    return abs((difference_s + 900) % 1800 - 900)


def _get_signature(path: Path) -> tuple[tuple[int, int], ...]:
    paths = (path, path.with_suffix(".srt"), path.with_suffix(".SRT"))
    return tuple(((stat := path.stat()).st_size, stat.st_mtime_ns) for path in paths if path.exists())


@functools.lru_cache(4096)
def _read_log_span(path: Path, signature: object) -> tuple[float | None, float] | None:
    """Return the Unix start time, if known, and the duration of the timed log at `path`. `signature` keys the cache."""
    from skymend_client.flight_logs.reading import read_log

    try:
        track = read_log(path)
    except InputError:
        return None
    if track.time_s is None or track.photos is not None:
        return None
    clock_start = track.clock_start and track.clock_start.replace(tzinfo=track.clock_start.tzinfo or UTC)
    return clock_start.timestamp() + float(track.time_s[0]) if clock_start else None, track.duration_s or 0.0


@functools.lru_cache(4096)
def _read_video_span(path: Path, signature: object) -> tuple[float | None, float | None]:
    from skymend_client.sources.decoding import Video

    try:
        video = Video(path)
    except InputError:
        return None, None
    return video.creation_time.timestamp() if video.creation_time else None, video.duration_s
