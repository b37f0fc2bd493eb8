"""Read the geotags of photos as a flight log."""

import math
from collections.abc import Sequence
from datetime import UTC
from pathlib import Path

import numpy as np

from skymend_client.flight_logs.track import LogOptions, Track, build_track
from skymend_client.imaging.file_names import IMAGE_SUFFIXES, drop_raw_duplicates
from skymend_client.imaging.metadata import Geotag, read_geotag
from skymend_common.utils.errors import InputError


def read_photo_track(path: Path, options: LogOptions) -> Track:
    """Read the photo at `path`, or all photos below the directory `path`."""
    if path.is_file():
        return read_geotag_track([path], path)
    photo_paths = drop_raw_duplicates(
        photo_path
        for photo_path in sorted(path.rglob("*"))
        if photo_path.suffix.lower() in IMAGE_SUFFIXES and not photo_path.name.startswith(".")
    )
    if not photo_paths:
        raise InputError(
            f"{path}: this directory contains no photos. Give a log file, or a directory of geotagged photos",
            code="log_no_photos",
        )
    return read_geotag_track(photo_paths, path)


def read_geotag_track(paths: Sequence[Path], name: Path) -> Track:
    return build_geotag_track([read_geotag(path) for path in paths], name)


def build_geotag_track(geotags: Sequence[Geotag | None], name: Path) -> Track:
    """Return a track called `name` with one fix per geotagged photo, sorted by capture time if all photos have one.

    None among `geotags` is a photo that could not be opened.
    """
    readable_tags = [tag for tag in geotags if tag]
    tags = [tag for tag in readable_tags if math.isfinite(tag.values["lat"])]
    if not tags:
        raise InputError(
            f"{name}: no photo has a GPS tag. Use the camera's original files, or give the flight's log",
            code="log_no_geotags",
        )
    time_s = None
    start_time = None
    timestamps = [tag.capture_time for tag in tags if tag.capture_time]
    if len(timestamps) == len(tags):
        if not all(timestamp.tzinfo for timestamp in timestamps):
            timestamps = [timestamp.replace(tzinfo=None) for timestamp in timestamps]
        start_time = min(timestamps)
        elapsed_s = np.array([(timestamp - start_time).total_seconds() for timestamp in timestamps])
        order = np.argsort(elapsed_s, kind="stable")
        tags = [tags[index] for index in order]
        time_s = elapsed_s[order]
    unreadable_count = len(geotags) - len(readable_tags)
    return build_track(
        name,
        "photos",
        time_s=time_s,
        clock_start=start_time.astimezone(UTC) if start_time and start_time.tzinfo else start_time,
        altitude_reference="sea level",
        photos=np.array([tag.path for tag in tags]),
        camera=tags[0].camera,
        dropped_no_fix=len(readable_tags) - len(tags),
        notes=(f"{unreadable_count} of {len(geotags)} photos could not be opened",) if unreadable_count else (),
        **{key: [tag.values[key] for tag in tags] for key in tags[0].values},
    )
