import cv2
import numpy as np
import pytest

from skymend_client.geometry.features import Features, match_descriptors


@pytest.fixture(scope="module")
def shifted_images():
    """Two crops of one texture. A point of the first is 24 px further left in the second."""
    texture = cv2.resize(np.random.default_rng(0).integers(0, 256, (40, 60), np.uint8), None, fx=6, fy=6)
    return texture[:, :-24].copy(), texture[:, 24:].copy()


def test_match_points_equals_opencv_ratio_test(shifted_images):
    first, second = (Features.detect_orb(image, 300) for image in shifted_images)
    neighbours = cv2.BFMatcher(cv2.NORM_HAMMING).knnMatch(first.descriptors, second.descriptors, k=2)
    expected = {best.trainIdx: best.queryIdx for best, other in neighbours if best.distance < 0.82 * other.distance}
    first_points, second_points = first.match_points(second)
    assert len(expected) > 50
    np.testing.assert_array_equal(first_points, first.points[list(expected.values())])
    np.testing.assert_array_equal(second_points, second.points[list(expected)])


@pytest.mark.parametrize("detect", [Features.detect_orb, Features.detect_sift])
def test_match_descriptors_is_one_to_one_and_recovers_shift(shifted_images, detect):
    first, second = (detect(image, 300) for image in shifted_images)
    first_indices, second_indices = match_descriptors(first.descriptors, second.descriptors).T
    assert len(set(second_indices)) == len(second_indices) > 50
    shifts = first.points[first_indices] - second.points[second_indices]
    assert np.median(shifts, axis=0) == pytest.approx((24, 0), abs=0.5)
