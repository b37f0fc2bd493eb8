"""Towns whose defects are painted magenta, and a stub detector of that colour. Any error is then the inspection's."""

import csv
from dataclasses import replace
from functools import cache

import av
import numpy as np

from skymend.town import Camera, Pose, Town
from skymend_client.inference.detector import CropAssessment, DamageSupport
from skymend_client.inspection.analysis.frame_analyzer import FrameAnalyzer
from skymend_client.inspection.analysis.frame_segmenter import FrameSegmenter
from skymend_client.inspection.analysis.frame_selection import FrameSelector
from skymend_client.inspection.run import InspectionMetadata, InspectionRun, lock_output_directory
from skymend_client.sources.factory import FlightLog, open_source
from skymend_client.sources.frame import Rig
from skymend_client.sources.tiling import Tiling
from skymend_common.model.head import TilePredictions
from skymend_common.utils.progress import no_op_progress

MAGENTA = 250, 90, 250
CAMERA = Camera(640, 360)


def is_paint(image):
    return np.minimum(image[..., 0], image[..., 2]).astype(int) - image[..., 1] > 75


class PaintDetector:
    """Classifies every tile as `object_name`, and as damaged where it contains magenta."""

    tile_px = 96

    has_surface_head = False

    def __init__(self, object_name="road", has_decoder=True):
        self.object_name = object_name
        self.surface_objects = () if object_name == "unknown" else (object_name,)
        self._support = DamageSupport(object_name != "other", has_decoder and object_name != "other")

    def get_damage_support(self, object_name):
        return self._support

    def assess_crops(self, crops, object_name):
        logits = np.where(is_paint(crops[:, ::2, ::2]).mean(axis=(1, 2)) > 0.004, 4.0, -4.0)
        return CropAssessment(logits, np.ones(len(crops), bool), np.zeros(len(crops)), np.ones(len(crops)))

    def compute_damage_logits(self, image, object_name):
        return np.where(is_paint(image), 2.0, -2.0)

    def extract_damage_mask(self, logits, object_name):
        return logits > 0

    def predict(self, tiles):
        is_damaged = is_paint(tiles[:, ::2, ::2]).mean(axis=(1, 2)) > 0.004
        objects = np.full(len(tiles), self.object_name)
        return TilePredictions(objects, np.ones(len(tiles)), np.where(is_damaged, 0.9, 0.1), is_damaged)

    def predict_mask(self, image, object_name):
        return is_paint(image)


def paint_defects(town):
    image = town.image.copy()
    image[town.damage_mask > 0] = MAGENTA
    return replace(town, image=image, defects=tuple(replace(defect, object="road") for defect in town.defects))


@cache
def build_small_town(defect_count=6):
    return paint_defects(Town.generate(3, blocks=(1, 1), defects_per_block=defect_count))


def plan_straight_flight(duration_s=5.0, rate_hz=6, yaw_deg=90.0, pitch_deg=-90.0, east_m=6.0):
    """Return the poses of a flight eastwards over the small town at 10 m/s, starting at `east_m`."""
    times_s = np.arange(0, duration_s, 1 / rate_hz).tolist()
    return [Pose(time_s, east_m + 10 * time_s, 24, 42, yaw_deg, pitch_deg) for time_s in times_s]


def encode_images(path, images, times_s=None, rotation=0, **metadata):
    """Encode `images` as an H.264 video at `path`, at 6 frames per second unless `times_s` is given."""
    times_s = np.arange(len(images)) / 6 if times_s is None else times_s
    with av.open(str(path), "w", options={"movflags": "faststart"} if path.suffix == ".mp4" else {}) as video:
        video.metadata.update(metadata)
        height, width = images[0].shape[:2]
        stream = video.add_stream("libx264", 1000, {"preset": "ultrafast", "crf": "18"}, width=width, height=height)
        if rotation:
            stream.set_display_rotation(rotation)
        for image, time_s in zip(images, times_s, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "rgb24")
            frame.pts = round(time_s * 1000)
            video.mux(stream.encode(frame))
        video.mux(stream.encode())
    return path


def inspect_painted_scene(
    source,
    output_directory,
    log=None,
    offset_s=None,
    every_frame=False,
    regions=(),
    detector=None,
    rig=None,
    progress=no_op_progress,
    **analyzer_options,
):
    """Inspect `source` with a `PaintDetector`. `analyzer_options` are passed to `FrameAnalyzer`."""
    detector = detector or PaintDetector()
    tiling = Tiling(detector.tile_px, 8.0)
    with lock_output_directory(output_directory):
        frame_source = open_source(
            source,
            FlightLog(log, offset_s),
            rig or Rig(),
            tiling,
            every_frame=every_frame,
            worker_count=1,
            progress=no_op_progress,
        )
        metadata = InspectionMetadata(str(source), "paint.model", (detector.object_name,), regions=regions)
        run = InspectionRun(output_directory, metadata, frame_source, FrameSelector(frame_source, tiling, every_frame))
        return run.execute(
            FrameAnalyzer(detector, FrameSegmenter(detector, tiling), tiling, **analyzer_options), 2, progress
        )


def read_csv_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))
