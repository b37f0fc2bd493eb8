"""Take a bounded, evenly spread sample of the frames of photos, videos and orthophotos."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import cv2
import numpy as np

from skymend_client.geometry.camera import compute_center_resolution
from skymend_client.imaging.crops import encode_jpeg
from skymend_client.imaging.file_names import STILL_SUFFIXES
from skymend_client.imaging.images import (
    create_segmentation_file_error,
    fit_size,
    is_segmentation_file,
    read_image,
    read_image_geometry,
    resize_image,
)
from skymend_client.imaging.metadata import read_geotag
from skymend_client.sources.factory import find_photos, find_videos, is_orthophoto_file
from skymend_client.sources.frame import Frame, create_thermal_error
from skymend_client.sources.tiling import Tiling
from skymend_client.utils.parallel import map_parallel
from skymend_common.utils.errors import InputError
from skymend_common.utils.progress import ProgressCallback

log = logging.getLogger(__name__)

MAX_FRAME_COUNT = 32
MAX_SIDE_PX = 1344
MIN_SIDE_PX = 128

_FILES_PER_RECORDING = 50
"""A video or an orthophoto gets as large a part of the sample as this many photos."""
_MIN_FRAME_INTERVAL_S = 0.5
_MIN_GRAY_DEVIATION = 2
"""A frame whose grey levels deviate less is blank, as behind a lens cap."""
_JPEG_QUALITY = 97
_PART_SIDE_M = 120
_MIN_PART_SIDE_PX = 1000
_ORTHOPHOTO_TILING = Tiling(160, working_tile_px=160)
"""It gives windows at full resolution."""


@dataclass(frozen=True, eq=False)
class SampledFrame:
    image: np.ndarray
    """RGB uint8, with a longer side of at most `MAX_SIDE_PX`."""
    full_size: tuple[int, int]
    read_full_image: Callable[[], np.ndarray]
    is_window: bool = False
    """Whether it is a part of an orthophoto."""


def find_footage(sources: Sequence[Path]) -> list[Path]:
    """Return the files among `sources`, and the photos and videos below the directories among them, once each."""
    if not sources:
        raise InputError("there is no source: give photos, a video or an orthophoto", code="bootstrap_no_source")
    paths = []
    for source in sources:
        if not source.exists():
            raise InputError(
                f"{source} does not exist: give a video, a directory of photos or a GeoTIFF", code="source_not_found"
            )
        if not source.is_dir() and is_segmentation_file(source):
            raise create_segmentation_file_error(source)
        source_paths = find_photos(source) + find_videos(source) if source.is_dir() else [source]
        if not source_paths:
            raise InputError(f"{source} contains no images: give a video, photos or a GeoTIFF", code="source_no_images")
        paths += source_paths
    return list({path.resolve(): path for path in paths}.values())


def sample_frames(paths: Sequence[Path], progress: ProgressCallback) -> list[SampledFrame]:
    """Return 1 to `MAX_FRAME_COUNT` frames of the files at `paths`. An unusable file is skipped with a warning."""
    samplers = [_choose_sampler(path) for path in paths]
    weights = np.array([1 if sampler is _sample_photo else _FILES_PER_RECORDING for sampler in samplers])
    frame_count = min(MAX_FRAME_COUNT, weights.sum())
    positions = (np.arange(frame_count) + 0.5) * weights.sum() / frame_count
    counts = np.bincount(np.searchsorted(weights.cumsum(), positions, "right"), minlength=len(paths))

    def sample_file(index: int) -> list[SampledFrame] | InputError:
        try:
            frames = [frame for frame in samplers[index](paths[index], int(counts[index])) if _is_usable(frame.image)]
        except InputError as error:
            return error
        return frames or InputError(
            f"{paths[index]} is blank, or under {MIN_SIDE_PX} px on a side: give footage of the site",
            code="bootstrap_footage_unusable",
        )

    results = list(map_parallel(sample_file, np.flatnonzero(counts).tolist(), "Sampling frames", progress))
    errors = [result for result in results if isinstance(result, InputError)]
    if len(errors) == len(results):
        raise errors[0]
    for error in errors:
        log.warning("%s; skipped", error)
    return [frame for result in results if isinstance(result, list) for frame in result]


def _choose_sampler(path: Path) -> Callable[[Path, int], Iterator[SampledFrame]]:
    if path.suffix.lower() not in STILL_SUFFIXES:
        return _sample_video
    return _sample_orthophoto if is_orthophoto_file(path) else _sample_photo


def _sample_photo(path: Path, count: int) -> Iterator[SampledFrame]:
    if (geotag := read_geotag(path)) and geotag.band == "thermal":
        raise create_thermal_error(path)
    full_size = read_image_geometry(path).size
    size = fit_size(full_size, MAX_SIDE_PX)
    yield SampledFrame(resize_image(read_image(path, min(size)), size), full_size, partial(read_image, path))


def _sample_video(path: Path, count: int) -> Iterator[SampledFrame]:
    from skymend_client.sources.decoding import Video

    video = Video(path)
    interval_s = max(_MIN_FRAME_INTERVAL_S, (video.duration_s or 0) / count)
    skip = "NONKEY" if video.measure_keyframe_interval_s() <= interval_s else "NONREF"
    frames: list[SampledFrame] = []
    next_time_s = 0.0
    for _, frame in video.decode_frames(skip):
        if (time_s := frame.time_s or 0) >= next_time_s:
            frames.append(_store_image(frame.read_rgb(frame.size)))
            if len(frames) > count:  # The container understates its duration, or has none.
                frames = frames[::2][:count]
                interval_s *= 2
            next_time_s = (math.floor(time_s / interval_s + 1e-6) + 1) * interval_s
    if video.decode_error:
        log.warning("%s %s", path, video.decode_error)
    yield from frames


def _sample_orthophoto(path: Path, count: int) -> Iterator[SampledFrame]:
    from skymend_client.sources.orthophoto import OrthophotoSource

    source = OrthophotoSource(path, _ORTHOPHOTO_TILING, quiet=True)
    source.shuffle_windows()
    rng = np.random.default_rng(0)
    parts_per_window = math.ceil(count / (source.total_count or 1))
    with closing(source.frames) as windows:
        parts = (part for window in windows for part in islice(_split_window(window, rng), parts_per_window))
        yield from islice(parts, count)


def _split_window(window: Frame, rng: np.random.Generator) -> Iterator[SampledFrame]:
    """Yield the usable parts of `window` in random order. Each spans about as much ground as a photo."""
    side_px = _MIN_PART_SIDE_PX
    if window.projection and window.projection.is_georeferenced:
        side_px = max(side_px, round(_PART_SIDE_M / compute_center_resolution(window.projection)))
    column_count, row_count = (math.ceil(side / side_px) for side in window.size)
    bands = np.array_split(window.read_rgb(window.size), row_count)
    parts = [part for band in bands for part in np.array_split(band, column_count, axis=1) if _is_usable(part)]
    for index in rng.permutation(len(parts)):
        yield _store_image(parts[index], is_window=True)


def _store_image(image: np.ndarray, is_window: bool = False) -> SampledFrame:
    """Keep the full `image` compressed, since its source cannot return to it."""
    content = np.frombuffer(encode_jpeg(image, _JPEG_QUALITY), np.uint8)
    size = image.shape[1], image.shape[0]

    def decode_image() -> np.ndarray:
        return np.asarray(cv2.imdecode(content, cv2.IMREAD_COLOR))[..., ::-1].copy()

    return SampledFrame(resize_image(image, fit_size(size, MAX_SIDE_PX)).copy(), size, decode_image, is_window)


def _is_usable(image: np.ndarray) -> bool:
    return min(image.shape[:2]) >= MIN_SIDE_PX and cv2.meanStdDev(image)[1].max() >= _MIN_GRAY_DEVIATION
