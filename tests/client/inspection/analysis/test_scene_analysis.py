"""Scene analysis with a stub detector that reads objects and damage from flat colours."""

from functools import partial

import cv2
import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from skymend_client.geometry.camera import PlanarProjection
from skymend_client.imaging.images import resize_image
from skymend_client.inference.detector import DamageSupport
from skymend_client.inference.surfaces import find_best_classes, smooth_probabilities
from skymend_client.inspection.analysis.association import Observation, TrackAssociator
from skymend_client.inspection.analysis.buildings import select_confident_roofs, separate_buildings
from skymend_client.inspection.analysis.crack_distractors import find_foliage, is_straight_boundary
from skymend_client.inspection.analysis.defect_track import GroundDetection
from skymend_client.inspection.analysis.frame_analyzer import FrameAnalyzer
from skymend_client.inspection.analysis.frame_segmenter import FrameSegmenter
from skymend_client.inspection.analysis.surface_damage import _cover_with_windows
from skymend_client.sources.frame import Frame
from skymend_client.sources.tiling import Tiling
from tests.support.painted_scenes import MAGENTA, PaintDetector, is_paint

COLOURS = {"roof": (200, 40, 40), "road": (100, 100, 100), "lawn": (40, 160, 40), "unknown": (0, 0, 200)}


class ColourDetector(PaintDetector):
    """Roofs have a classifier, roads have a decoder, and lawns have neither."""

    has_surface_head = True

    def __init__(self):
        self.surface_objects = "roof", "road", "lawn"

    def get_damage_support(self, object_name):
        supports = {"roof": DamageSupport(True, False, 88), "road": DamageSupport(False, True, None, 128)}
        return supports.get(object_name, DamageSupport())

    def segment_surfaces(self, image, scales):
        pixels = cv2.inpaint(image[2::4, 2::4].copy(), is_paint(image[2::4, 2::4]).astype(np.uint8), 1, cv2.INPAINT_NS)
        distances = np.abs(pixels[:, :, None].astype(int) - np.array([*COLOURS.values()])).sum(axis=3)
        return np.eye(len(COLOURS), dtype=np.float32)[distances.argmin(axis=2)]


def paint_scene(background, *rectangles):
    image = np.full((480, 640, 3), COLOURS[background], np.uint8)
    for name, left, top, right, bottom in rectangles:
        image[top:bottom, left:right] = COLOURS.get(name, MAGENTA)
    return image


def analyze_image(image, metres_per_pixel=None, tile_m=None):
    size = image.shape[1::-1]
    scale = metres_per_pixel or 1
    projection = PlanarProjection(np.diag([scale, scale, 1]), size, is_georeferenced=bool(metres_per_pixel))
    detector = ColourDetector()
    tiling = Tiling(detector.tile_px, tile_m)
    analyzer = FrameAnalyzer(detector, FrameSegmenter(detector, tiling), tiling)
    return analyzer.analyze_frame(Frame("a", size, partial(resize_image, image), projection=projection), (4, 4))


@pytest.mark.parametrize("side_px", [44, 88, 176])
def test_building_is_judged_whole_at_any_size_and_position(side_px):
    damaged = 131, 97, 131 + side_px, 97 + side_px
    damage = "damage", 141, 107, 131 + side_px // 2, 97 + side_px // 2
    result = analyze_image(paint_scene("lawn", ("roof", *damaged), damage, ("roof", 450, 300, 530, 380)))
    listed, intact = sorted(result.detections, key=lambda detection: -detection.confidence)
    assert listed.is_building and intact.is_building
    assert listed.confidence > 0.5 > intact.confidence
    assert listed.outline_px.bounds == pytest.approx(damaged, abs=5)


def test_damage_is_outlined_at_full_resolution_inside_its_surface_only():
    crack_on_road = "damage", 300, 150, 303, 250
    mark_on_lawn = "damage", 560, 150, 563, 250
    result = analyze_image(paint_scene("lawn", ("road", 200, 0, 440, 480), crack_on_road, mark_on_lawn))
    [detection] = result.detections
    assert detection.object == "road"
    assert detection.outline_px.area == pytest.approx(300, rel=0.01)
    assert result.is_assessed.mean() == pytest.approx(240 / 640, abs=0.02)


@pytest.mark.parametrize(
    ("image", "options"),
    [
        (paint_scene("unknown", ("damage", 300, 150, 320, 250)), {}),
        (paint_scene("lawn"), {}),
        (paint_scene("lawn", ("road", 300, 0, 324, 480), ("damage", 310, 150, 314, 250)), {}),
        (paint_scene("road", ("damage", 300, 150, 320, 250)), {"metres_per_pixel": 0.5}),
        (paint_scene("road", ("damage", 300, 150, 320, 250)), {"metres_per_pixel": 0.05, "tile_m": 1.0}),
        (paint_scene("lawn", ("roof", 300, 200, 316, 216), ("damage", 304, 204, 310, 210)), {}),
    ],
    ids=["unknown", "no damage labels", "narrow road", "coarse road", "coarser than training", "tiny building"],
)
def test_ground_that_cannot_be_judged_is_not_assessed(image, options):
    result = analyze_image(image, **options)
    assert not result.is_assessed.any()
    assert not result.detections


