"""Photos as a source, georeferenced by their geotags and refined by bundle adjustment."""

from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from skymend_client.flight_logs.photos import build_geotag_track
from skymend_client.flight_logs.track import Track
from skymend_client.geometry import pose_adjustment
from skymend_client.geometry.camera import MIN_HEIGHT_M, Camera
from skymend_client.geometry.features import Features
from skymend_client.geometry.geodesy import LocalFrame
from skymend_client.imaging.images import fit_size, read_image, resize_image
from skymend_client.imaging.metadata import Geotag, ImageHeader, read_geotag, read_header
from skymend_client.sources.frame import Frame, Rig, Source, create_thermal_error
from skymend_client.sources.poses import NO_HEADING_WARNING, NO_HEIGHT_WARNING, POSE_SERIES, build_camera
from skymend_common.utils.errors import InputError
from skymend_common.utils.progress import ProgressCallback
from skymend_common.utils.text import decode_file_name

MAX_PHOTO_COUNT = 20_000
_ROLL_DEG_BY_ORIENTATION = {3: 180, 6: -90, 8: 90}
"""The rotation of the upright image relative to the sensor, by EXIF orientation."""


@dataclass(frozen=True)
class PhotoAdjustmentConfig:
    """Settings of photo matching and of height correction.

    No tuning set is recorded. docs/benchmarks/inspection.md evaluates them on the Brighton Beach survey and on
    generated towns.
    """

    image_side_px: int = 1000
    feature_count: int = 1500
    initial_height_m: float = 60.0
    """For photos without a height, until their overlap gives one."""
    estimated_height_scale_error: float = 0.1
    ground_level_fraction_range: tuple[float, float] = (0.015, 0.4)
    """The ground levels, relative to the camera's height, that correct a tagged height."""


_CONFIG = PhotoAdjustmentConfig()


