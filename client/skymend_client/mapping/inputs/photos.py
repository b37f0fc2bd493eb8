"""Read the metadata of photos from one or several cameras."""

import filecmp
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from skymend_client.imaging.images import MAX_IMAGE_PIXELS
from skymend_client.imaging.metadata import read_geotag
from skymend_client.mapping.inputs.survey import MAX_PHOTO_COUNT, Shot
from skymend_common.utils.errors import InputError
from skymend_common.utils.text import decode_file_name

MIN_SIDE_PX = 200


def read_shots(
    paths: Sequence[Path], focal_35mm: float | None = None, max_count: int | None = MAX_PHOTO_COUNT
) -> tuple[list[Shot], dict[str, str]]:
    """Return the usable photos of `paths` in order, and the reason for excluding each of the others.

    A photo is named by its path below the common directory. `focal_35mm` overrides the tagged focal length.
    """
    paths = list(dict.fromkeys(path.absolute() for path in paths))
    root = Path(os.path.commonpath([path.parent for path in paths]))
    if max_count and len(paths) > max_count:
        raise InputError(
            f"{root} must contain at most {max_count:,} photos, got {len(paths):,}. "
            "Map the site in parts, or import the result of OpenDroneMap or COLMAP",
            code="survey_too_many_photos",
        )
    shots = []
    exclusion_reasons = {}
    shots_by_fingerprint: dict[tuple[int, int], list[Shot]] = defaultdict(list)
    geotags = [read_geotag(path) for path in paths]
    has_colour_photos = any(geotag and geotag.band == "colour" for geotag in geotags)
    for path, geotag in zip(paths, geotags, strict=True):
        name = decode_file_name(path.relative_to(root).as_posix())
        if geotag is None:
            exclusion_reasons[name] = "the file is not an image, or is corrupt"
            continue
        if has_colour_photos and geotag.band != "colour":
            exclusion_reasons[name] = f"it is a {geotag.band} photo, and the map is made from the colour photos"
            continue
        with path.open("rb") as file:
            candidates = shots_by_fingerprint[path.stat().st_size, hash(file.read(2**16))]
        if original := next((shot for shot in candidates if filecmp.cmp(shot.path, path, shallow=False)), None):
            exclusion_reasons[name] = f"the file is the same as {original.name}"
            continue
        width, height = geotag.size
        if min(width, height) < MIN_SIDE_PX or width * height > MAX_IMAGE_PIXELS:
            exclusion_reasons[name] = f"{width} x {height} pixels is too small or too large for a survey photo"
            continue
        # The cameras of a rig are often of one model, and differ only by serial number or directory.
        camera_parts = geotag.camera or "camera", geotag.serial_number, name.rpartition("/")[0]
        camera = " ".join(str(part) for part in camera_parts if part)
        values = geotag.values
        position = (values[key] for key in ("lat", "lon", "altitude_m", "height_m"))
        angles = (values[f"gimbal_{angle}_deg"] for angle in ("yaw", "pitch", "roll"))
        shot_focal_35mm = float(focal_35mm or values["focal_length_35mm"])
        shots.append(Shot(name, path, geotag.size, camera, shot_focal_35mm, *position, *angles))
        candidates.append(shots[-1])
    return shots, exclusion_reasons
