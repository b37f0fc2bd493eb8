"""Re-encode a video with the final repair list's outlines drawn on it."""

import bisect
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import shapely

from skymend_client.geometry.camera import Camera, PlanarProjection, Projection, compute_footprint
from skymend_client.imaging.images import fit_size
from skymend_client.inspection.results.record import Defect
from skymend_client.sources.frame import Frame
from skymend_common.utils.atomic import atomic_path

_MAX_SIDE_PX = 1920
_TIME_BASE_S = Fraction(1, 90_000)
_GRADE_COLOURS = {1: (246, 214, 107), 2: (240, 160, 60), 3: (232, 80, 32), 4: (220, 20, 70)}


def write_annotated_video(
    path: Path,
    frames: Iterable[Frame],
    defects: Sequence[Defect],
    mosaic_projections: Mapping[float, Projection],
    frame_rate: float,
) -> None:
    """Write `frames` to `path` as H.264, with `defects` drawn on them.

    A frame without a position is projected by interpolating `mosaic_projections`, which is keyed by time in seconds.
    """
    defect_tree = shapely.STRtree([defect.outline for defect in defects])
    registered_times_s = sorted(mosaic_projections)
    with (
        atomic_path(path) as temporary_path,
        av.open(str(temporary_path.absolute()), "w", options={"movflags": "faststart"}) as container,
    ):
        options = {"preset": "veryfast", "crf": "23"}
        stream = container.add_stream("h264", Fraction(frame_rate).limit_denominator(1001), options=options)
        assert isinstance(stream, av.VideoStream)
        stream.codec_context.time_base = _TIME_BASE_S
        pts = -1
        for frame in frames:
            if pts < 0:
                stream.width, stream.height = (max(2, side // 2 * 2) for side in fit_size(frame.size, _MAX_SIDE_PX))
            image = frame.read_rgb((stream.width, stream.height)).copy()
            time_s = frame.time_s or 0
            projection = frame.projection or _interpolate_projection(mosaic_projections, registered_times_s, time_s)
            if projection:
                footprint = compute_footprint(projection)
                for index in defect_tree.query(footprint.buffer(0.3 * footprint.length / 4)):
                    if defects[index].located == projection.is_georeferenced:
                        _draw_defect(image, defects[index], projection)
            video_frame = av.VideoFrame.from_ndarray(image, "rgb24")
            pts = max(pts + 1, round(time_s / _TIME_BASE_S))
            video_frame.pts = pts
            video_frame.time_base = _TIME_BASE_S
            container.mux(stream.encode(video_frame))
        container.mux(stream.encode())


def _interpolate_projection(
    projections: Mapping[float, Projection], sorted_times_s: list[float], time_s: float
) -> Projection | None:
    if not sorted_times_s:
        return None
    index = max(0, bisect.bisect_right(sorted_times_s, time_s) - 1)
    start_s = sorted_times_s[index]
    end_s = sorted_times_s[min(index + 1, len(sorted_times_s) - 1)]
    start = projections[start_s]
    end = projections[end_s]
    if end_s == start_s or not (isinstance(start, PlanarProjection) and isinstance(end, PlanarProjection)):
        return start
    difference = end.matrix - start.matrix
    if np.abs(difference).max() > min(start.size) / 2:
        return start  # A scene cut, not camera motion.
    return PlanarProjection(start.matrix + difference * (time_s - start_s) / (end_s - start_s), start.size)


def _draw_defect(image: np.ndarray, defect: Defect, projection: Projection) -> None:
    image_size = image.shape[1::-1]
    rings = []
    for ring in shapely.get_rings(shapely.get_parts(defect.outline)):
        points = shapely.get_coordinates(ring)
        if isinstance(projection, Camera):
            pixels = projection.to_pixels(points, defect.height_m)
        else:
            pixels = projection.to_pixels(points)
        if np.isfinite(pixels).all():
            rings.append(np.clip(pixels * image_size / projection.size, -1e5, 1e5).round().astype(np.int32))
    vertices = np.concatenate([np.empty((0, 2), np.int32), *rings])
    visible_vertices = vertices[((vertices >= 0) & (vertices < image_size)).all(axis=1)]
    if not len(visible_vertices):
        return
    colour = _GRADE_COLOURS[defect.grade]
    cv2.polylines(image, rings, True, colour, 2, cv2.LINE_AA)
    ascii_name = unicodedata.normalize("NFKD", defect.object).encode("ascii", "ignore").decode()
    label = f"{defect.id} {ascii_name} grade {defect.grade}" + (f" {defect.area_m2:.1f} m2" if defect.area_m2 else "")
    font_scale = max(0.4, image_size[0] / 2800)
    (width, height), _ = cv2.getTextSize(label, cv2.FONT_HERSHEY_SIMPLEX, font_scale, 1)
    x = int(min(visible_vertices[:, 0].min(), image_size[0] - width - 6))
    y = int(max(visible_vertices[:, 1].min() - 4, height + 8))
    cv2.rectangle(image, (x, y - height - 8), (x + width + 6, y), (23, 35, 46), -1)
    cv2.putText(image, label, (x + 3, y - 5), cv2.FONT_HERSHEY_SIMPLEX, font_scale, colour, 1, cv2.LINE_AA)
