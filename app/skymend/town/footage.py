"""Save a flight over the town as a drone or a mapping program would: video with an SRT, photos, or a GeoTIFF."""

from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from skymend.town.survey import Camera, Pose, photograph
from skymend.town.town import CRS, GROUND_ALTITUDE_M, SOUTH_WEST, Town
from skymend_client.fusion.geotags import write_geotagged_image
from skymend_client.mapping.inputs.survey import Shot
from skymend_common.utils.atomic import atomic_path, write_atomic

START_TIME = datetime(2026, 6, 1, 10)
_DEFAULT_CAMERA = Camera()
_CUE_TEMPLATE = """{number}
{begin} --> {end}
<font size="28">FrameCnt: {number}, DiffTime: {step_ms}ms
{clock}
[iso: 100] [shutter: 1/1000.0] [fnum: 2.8] [ev: 0] [focal_len: {focal:.2f}] [latitude: {lat:.7f}] \
[longitude: {lon:.7f}] [rel_alt: {pose.height_m:.3f} abs_alt: {altitude_m:.3f}] \
[gb_yaw: {pose.yaw_deg:.1f} gb_pitch: {pose.pitch_deg:.1f} gb_roll: 0.0] </font>

"""


def write_video(
    town: Town, poses: Sequence[Pose], path: Path, camera: Camera = _DEFAULT_CAMERA, preset: str = "ultrafast"
) -> Path:
    """Write one frame per pose as H.264, with a DJI SRT of the same stem. `preset` is x264's."""
    images = (photograph(town, camera, pose) for pose in poses)
    encode_video(images, poses, path, camera, preset=preset, crf="21", g="30")
    write_srt(poses, path.with_suffix(".srt"), camera)
    return path


def encode_video(
    images: Iterable[np.ndarray], poses: Sequence[Pose], path: Path, camera: Camera, **x264_options: str
) -> None:
    with atomic_path(path) as temporary_path, av.open(str(temporary_path), "w") as video:
        rate = Fraction(1 / _get_frame_interval_s(poses)).limit_denominator(1001)
        stream = video.add_stream("libx264", rate, x264_options, width=camera.width_px, height=camera.height_px)
        for image in images:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        video.mux(stream.encode())


def write_srt(poses: Sequence[Pose], path: Path, camera: Camera = _DEFAULT_CAMERA) -> Path:
    """Write evenly timed poses as DJI's subtitles, which start at the first pose."""

    def format_timestamp(time_s: float) -> str:
        return (
            (datetime.min + timedelta(seconds=time_s - poses[0].time_s))
            .time()
            .isoformat("milliseconds")
            .replace(".", ",")
        )

    step_s = _get_frame_interval_s(poses)
    positions_lonlat = Town.to_lonlat([(pose.east_m, pose.north_m) for pose in poses])
    cues = (
        _CUE_TEMPLATE.format(
            number=number,
            begin=format_timestamp(pose.time_s),
            end=format_timestamp(pose.time_s + step_s),
            step_ms=round(step_s * 1000),
            clock=(START_TIME + timedelta(seconds=pose.time_s)).isoformat(" ", "milliseconds"),
            focal=camera.focal_35mm,
            lat=lat,
            lon=lon,
            pose=pose,
            altitude_m=GROUND_ALTITUDE_M + pose.height_m,
        )
        for number, (pose, (lon, lat)) in enumerate(zip(poses, positions_lonlat, strict=True), 1)
    )
    write_atomic(path, "".join(cues))
    return path


def write_photos(town: Town, poses: Sequence[Pose], output_directory: Path, camera: Camera = _DEFAULT_CAMERA) -> Path:
    """Write one JPEG per pose, with its position in EXIF and its height and gimbal angles in DJI's XMP."""
    for number, pose in enumerate(poses, 1):
        lon, lat = Town.to_lonlat((pose.east_m, pose.north_m))
        path = output_directory / f"DJI_{number:04}.JPG"
        size = camera.width_px, camera.height_px
        position = lat, lon, GROUND_ALTITUDE_M + pose.height_m, pose.height_m
        shot = Shot(
            path.name, path, size, "Generated town", camera.focal_35mm, *position, pose.yaw_deg, pose.pitch_deg, 0
        )
        write_geotagged_image(shot, photograph(town, camera, pose), START_TIME + timedelta(seconds=pose.time_s))
    return output_directory


def write_orthophoto(town: Town, path: Path, repeat_count: int = 1) -> Path:
    """Write a tiled GeoTIFF. It holds `repeat_count` by `repeat_count` copies of the town, defects included."""
    import rasterio
    from rasterio.windows import Window

    height, width = town.image.shape[:2]
    transform = rasterio.Affine(
        town.resolution_m, 0, SOUTH_WEST[0], 0, -town.resolution_m, SOUTH_WEST[1] + town.size_m[1]
    )
    layout = {"tiled": True, "blockxsize": 320, "blockysize": 320, "compress": "jpeg", "photometric": "ycbcr"}
    shape = {"width": width * repeat_count, "height": height * repeat_count, "count": 3, "dtype": "uint8"}
    bands = np.ascontiguousarray(town.image.transpose(2, 0, 1))
    with (
        atomic_path(path) as temporary_path,
        rasterio.open(
            temporary_path, "w", "GTiff", crs=CRS, transform=transform, jpeg_quality=90, **shape, **layout
        ) as file,
    ):
        for row, column in np.ndindex(repeat_count, repeat_count):
            file.write(bands, window=Window(column * width, row * height, width, height))
    return path


def _get_frame_interval_s(poses: Sequence[Pose]) -> float:
    return poses[1].time_s - poses[0].time_s if len(poses) > 1 else 1.0