class PhotoSource(Source):
    """The photos at `paths`. `root` is their directory, or the photo itself if there is one."""

    def __init__(
        self,
        root: Path,
        paths: Sequence[Path],
        rig: Rig,
        worker_count: int,
        progress: ProgressCallback,
        quiet: bool = False,
    ) -> None:
        super().__init__(quiet=quiet)
        self._root = root if root.is_dir() else root.parent
        if len(paths) > MAX_PHOTO_COUNT:
            raise InputError(
                f"{root} contains over {MAX_PHOTO_COUNT:,} photos: inspect its subdirectories one at a time",
                code="source_too_many_photos",
            )
        self._headers: dict[Path, ImageHeader] = {}
        for path in paths:
            if header := read_header(path):
                self._headers[path] = header
            else:
                self.skip_image(f"{path} cannot be opened as an image")
        if not self._headers:
            cause = "contains no photo that can be opened" if root.is_dir() else "cannot be opened as an image"
            raise InputError(
                f"{root} {cause}. Give a video, an orthophoto or a directory of photos", code="source_photos_unreadable"
            )
        self._geotags = self._drop_other_bands(
            root, {path: tag for path in self._headers if (tag := read_geotag(path))}
        )
        self.total_count = len(self._headers) + self.skipped_count
        self.cameras: dict[Path, Camera] = {}
        self._initial_heights_m: np.ndarray | None = None
        try:
            self.track = build_geotag_track(list(self._geotags.values()), root)
        except InputError:
            self.add_position_warning("The photos have no GPS tags, so defects are given in pixels.")
        else:
            self._build_cameras(self.track, rig)
            self._adjust_cameras(worker_count, progress)
        self.frames = self._read_frames()

    def _drop_other_bands(self, root: Path, geotags: dict[Path, Geotag]) -> dict[Path, Geotag]:
        """Remove thermal photos, and single bands where there are colour photos. Return the remaining `geotags`."""
        bands = {geotag.band for geotag in geotags.values()}
        if bands == {"thermal"}:
            raise create_thermal_error(root)
        for band in sorted(bands - {"colour"} if "colour" in bands else bands & {"thermal"}):
            paths = [path for path, geotag in geotags.items() if geotag.band == band]
            self.add_warning(
                f"The {band} photos ({len(paths)}, such as {paths[0].name}) were not inspected: models judge colour."
            )
            for path in paths:
                del self._headers[path]
        return {path: geotag for path, geotag in geotags.items() if path in self._headers}

    def _build_cameras(self, track: Track, rig: Rig) -> None:
        has_fix = (np.abs(track.lat) + np.abs(track.lon) > 0.02) & (np.abs(track.lat) <= 90) & np.isfinite(track.lon)
        if missing_count := len(self._headers) - has_fix.sum():
            self.add_position_warning(f"{missing_count} photos have no GPS fix, and get no position.")
        self.track = track = track.select(has_fix)
        if not len(track) or track.photos is None:
            self.track = None
            return
        self.origin = LocalFrame.from_median(track.lat, track.lon)
        self.flight_time = track.clock_start
        surface = rig.surface(self.origin)
        positions = self.origin.to_metres(track.lat, track.lon)
        if track.height_m is None and rig.height_m is None:
            altitudes_m = np.zeros(len(track)) if track.altitude_m is None else track.altitude_m
            self._initial_heights_m = np.nan_to_num(altitudes_m - np.nanmedian(altitudes_m)) + _CONFIG.initial_height_m
        for index, path in enumerate(track.photos):
            header = self._headers[path]
            reading = {name: float(values[index]) for name, values in track.series.items() if name in POSE_SERIES}
            reading |= {"east_m": positions[index, 0], "north_m": positions[index, 1]}
            reading["digital_zoom"] = 1  # A geotag's focal length includes the zoom.
            if reading.get("gimbal_pitch_deg", 0) < -60:  # Near nadir, an image viewer has set the orientation tag.
                orientation_roll_deg = _ROLL_DEG_BY_ORIENTATION.get(header.orientation, 0)
                reading["gimbal_roll_deg"] = np.nan_to_num(reading.get("gimbal_roll_deg", 0)) + orientation_roll_deg
            if self._initial_heights_m is not None:
                reading["height_m"] = self._initial_heights_m[index]
            if not (camera := build_camera(reading, header.upright_size, rig, surface, self._warn_unless_heading)):
                continue
            if calibration := self._geotags[path].calibration:
                calibration = calibration.apply_orientation(header.orientation)
                camera = replace(
                    camera,
                    focal_px=camera.focal_px if rig.focal_35mm else calibration.focal_px,
                    centre_offset_px=calibration.centre_offset_px,
                    distortion=calibration.distortion,
                )
            self.cameras[path] = camera

    def _warn_unless_heading(self, message: str) -> None:
        if message != NO_HEADING_WARNING:  # The adjustment may still estimate the heading.
            self.add_position_warning(message)

    def _adjust_cameras(self, worker_count: int, progress: ProgressCallback) -> None:
        paths = list(self.cameras)
        cameras = list(self.cameras.values())

        def detect_features(index: int) -> Features | None:
            progress("Matching photos", index + 1, len(paths))
            camera = cameras[index]
            reduction = 4 if max(camera.size) >= 3.6 * _CONFIG.image_side_px else 1
            try:
                gray_image = read_image(paths[index], reduction=reduction, grayscale=True)
            except InputError:  # It is reported when its frame is read.
                return None
            gray_image = resize_image(gray_image, fit_size(camera.size, _CONFIG.image_side_px))
            return pose_adjustment.detect_ground_features(camera, gray_image, _CONFIG.feature_count)

        ground_levels_m = np.full(len(cameras), np.nan)
        if len(cameras) > 1:
            with ThreadPoolExecutor(worker_count) as pool:
                ties = pose_adjustment.find_tie_points(cameras, detect_features, pool)
            cameras, ties, rotated_indices = pose_adjustment.adjust_poses(cameras, ties)
            ground_levels_m = pose_adjustment.estimate_ground_levels(cameras, ties)
            if names := sorted(paths[index].name for index in rotated_indices):
                summary = f"{len(names)}: {', '.join(names[:3])}{', ...' * (len(names) > 3)}"
                self.add_warning(
                    f"Photos that are rotated relative to their tags were corrected from their neighbours ({summary})."
                )
        self.cameras = {
            path: corrected
            for path, camera, ground_level_m in zip(paths, cameras, ground_levels_m.tolist(), strict=True)
            if (corrected := self._correct_height(camera, ground_level_m))
        }
        if any(camera.accuracy.heading_deg > 45 for camera in self.cameras.values()):
            self.add_position_warning(NO_HEADING_WARNING)

    def _correct_height(self, camera: Camera, ground_level_m: float) -> Camera | None:
        """Return `camera` with its height measured from `ground_level_m` (NaN if unknown), or None without a height."""
        east, north, up = camera.position_m
        corrected = replace(camera, position_m=(east, north, up - ground_level_m))
        if self._initial_heights_m is None:
            min_fraction, max_fraction = _CONFIG.ground_level_fraction_range
            is_plausible = min_fraction < abs(ground_level_m) / up < max_fraction and not camera.surface.measured
            return corrected if is_plausible else camera
        if up - ground_level_m > MIN_HEIGHT_M:
            self.add_warning("The photos' tags have no height above the ground, so it was measured from their overlap.")
            return replace(corrected, accuracy=replace(camera.accuracy, scale=_CONFIG.estimated_height_scale_error))
        self.add_position_warning(NO_HEIGHT_WARNING)
        return None

    def _read_frames(self) -> Generator[Frame, None, None]:
        """Yield the georeferenced photos in the order of capture, and then the others."""
        for path in {**self.cameras, **self._headers}:
            self.completed_count += 1
            yield self._make_frame(path)

    def _make_frame(self, path: Path) -> Frame:
        get_image = cache(lambda: read_image(path))
        return Frame(
            decode_file_name(path.relative_to(self._root).as_posix()),
            self._headers[path].upright_size,
            lambda size: resize_image(get_image(), size),
            projection=self.cameras.get(path),
        )
