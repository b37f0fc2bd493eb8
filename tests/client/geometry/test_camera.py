from pathlib import Path

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from skymend_client.geometry import homography
from skymend_client.geometry.camera import (
    Camera,
    View,
    angles_to_rotation,
    compute_focal_px,
    fit_homography,
    rotation_to_angles,
)
from skymend_client.geometry.surface import FlatGround

SIZE = 1600, 900
ANGLES = st.floats(-180, 180)


@pytest.mark.parametrize(
    ("yaw", "pitch", "pixel", "expected"),
    [
        (0, -90, (800, 450), (0, 0)),
        (0, -90, (1300, 450), (20, 0)),
        (0, -90, (800, 200), (0, 10)),
        (90, -90, (800, 200), (10, 0)),
        (90, -90, (1300, 450), (0, -20)),
        (180, -45, (800, 450), (0, -40)),
    ],
)
def test_to_plane_matches_trigonometry(yaw, pitch, pixel, expected):
    camera = Camera((0, 0, 40), yaw, pitch, 0, 1000, SIZE)
    assert camera.to_plane(np.array([pixel], float))[0] == pytest.approx(expected, abs=1e-9)


@given(ANGLES, st.floats(-100, -50), st.floats(-10, 10), st.floats(0, 1), st.floats(0, 1))
def test_to_plane_matches_inverse_and_homography(yaw, pitch, roll, x, y):
    camera = Camera((5000, -3000, 60), yaw, pitch, roll, 1100, SIZE)
    pixels = np.array([[x, y]]) * SIZE
    points = camera.to_plane(pixels)
    matrix = fit_homography(camera, (0, 0, *SIZE))
    assert camera.to_pixels(points) == pytest.approx(pixels, abs=1e-5)
    assert homography.transform_points(matrix, pixels) == pytest.approx(points, abs=0.02)


def test_to_pixels_matches_view_and_extends_outside_image():
    camera = Camera((0, 0, 40), 0, -90, 0, 1000, SIZE)
    view = View("", Path(), camera.intrinsics, camera.rotation, camera.position)
    points = np.array([[20.0, 10, 0], [200, 0, 0]])
    assert camera.to_pixels(points[:, :2]) == pytest.approx(np.array([[1300, 200], [5800, 450]]))
    assert view.project_points(points)[0] == pytest.approx((1300, 200))
    assert np.isnan(view.project_points(points)[1]).all()


@given(ANGLES, st.floats(-90, 90) | st.just(-90.0), ANGLES)
def test_rotation_to_angles_round_trips_including_nadir(yaw, pitch, roll):
    matrix = angles_to_rotation(yaw, pitch, roll)
    assert angles_to_rotation(*rotation_to_angles(matrix)) == pytest.approx(matrix, abs=1e-5)


def test_valid_region_excludes_horizon():
    camera = Camera((0, 0, 40), 0, -20, 0, 1000, SIZE)
    assert np.isnan(camera.to_plane(np.array([[800.0, 0]]))).all()
    assert np.abs(camera.to_plane(shapely.get_coordinates(camera.valid_region))).max() < 40 / np.tan(np.radians(12))
    assert not Camera((0, 0, 40), 0, -5, 0, 1000, SIZE).sees_ground
    assert not Camera((0, 0, 0.3), 0, -90, 0, 1000, SIZE).sees_ground


def test_to_plane_intersects_surface():
    camera = Camera((0, 0, 40), 0, -90, 0, 1000, SIZE, surface=FlatGround(8))
    assert camera.to_plane(np.array([[1300.0, 450]]))[0] == pytest.approx((16, 0))


def test_uncertainty_increases_with_range():
    camera = Camera((0, 0, 40), 0, -30, 0, 1000, SIZE)
    assert 1.5 < camera.estimate_uncertainty_m((0, 0)) < 2 < 5 < camera.estimate_uncertainty_m((0, 120))


def test_compute_focal_px_treats_wide_image_as_crop():
    expected = compute_focal_px(24, (4000, 3000))
    assert compute_focal_px(24, (4000, 2250)) == compute_focal_px(24, (2250, 4000)) == expected
    assert compute_focal_px(36, (3000, 2000)) == pytest.approx(3000, rel=1e-3)


@given(arrays(bool, (9, 12)))
def test_trace_outline_is_valid_and_preserves_area(mask):
    outline = homography.trace_outline(mask, tolerance_px=0)
    assert outline.is_valid
    assert outline.area == pytest.approx(mask.sum(), rel=0.12)
