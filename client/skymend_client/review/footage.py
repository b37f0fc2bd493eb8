"""Split raw video and photos into the tiles that an inspection would classify."""

import logging
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from skymend_client.geometry.camera import Camera, compute_center_resolution
from skymend_client.imaging.crops import encode_jpeg
from skymend_client.imaging.file_names import IMAGE_SUFFIXES, STILL_SUFFIXES
from skymend_client.imaging.images import fit_size
from skymend_client.imaging.metadata import read_image_size
from skymend_client.review.labels import compute_content_key
from skymend_client.sources.factory import FlightLog, find_photos, find_videos, open_source
from skymend_client.sources.frame import Frame, Rig, Source
from skymend_client.sources.tiling import DEFAULT_TILE_M, MIN_SAMPLE_DATA_FRACTION, Tiling, compute_valid_tiles
from skymend_client.sources.video import VideoSource
from skymend_common.utils.errors import InputError
from skymend_common.utils.progress import ProgressCallback

MAX_TILES = 50_000
TILE_JPEG_QUALITY = 92

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SamplingConfig:
    """How footage is sampled into tiles. No benchmark tunes these values."""

    max_single_tile_px: int = 800
    """A photo with no longer side is used as one tile."""
    stored_tile_px: int = 448
    tiles_per_short_side: int = 5
    """Sets the tile size on the ground if neither the user, a model nor existing labels do."""
    frame_interval_s: float = 2.0
    min_frames_per_video: int = 8
    """A short video is sampled more often than `frame_interval_s`, to reach this count."""
    min_frame_difference: float = 1.5
    """A frame is a duplicate unless its thumbnail differs from the last one by more grey levels on average."""
    thumbnail_px: int = 96
    max_frame_count: int = 200
    """Of the whole frames that are kept for clicks, apart from small photos."""
    stored_frame_px: int = 2048


_CONFIG = SamplingConfig()


@dataclass(frozen=True)
class Tile:
    path: Path
    name: str
    side_m: float | None = None


@dataclass(frozen=True)
class WholeFrame:
    """An image on which surfaces are clicked and damage is outlined."""

    path: Path
    name: str
    tile_px: float


