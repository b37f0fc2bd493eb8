"""A stub segmenter returns a function of a pixel's colour, so a warped result can be compared with a direct one."""

import threading
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from functools import cache, partial

import cv2
import numpy as np
import pytest

from skymend_client.geometry import homography
from skymend_client.geometry.camera import Camera, PlanarProjection
from skymend_client.imaging.images import resize_image
from skymend_client.inspection.analysis import keyframes as keyframes_module
from skymend_client.inspection.analysis.frame_selection import FrameSelector
from skymend_client.inspection.analysis.keyframes import KeyframeSegmenter
from skymend_client.inspection.pipeline import analyze_frames
from skymend_client.sources.frame import Frame, Source
from skymend_client.sources.tiling import Tiling

FRAME_SIZE = 480, 272
MAP_SIZE = 240, 136
GRID = 4, 4


@cache
def get_ground(seed=0):
    """Return an RGB texture of 2,400 x 1,600 px. Its first channel varies slowly, and determines the class."""
    generator = np.random.default_rng(seed)
    layers = [
        cv2.resize(generator.uniform(0, 255, (1600 // step, 2400 // step)), (2400, 1600), interpolation=cv2.INTER_CUBIC)
        for step in (50, 8, 20)
    ]
    return np.dstack(layers).clip(0, 255).astype(np.uint8)


def create_frame(x, y=0, time_s=0.0, pose_error_px=0, scale=1.0, seed=0):
    """Return the view whose top left corner is (`x`, `y`) on the ground. Its projection is off by `pose_error_px`."""
    to_ground = homography.make_translation(x, y) @ homography.make_scaling(scale, scale)
    image = homography.warp_image(get_ground(seed), np.linalg.inv(to_ground), FRAME_SIZE)
    projection = PlanarProjection(homography.make_translation(pose_error_px, 0) @ to_ground, FRAME_SIZE)
    return Frame("frame", FRAME_SIZE, partial(resize_image, image), time_s, projection)


class ColourSegmenter:
    def __init__(self):
        self.boxes = []
        self.is_released = threading.Event()
        self.is_released.set()

    def segment_frame(self, frame, grid, box=(0, 0, 1, 1)):
        self.boxes.append(box)
        assert self.is_released.wait(30)
        left, top, right, bottom = np.round(np.multiply(box, MAP_SIZE * 2)).astype(int)
        probability = frame.read_rgb(MAP_SIZE)[top:bottom, left:right, 0] / np.float32(255)
        return np.dstack([probability, 1 - probability])


class SegmentingAnalyzer:
    def __init__(self, keyframes):
        self.analyze_frame = keyframes.segment_frame


@pytest.fixture
def segmenter():
    return ColourSegmenter()


@pytest.fixture
def keyframes(segmenter):
    with closing(KeyframeSegmenter(segmenter, 2)) as keyframe_segmenter:
        yield keyframe_segmenter


def segment_frames(keyframes, frames):
    results = []
    for frame in frames:
        is_covered = keyframes.plan_frame(frame, GRID)
        results.append(keyframes.segment_frame(frame, GRID))
        assert not (results[-1].any(axis=2) & ~is_covered).any()
    return results


def compute_error(frame, probabilities):
    """Return the mean difference from a direct segmentation, over the covered pixels."""
    return np.abs(probabilities - ColourSegmenter().segment_frame(frame, GRID))[probabilities.any(axis=2)].mean()


def run_pipeline(frames, segmenter, worker_count=2, is_live=False, every_frame=False):
    source = Source(is_continuous=True, is_live=is_live)
    source.frames = (frame for frame in frames)
    with closing(KeyframeSegmenter(segmenter, 2, worker_count, is_live)) as keyframes:
        selector = FrameSelector(source, Tiling(96), every_frame, keyframes=keyframes)
        return selector, list(
            filter(None, analyze_frames(source, selector, SegmentingAnalyzer(keyframes), worker_count))
        )


def test_hover_needs_one_keyframe(keyframes):
    frames = [create_frame(100 + index % 3, 100 - index % 2, time_s=index) for index in range(12)]
    results = segment_frames(keyframes, frames)
    assert keyframes.keyframe_count == 1
    np.testing.assert_allclose(results[-1].sum(axis=2), 1, atol=1e-5)
    assert results[-1].dtype == np.float32


def test_flight_segments_only_new_ground(keyframes, segmenter):
    frames = [create_frame(40 * index) for index in range(21)]
    results = segment_frames(keyframes, frames)
    ground_width = (800 + FRAME_SIZE[0]) / FRAME_SIZE[0]
    assert sum((right - left) * (bottom - top) for left, top, right, bottom in segmenter.boxes) < 1.3 * ground_width
    assert max(map(compute_error, frames, results)) < 0.02
    assert min(result.any(axis=2).mean() for result in results) >= 0.7


def test_return_lane_reuses_keyframes(keyframes):
    segment_frames(keyframes, [create_frame(80 * index) for index in range(9)])
    keyframe_count = keyframes.keyframe_count
    frames = [create_frame(80 * index, 20) for index in range(8, -1, -1)]
    assert max(map(compute_error, frames, segment_frames(keyframes, frames))) < 0.02
    assert keyframes.keyframe_count == keyframe_count


@pytest.mark.parametrize("pose_error_px", [4, 60])
def test_pose_error_is_corrected(keyframes, pose_error_px):
    frame = create_frame(230, 100, pose_error_px=pose_error_px)
    assert compute_error(frame, segment_frames(keyframes, [create_frame(200, 100), frame])[1]) < 0.02
    assert keyframes.keyframe_count == 1


@pytest.mark.parametrize("options", [{"seed": 1}, {"scale": 0.5}], ids=["other content", "other scale"])
def test_mismatched_keyframe_is_rejected(keyframes, options):
    frame = create_frame(0, **options)
    result = segment_frames(keyframes, [create_frame(0), frame])[1]
    assert keyframes.keyframe_count == 2
    assert result.any(axis=2).all()
    assert compute_error(frame, result) < 0.005


def test_changed_region_is_uncovered(keyframes):
    frame = create_frame(0)
    image = frame.read_rgb(FRAME_SIZE).copy()
    image[100:180, 200:280] = 255
    result = segment_frames(keyframes, [frame, replace(frame, read_rgb=partial(resize_image, image))])[1]
    assert not result[60:80, 110:130].any()
    assert result.any(axis=2).mean() > 0.9


def test_sky_does_not_cause_keyframes(keyframes):
    camera = Camera((0, 0, 40), 0, -20, 0, 300, FRAME_SIZE)
    segment_frames(keyframes, [replace(create_frame(0, time_s=3 * index), projection=camera) for index in range(4)])
    assert keyframes.keyframe_count == 1


def test_least_recently_used_keyframe_is_evicted(keyframes, monkeypatch):
    monkeypatch.setattr(keyframes_module, "_CONFIG", keyframes_module.KeyframeConfig(max_keyframe_count=2))
    segment_frames(keyframes, [create_frame(x) for x in (0, 600, 0, 1200, 0)])
    assert keyframes.keyframe_count == 3
    segment_frames(keyframes, [create_frame(600)])
    assert keyframes.keyframe_count == 4


def test_segmenter_error_reaches_frame(keyframes, segmenter):
    segmenter.segment_frame = lambda *_: 1 / 0
    with pytest.raises(ZeroDivisionError):
        segment_frames(keyframes, [create_frame(0)])


def test_uncovered_ground_is_not_counted_as_observed(segmenter):
    selector, results = run_pipeline([create_frame(80 * index, time_s=index) for index in range(12)], segmenter)
    seen_counts = []
    for x in range(500, 1300, 80):
        columns = [(x - 80 * round(selected.frame.time_s)) // 2 for selected, _ in results]
        visible = [
            result[68, column] for column, (_, result) in zip(columns, results, strict=True) if 0 <= column < 240
        ]
        seen_counts.append((len(visible), np.any(visible, axis=1).sum()))
        assert selector.get_observation_count(False, x, 136) == pytest.approx(seen_counts[-1][1])
    assert any(covered_count < visible_count for visible_count, covered_count in seen_counts)


@pytest.mark.parametrize("is_live", [False, True])
@pytest.mark.parametrize("frame_count", [2, 5])
def test_last_frame_is_covered(segmenter, is_live, frame_count):
    frames = [create_frame(80 * index, time_s=index) for index in range(frame_count)]
    selected, result = run_pipeline(frames, segmenter, is_live=is_live)[1][-1]
    assert selected.frame.time_s == frame_count - 1
    assert result.any(axis=2).all()


def test_ground_is_segmented_before_leaving_view(segmenter):
    frames = [create_frame(0), create_frame(100, time_s=1), create_frame(100, 900, time_s=2)]
    assert run_pipeline(frames, segmenter)[1][1][1].any(axis=2).all()


def test_recording_does_not_depend_on_worker_count():
    def run_flight(worker_count):
        frames = [create_frame(30 * index, 4 * index, time_s=index / 5) for index in range(24)]
        return [result for _, result in run_pipeline(frames, ColourSegmenter(), worker_count, every_frame=True)[1]]

    np.testing.assert_array_equal(run_flight(1), run_flight(4))


def test_live_frame_does_not_wait_for_keyframe(segmenter):
    segmenter.is_released.clear()
    with closing(KeyframeSegmenter(segmenter, 2, is_live=True)) as keyframes:
        assert not np.any(segment_frames(keyframes, [create_frame(index) for index in range(3)]))
        segmenter.is_released.set()
        frame = create_frame(3)
        assert keyframes.plan_frame(frame, GRID, is_final=True).all()
        assert compute_error(frame, keyframes.segment_frame(frame, GRID)) < 0.02
        assert keyframes.keyframe_count == 1


@pytest.mark.parametrize(("every_frame", "expected_count"), [(False, 0), (True, 6)])
def test_near_duplicates_are_marked(segmenter, every_frame, expected_count):
    frames = [create_frame(0, time_s=index / 4) for index in range(9)]
    results = run_pipeline(frames, segmenter, every_frame=every_frame)[1]
    assert sum(selected.frame.is_near_duplicate for selected, _ in results) == expected_count


def test_compute_once_reuses_value_for_same_ground_and_key():
    reference = create_frame(0)
    assert reference.compute_once("roof", np.array([200, 100]), 50, lambda: "first") == "first"
    (analysis := Future()).set_result(None)
    frame = create_frame(40)
    frame.region_cache.set_reference(reference.region_cache, analysis)
    cases = [("roof", 160, 50), ("roof", 200, 50), ("roof", 160, 80), ("road", 160, 50)]
    values = [frame.compute_once(key, np.array([x, 100]), side_px, lambda: "new") for key, x, side_px in cases]
    assert values == ["first", "new", "new", "new"]
