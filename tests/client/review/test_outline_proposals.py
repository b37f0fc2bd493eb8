import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from skymend_client.review.outline_proposals import OutlineProposer, remove_damage

EMPTY_MASK = np.zeros((240, 320), bool)


def create_pavement(seed=0):
    return (140 + 8 * np.random.default_rng(seed).standard_normal((240, 320, 1))).astype(np.uint8).repeat(3, axis=2)


def compute_f1(mask, expected):
    return 2 * (mask & expected).sum() / (mask.sum() + expected.sum())


def draw_lines(image, lines, colour, thickness):
    return cv2.polylines(image, [np.array(line) for line in lines], False, colour, thickness)


def test_click_traces_its_crack_and_removing_click_cuts_a_branch():
    trunk, branch, other = [(20, 60), (150, 90), (300, 50)], [(150, 90), (160, 160)], [(20, 220), (100, 210)]
    proposer = OutlineProposer(draw_lines(create_pavement(), [trunk, branch, other], (90, 90, 90), 2))
    mask = proposer.add_damage(EMPTY_MASK, (85, 77), "auto")
    assert compute_f1(mask, draw_lines(EMPTY_MASK.astype(np.uint8), [trunk, branch], 1, 5) > 0) > 0.75
    assert proposer.add_damage(mask, (60, 215), "auto")[210:220, 40].any()

    pruned = remove_damage(mask, (158, 145), [(85, 77)])
    assert not pruned[115:].any()
    assert np.array_equal(pruned[:80], mask[:80])
    assert not remove_damage(mask, (158, 145), []).any()
    assert np.array_equal(remove_damage(mask, (300, 200), []), mask)


@pytest.mark.parametrize("colour", [(70, 70, 70), (170, 100, 60)])
def test_click_fills_distinct_area(colour):
    expected = cv2.ellipse(EMPTY_MASK.astype(np.uint8), (200, 120), (40, 22), 30, 0, 360, 1, cv2.FILLED) > 0
    image = create_pavement()
    image[expected] = image[expected] - 140 + np.array(colour, np.uint8)
    assert compute_f1(OutlineProposer(image).add_damage(EMPTY_MASK, (210, 120), "auto"), expected) > 0.9


@settings(max_examples=15, deadline=None)
@given(st.integers(1, 40), st.integers(1, 40), st.floats(0, 1), st.sampled_from(["auto", "crack", "area"]))
def test_click_only_adds_on_any_image(width, height, fraction, shape):
    image = np.full((height, width, 3), 255 * round(fraction), np.uint8)
    mask = np.eye(height, width, dtype=bool)
    result = OutlineProposer(image).add_damage(mask, (fraction * width, fraction * height), shape)
    assert np.array_equal(result | mask, result)
