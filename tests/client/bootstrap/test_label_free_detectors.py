import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from skymend_client.bootstrap.anomaly_fitting import fit_memory_bank
from skymend_client.bootstrap.pseudo_labels import select_confident_labels
from skymend_client.imaging.anomaly_outlines import is_rectangular, outline_anomaly
from skymend_client.imaging.bare_ground import segment_bare_ground
from skymend_client.imaging.crack_masks import extract_crack_mask
from skymend_client.inference.decoder_inputs import compute_crack_inputs
from skymend_client.training import mask_synthesis
from skymend_client.training.generated_cracks import load_pretrained_crack_weights
from skymend_client.training.mask_optimizer import TorchDecoder
from skymend_common.model.recipe import MaskRecipe

GRASS = 110, 150, 65
SOIL = 180, 145, 105


def segment_patch(colour, window=np.s_[40:70, 40:70], grass=GRASS):
    image = np.full((120, 120, 3), grass, np.uint8)
    image[window] = colour
    everywhere = np.ones((120, 120), bool)
    return segment_bare_ground(image, everywhere, everywhere)


@pytest.mark.parametrize("exposure", [0.5, 1, 1.3])
def test_segment_bare_ground_measures_soil_at_any_exposure(exposure):
    mask = segment_patch(np.multiply(SOIL, exposure), grass=np.multiply(GRASS, exposure))
    assert mask.sum() == pytest.approx(900, rel=0.12) and mask[42:68, 42:68].all()


@pytest.mark.parametrize("colour", [(170, 170, 168), (35, 50, 45), (55, 115, 150)], ids=["rock", "shade", "water"])
def test_segment_bare_ground_ignores_other_colours(colour):
    assert not segment_patch(colour).any()


def test_segment_bare_ground_leaves_dormant_lawn_unassessed():
    assert segment_patch(SOIL, grass=(150, 135, 105)) is None


@given(st.integers(0, 1000))
def test_fit_memory_bank_excludes_rare_cluster(seed):
    rng = np.random.default_rng(seed)
    features = rng.normal(0, 1, (600, 16)).astype(np.float32)
    features[:300, :4] += 6
    features[-12:, 4:10] += 12
    distances = fit_memory_bank(features, rng).compute_distances(features)
    assert np.median(distances) < 1 and distances[-12:].min() > 1.8


def test_select_confident_labels_keeps_core_of_uncertain_object_and_drops_absent_one():
    probabilities = np.zeros((40, 40, 3), np.float32)
    probabilities[:10] = 0.3, 0.3, 0.4
    probabilities[10:25] = 0.95, 0.05, 0
    probabilities[25:30] = 0.5, 0.3, 0.2
    probabilities[39, 0] = 0, 1, 0
    labels = select_confident_labels([probabilities], ["roof", "road", "lawn"])
    assert labels.objects == ("roof", "lawn")
    assert labels.index_masks[0][:, 0].tolist() == [2] * 10 + [1] * 15 + [0] * 15


def test_pretrained_decoder_outlines_unseen_generated_cracks():
    decoder = TorchDecoder(MaskRecipe().crack_layers, load_pretrained_crack_weights(), {})
    rng = np.random.default_rng(1)
    overlap = total = 0
    for _ in range(6):
        image = mask_synthesis.generate_pavement(256, rng)
        target = np.zeros((256, 256), np.uint8)
        mask_synthesis.draw_marking(image, target, rng)
        mask_synthesis.draw_cracks(image, target, 5, 8, rng)
        logits = decoder.compute_logits(compute_crack_inputs(cv2.convertScaleAbs(image)[None]))[0, 0]
        mask = extract_crack_mask(logits)
        overlap += 2 * (mask & (target > 0)).sum()
        total += mask.sum() + (target > 0).sum()
    assert overlap / total > 0.7


@pytest.mark.parametrize(
    ("colour", "may_be_paint", "is_outlined"),
    [
        ((40, 35, 30), True, True),
        ((230, 230, 225), True, False),
        ((230, 230, 225), False, True),
        ((50, 110, 45), False, False),
    ],
    ids=["pothole", "marking", "light patch on a roof", "foliage"],
)
def test_outline_anomaly_follows_colour_edge(colour, may_be_paint, is_outlined):
    image = cv2.circle(np.full((100, 100, 3), 110, np.uint8), (50, 50), 15, colour, cv2.FILLED)
    coarse_mask = cv2.circle(np.zeros((100, 100), np.uint8), (50, 50), 28, 1, cv2.FILLED) > 0
    area = outline_anomaly(image, coarse_mask, may_be_paint).sum()
    assert area == pytest.approx(is_outlined * np.pi * 15**2, rel=0.1)


@given(st.floats(0, 180))
def test_is_rectangular_separates_rectangle_from_ellipse(angle_deg):
    box = (50, 50), (50, 30), angle_deg
    canvas = np.zeros((100, 100), np.uint8)
    assert is_rectangular(cv2.fillConvexPoly(canvas.copy(), cv2.boxPoints(box).round().astype(np.int32), 1) > 0)
    assert not is_rectangular(cv2.ellipse(canvas, box, 1, cv2.FILLED) > 0)
