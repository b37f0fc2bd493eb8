from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from skymend.town import Pose
from skymend_client.geometry.intrinsics import CameraIntrinsics
from skymend_client.geometry.vectors import normalize_vectors
from skymend_client.mapping.core.height_field import HeightField
from skymend_client.mapping.core.rasters import Grid
from skymend_client.mapping.core.site import Site
from skymend_client.mapping.core.workspace import Workspace
from skymend_client.mapping.inputs.photos import read_shots
from skymend_client.mapping.inputs.survey import Shot, build_survey
from skymend_client.mapping.poses.alignment import DOWN, fit_similarity
from skymend_client.mapping.poses.matching import SurveyMatcher
from skymend_client.mapping.poses.pairs import select_pairs_by_pose
from tests.support.mapping_scene import SMALL_CAMERA, get_raised_town

GENERATORS = st.integers(0, 2**32 - 1).map(np.random.default_rng)


@given(GENERATORS)
def test_intrinsics_match_opencv_and_invert(rng):
    distortion = tuple(rng.normal(0, [0.03, 0.01, 0.001, 0.001, 0.002]))
    intrinsics = CameraIntrinsics("", (4000, 3000), 2900, (2010, 1480), distortion)
    pixels = rng.uniform(0, intrinsics.size, (20, 2))
    rays = intrinsics.cast_rays(pixels)
    camera_matrix = intrinsics.get_camera_matrix(intrinsics.size)
    expected = cv2.projectPoints(rays, np.zeros(3), np.zeros(3), camera_matrix, np.array(distortion))[0]
    assert intrinsics.project_points(rays) == pytest.approx(expected[:, 0] + 0.5)
    assert intrinsics.project_points(rays) == pytest.approx(pixels, abs=0.1)


@given(GENERATORS, st.booleans())
def test_fit_similarity_tolerates_outlier_and_single_lane(rng, is_single_lane):
    target = rng.uniform(-80, 80, (12, 3)) * (1, not is_single_lane, 0)
    expected_rotation = Rotation.random(rng=rng).as_matrix()
    source = target @ expected_rotation / 7 + 3
    gps_positions = target.copy()
    gps_positions[0] += 40
    scale, rotation, translation = fit_similarity(source, gps_positions, DOWN @ expected_rotation)
    assert scale * source @ rotation.T + translation == pytest.approx(target, abs=0.3)
    assert rotation == pytest.approx(expected_rotation, abs=0.02)


@given(GENERATORS)
def test_intersect_rays_returns_first_hit(rng):
    heights = np.zeros((100, 100), np.float32)
    heights[40:60, 40:60] = 8
    surface = HeightField(Grid(0, 50, 0.5, 100, 100), heights)
    origin = np.array([5, 25, 40.0])
    roof_points = np.column_stack([rng.uniform(21, 29, (5, 2)), np.full(5, 8)])
    hits = surface.intersect_rays(origin, normalize_vectors(roof_points - origin))
    assert hits == pytest.approx(roof_points, abs=0.05)
    assert surface.is_visible(np.array([[32, 25, 0.0], [45, 25, 0]]), origin).tolist() == [False, True]
    assert np.isnan(surface.intersect_rays(origin, np.array([[1, 0, 0.1]]))).all()


@given(st.floats(-79, 83), st.floats(-180, 180))
def test_site_round_trips_coordinates(lat, lon):
    site = Site.from_coordinates(np.array([lat]), np.array([lon]))
    metres = site.to_metres(lat, lon)
    assert np.abs(metres).max() < 1
    assert site.to_metres(*site.to_degrees(metres + 500)) == pytest.approx(metres + 500, abs=1e-4)


def test_pair_count_is_linear_in_photo_count():
    def count_pairs_per_photo(side):
        shots = [
            Shot(f"{row} {column}", Path(), (400, 300), "", 24, 48 + row * 2e-4, 9 + column * 2e-4, 460, 40)
            for row, column in np.ndindex(side, side)
        ]
        return len(select_pairs_by_pose(build_survey(Path(), shots, {}))) / side**2

    assert count_pairs_per_photo(30) < 1.2 * count_pairs_per_photo(6) < 6


def test_matcher_falls_back_to_sift(tmp_path):
    poses = [Pose(0, 28, 24, 14, 0), Pose(1, 33, 24, 15, 0), Pose(2, 30, 28, 34, 40)]
    shots, _ = read_shots(sorted(get_raised_town().write_photos(poses, tmp_path, SMALL_CAMERA).iterdir()))
    matcher = SurveyMatcher(build_survey(tmp_path, shots, {}), Workspace(tmp_path))
    matcher.match_all()
    assert matcher.geometries[0, 1].feature_type == "orb"
    assert {geometry.feature_type for pair, geometry in matcher.geometries.items() if 2 in pair} == {"sift"}
