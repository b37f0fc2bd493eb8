import numpy as np
import pytest

from skymend_client.imaging.crack_masks import extract_crack_mask


def draw_ridge(logits, row, columns, peak_logit):
    """Draw a horizontal ridge whose logit falls by 1 per row from `peak_logit`."""
    profile = peak_logit - np.abs(np.arange(len(logits)) - row)
    logits[:, columns] = np.maximum(logits[:, columns], profile[:, None])


@pytest.fixture
def logits():
    return np.full((150, 301), -8, np.float32)


def test_crack_mask_drops_isolated_fragment_and_keeps_one_near_crack(logits):
    draw_ridge(logits, 30, slice(0, 200), 3)
    expected = logits >= 0
    draw_ridge(logits, 30, slice(208, 220), 3)
    expected[27:34, 208:220] = True
    draw_ridge(logits, 100, slice(208, 220), 3)
    np.testing.assert_array_equal(extract_crack_mask(logits), expected)


def test_crack_mask_follows_only_centre_line_of_faint_continuation(logits):
    draw_ridge(logits, 30, slice(0, 150), 3)
    draw_ridge(logits, 30, slice(150, 301), -0.8)
    draw_ridge(logits, 100, slice(0, 301), -0.8)
    mask = extract_crack_mask(logits)
    assert np.flatnonzero(mask[:, 160:].any(axis=1)).tolist() == [30]
    assert mask[30, 160:].all()


@pytest.mark.parametrize("size", [(1, 1), (3, 200), (64, 64)])
def test_crack_mask_is_empty_for_negative_logits(size):
    np.testing.assert_array_equal(extract_crack_mask(np.full(size, -20, np.float32)), np.zeros(size, bool))
