import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from skymend_client.imaging.morphology import get_surface_type, segment_damage
from skymend_client.imaging.wallis import TARGET_DEVIATION, TARGET_MEAN, apply_wallis_filter

SURFACES = {
    "rust": ("roof", (150, 155, 160), (140, 80, 50)),
    "hole": ("roof", (170, 90, 70), (30, 25, 25)),
    "pothole": ("road", (130, 128, 125), (55, 52, 50)),
    "bare ground": ("lawn", (70, 130, 50), (130, 105, 80)),
    "patch": ("solar-panel", (30, 40, 110), (170, 160, 140)),
}


def render_surface(intact_colour, damage_colour, mask, shade=0.6):
    """Return an RGB image with noise and a horizontal illumination gradient."""
    illumination = np.linspace(1, shade, mask.shape[1])[:, None]
    noise = np.random.default_rng(0).normal(0, 4, (*mask.shape, 1))
    return np.clip(np.where(mask[..., None], damage_colour, intact_colour) * illumination + noise, 0, 255).astype(
        np.uint8
    )


@pytest.mark.parametrize("damage_type", SURFACES)
def test_segment_damage_finds_patch_in_uneven_light(damage_type):
    name, intact_colour, damage_colour = SURFACES[damage_type]
    expected = cv2.circle(np.zeros((200, 240), np.uint8), (100, 90), 28, 1, -1).astype(bool)
    mask = segment_damage(render_surface(intact_colour, damage_colour, expected), name)
    assert (mask & expected).sum() / (mask | expected).sum() > 0.75


@pytest.mark.parametrize("damage_type", SURFACES)
def test_segment_damage_ignores_intact_surface(damage_type):
    name, intact_colour, damage_colour = SURFACES[damage_type]
    assert segment_damage(render_surface(intact_colour, damage_colour, np.zeros((200, 240), bool)), name).mean() < 0.005


def test_segment_damage_keeps_crack_and_drops_specks():
    crack = cv2.line(np.zeros((200, 240), np.uint8), (10, 30), (230, 150), 1, 2).astype(bool)
    specks = np.zeros_like(crack)
    specks[170:175, 20:25] = specks[20:25, 180:185] = True
    mask = segment_damage(render_surface((130, 128, 125), (60, 60, 60), crack | specks), "road")
    assert mask[crack].mean() > 0.9
    assert not mask[specks].any()


@given(arrays(np.uint8, st.tuples(st.integers(1, 9), st.integers(1, 9), st.just(3))), st.sampled_from([*SURFACES]))
def test_segment_damage_accepts_any_size(image, damage_type):
    mask = segment_damage(image[::-1], SURFACES[damage_type][0])
    assert (mask.shape, mask.dtype) == (image.shape[:2], bool)


@given(st.floats(0.3, 1), st.floats(0, 60))
def test_wallis_filter_reaches_targets(gain, offset):
    texture = np.random.default_rng(0).normal(100, 20, (96, 96))
    filtered = apply_wallis_filter(texture * gain + offset, 31, contrast=1)
    assert filtered.mean() == pytest.approx(TARGET_MEAN, abs=1)
    assert filtered.std() == pytest.approx(TARGET_DEVIATION, abs=1)


@pytest.mark.parametrize(
    ("name", "surface"), [("Roofs", "roof"), ("metal-roof", "roof"), ("grass", "lawn"), ("railroad", "other")]
)
def test_get_surface_type_matches_whole_words(name, surface):
    assert get_surface_type(name) == surface