@pytest.mark.parametrize(("colour", "is_foliage"), [((70, 120, 50), True), ((215, 185, 90), False)])
def test_foliage_excludes_yellow_paint(colour, is_foliage):
    image = paint_scene("road")
    image[:, 300:400] = colour
    assert find_foliage(image)[240, [100, 350]].tolist() == [False, is_foliage]


@pytest.mark.parametrize(("right_level", "bend_px", "is_boundary"), [(170, 0, True), (100, 0, False), (170, 30, False)])
def test_straight_line_between_two_colours_is_boundary(right_level, bend_px, is_boundary):
    image = paint_scene("road")
    image[:, 300:] = right_level
    rows = np.arange(480)
    columns = (300 + bend_px * np.sin(rows / 40)).astype(int)
    points = np.concatenate([np.column_stack([rows, columns + offset]) for offset in range(-2, 3)])
    assert is_straight_boundary(image, points) == is_boundary


def test_tight_outline_separates_roofs_that_share_a_yard():
    probabilities = np.zeros((40, 80), np.float32)
    probabilities[5:35, 5:75] = 0.55
    probabilities[10:30, 10:35] = probabilities[10:30, 45:70] = 0.95
    buildings = separate_buildings(select_confident_roofs(probabilities > 0.5, probabilities))
    assert [np.count_nonzero(mask) for mask, _ in buildings] == [500, 500]


def test_separate_buildings_splits_at_narrow_neck():
    mask = np.zeros((40, 70), bool)
    mask[5:30, 5:30] = mask[8:30, 36:60] = mask[15:19, 30:36] = True
    areas = sorted(int(part.sum()) for part, _ in separate_buildings(mask))
    assert sum(areas) == mask.sum()
    assert areas == pytest.approx([22 * 24, 25 * 25], abs=24)


def track_buildings(*frames):
    """Each frame lists (box, probability of damage, view quality)."""
    associator = TrackAssociator()
    for number, views in enumerate(frames):
        observations = [
            Observation(
                GroundDetection(shapely.box(*box), "roof", 0.1, number, False, True, quality, is_building=True),
                probability,
            )
            for box, probability, quality in views
        ]
        associator.associate_observations(observations, 1.0, 1.0, None)
    return list(associator.tracks.values())


def test_best_views_decide_building():
    box = 0, 0, 10, 10
    [track] = track_buildings(*[[(box, 0.9, 0.0)]] * 5, *[[(box, 0.1, 0.9)]] * 3)
    assert track.mean_confidence == pytest.approx(0.1)
    assert not track.is_damaged


def test_adjoining_buildings_keep_separate_tracks():
    frame = [((0, 0, 10, 10), 0.9, 0.5), ((10, 0, 20, 10), 0.1, 0.5)]
    assert [track.is_damaged for track in track_buildings(frame, frame, frame)] == [True, False]


@given(st.integers(0, 2**32))
def test_windows_cover_mask_once(seed):
    rng = np.random.default_rng(seed)
    mask = rng.random(rng.integers(1, 1300, 2)) < rng.choice([0, 1e-5, 1e-3])
    cover_counts = np.zeros(mask.shape, np.uint8)
    for window in _cover_with_windows(mask):
        cover_counts[window] += 1
    assert cover_counts.max() <= 1
    assert cover_counts[mask].all()


@given(st.integers(0, 2**32))
def test_smoothing_keeps_distributions(seed):
    rng = np.random.default_rng(seed)
    probabilities = rng.dirichlet(np.ones(4), (9, 13)).astype(np.float32)
    smoothed = smooth_probabilities(probabilities, rng.integers(100, 110, (9, 13, 3), np.uint8))
    assert smoothed.min() >= 0
    assert smoothed.sum(axis=2) == pytest.approx(1, abs=1e-4)


def test_smoothing_moves_boundary_to_image_edge():
    image = paint_scene("lawn", ("road", 20, 0, 640, 480))[:10, :40]
    road_probabilities = np.tile(np.clip((np.arange(40) - 17) / 10, 0, 1), (10, 1))
    probabilities = np.dstack([1 - road_probabilities, road_probabilities]).astype(np.float32)
    assert not find_best_classes(probabilities, (40, 10))[:, 20:22].any()
    classes = find_best_classes(smooth_probabilities(probabilities, image), (40, 10))
    assert (classes == (np.arange(40) >= 20)).all()