class Footage:
    """The videos, photos and orthophotos in `source`, a file or a directory, except those in `label_directory`.

    An unreadable file is logged, and counted in `warnings`.
    """

    def __init__(self, source: Path, label_directory: Path, flight_log: FlightLog) -> None:
        self.tile_m: float | None = None
        """A tile's side on the ground. If it is None, frames are split 4 by 4."""
        self.may_choose_scale = False
        """Whether the first frame with a position sets `tile_m`."""
        self.frames: list[WholeFrame] = []
        """It grows while `iter_tiles` runs."""
        self._stored_frame_count = 0
        self._root = source.resolve() if source.is_dir() else source.resolve().parent
        self._flight_log = flight_log
        self._skipped_count = 0
        self._warnings: dict[str, None] = {}
        """An ordered set."""
        if source.is_dir():
            self.photos = find_photos(source)
            self.videos = find_videos(source)
        else:
            is_photo = source.suffix.lower() in STILL_SUFFIXES
            self.photos = [source.resolve()] if is_photo else []
            self.videos = [] if is_photo else [source.resolve()]
        if label_directory.resolve().is_relative_to(self._root):
            excluded_directory = source / label_directory.resolve().relative_to(self._root)
            self.photos = [path for path in self.photos if not path.is_relative_to(excluded_directory)]
        random.Random(0).shuffle(self.photos)  # The first batch of tiles is then a representative sample.

    @property
    def warnings(self) -> list[str]:
        warnings = list(self._warnings)
        if self._skipped_count:
            warnings.append(f"{self._skipped_count} of the files could not be used. The terminal names them.")
        return warnings

    def count_skipped(self, count: int = 1) -> None:
        """Add `count` to the number of unusable files."""
        self._skipped_count += count

    def iter_tiles(self, tile_directory: Path, progress: ProgressCallback) -> Iterator[Tile]:
        """Yield small photos unchanged, and the tiles of all other files, which are written to `tile_directory`."""
        for path in self.photos + self.videos:
            try:
                if not path.resolve().is_relative_to(self._root):
                    raise InputError(
                        f"{path} links to outside {self._root}, and is not shown: copy the file in",
                        code="review_link_outside_source",
                    )
                if path.suffix.lower() in IMAGE_SUFFIXES and _is_single_tile(path):
                    if size := read_image_size(path):
                        self.frames.append(WholeFrame(path, path.stem, max(size)))
                    yield Tile(path, path.stem)
                else:
                    yield from self._iter_file_tiles(path, tile_directory, progress)
            except InputError as error:
                if len(self.photos) + len(self.videos) == 1:
                    raise
                log.warning("%s", error)
                self.count_skipped()

    def _iter_file_tiles(self, path: Path, tile_directory: Path, progress: ProgressCallback) -> Iterator[Tile]:
        tiling = Tiling(_CONFIG.stored_tile_px, self.tile_m)
        source = open_source(path, self._flight_log, Rig(), tiling, progress=progress, preview=True)
        next_frame_time_s = 0.0
        for frame in self._sample_frames(source) if isinstance(source, VideoSource) else source.frames:
            if self.may_choose_scale and frame.projection:
                self.tile_m = _choose_tile_m(source, frame)
                self.may_choose_scale = False
            name = f"{path.stem} {frame.time_s:.1f}s" if frame.time_s is not None else path.stem
            name = frame.name if frame.grid else name
            if self._stored_frame_count < _CONFIG.max_frame_count and (frame.time_s or 0) >= next_frame_time_s:
                self._store_frame(frame, name, tile_directory)
                if isinstance(source, VideoSource):
                    interval_s = (source.video.duration_s or 0) * len(self.videos) / _CONFIG.max_frame_count
                    next_frame_time_s = (frame.time_s or 0) + interval_s
            yield from self._split_frame(frame, name, tile_directory)
        if not source.is_complete:
            self._warnings[f"{path.name} is truncated or damaged, so only a part of it is available."] = None

    def _sample_frames(self, source: VideoSource) -> Iterator[Frame]:
        """Yield frames at an interval that keeps all videos within `MAX_TILES`, without near-duplicates."""
        video = source.video
        duration_s = video.duration_s or _CONFIG.frame_interval_s * _CONFIG.min_frames_per_video
        max_frame_count = MAX_TILES / (2 * _CONFIG.tiles_per_short_side**2) / len(self.videos)
        preferred_interval_s = min(_CONFIG.frame_interval_s, duration_s / _CONFIG.min_frames_per_video)
        interval_s = max(preferred_interval_s, duration_s / max_frame_count)
        next_time_s = 0.0
        last_thumbnail = None
        for frame in source.read_frames("NONKEY" if video.measure_keyframe_interval_s() <= interval_s else "NONREF"):
            if (time_s := frame.time_s or 0) >= next_time_s:
                next_time_s = time_s + interval_s
                thumbnail = frame.read_gray(_CONFIG.thumbnail_px)
                if (
                    last_thumbnail is None
                    or last_thumbnail.shape != thumbnail.shape
                    or cv2.absdiff(thumbnail, last_thumbnail).mean() > _CONFIG.min_frame_difference
                ):
                    last_thumbnail = thumbnail
                    yield frame

    def _store_frame(self, frame: Frame, name: str, directory: Path) -> None:
        size = fit_size(frame.size, _CONFIG.stored_frame_px)
        content = encode_jpeg(frame.read_rgb(size), TILE_JPEG_QUALITY)
        path = directory / f"frame-{compute_content_key(content)}.jpg"
        if not path.exists():
            path.write_bytes(content)
            is_georeferenced = frame.projection and frame.projection.is_georeferenced
            grid = Tiling(_CONFIG.stored_tile_px, self.tile_m if is_georeferenced else None).choose_grid(frame)
            self.frames.append(WholeFrame(path, name, math.sqrt(math.prod(size) / math.prod(grid))))
            self._stored_frame_count += 1

    def _split_frame(self, frame: Frame, name: str, tile_directory: Path) -> Iterator[Tile]:
        side_m = self.tile_m if frame.projection and frame.projection.is_georeferenced else None
        if self.tile_m and not side_m:
            warning = "Frames without a position are split 4 by 4, as in inspect. A flight log gives a video positions."
            self._warnings[warning] = None
        grid = Tiling(_CONFIG.stored_tile_px, side_m).choose_grid(frame)
        image = frame.read_rgb(fit_size(frame.size, max(grid) * _CONFIG.stored_tile_px) if side_m else frame.size)
        x_edges, y_edges = (
            np.linspace(0, side, count + 1).astype(int) for side, count in zip(image.shape[1::-1], grid, strict=True)
        )
        for row, column in np.argwhere(compute_valid_tiles(frame, grid, MIN_SAMPLE_DATA_FRACTION)).tolist():
            if column < frame.overlap_tiles[0] or row < frame.overlap_tiles[1]:
                continue
            crop = image[y_edges[row] : y_edges[row + 1], x_edges[column] : x_edges[column + 1]]
            content = encode_jpeg(crop, TILE_JPEG_QUALITY)
            path = tile_directory / f"{compute_content_key(content)}.jpg"
            if not path.exists():
                path.write_bytes(content)
                yield Tile(path, f"{name} {chr(ord('A') + row)}{column + 1}", side_m)


def _choose_tile_m(source: Source, frame: Frame) -> float | None:
    """Return a tile side for the cruise height of `source`, which may be above the height of `frame`."""
    camera = frame.projection
    if not isinstance(camera, Camera):
        return DEFAULT_TILE_M if camera and camera.is_georeferenced else None
    side_m = compute_center_resolution(camera) * min(frame.size) / _CONFIG.tiles_per_short_side
    return float(f"{side_m * max(1, (source.cruise_height_m or 0) / camera.position_m[2]):.2g}")


def _is_single_tile(path: Path) -> bool:
    """False for an unreadable file, whose error `open_source` then reports."""
    size = read_image_size(path)
    return size is not None and max(size) <= _CONFIG.max_single_tile_px
