import cv2
import numpy as np
import pytest

from skymend_client.imaging.mask_files import get_mask_path, write_mask
from skymend_client.inference.decoder_inputs import compute_crack_inputs
from skymend_client.inference.segmenter import Segmenter
from skymend_client.training import mask_synthesis
from skymend_client.training.dataset import Example
from skymend_client.training.local_federation import LocalFederation
from skymend_client.training.mask_crack_crops import has_crack_mask, sample_crack_crop
from skymend_client.training.mask_crops import cut_patches
from skymend_client.training.mask_trainer import MaskTrainer
from skymend_common.model.backbone import load_backbone
from skymend_common.model.recipe import MaskRecipe, Recipe
from skymend_common.training.mask_rounds import train_mask_decoder


def generate_road(seed, side_px=160, brightness=90, grain=12, crack_gain=0.45):
    """Return an image of asphalt that a wavy crack crosses, and the crack's mask, which is 5 px wide."""
    rng = np.random.default_rng(seed)
    columns = np.arange(side_px)
    rows = side_px * rng.uniform(0.3, 0.7) + 9 * np.sin(columns / 13 + seed) + 3 * np.sin(columns / 4)
    distances_px = np.abs(columns[:, None] - rows)
    gray = rng.normal(brightness, grain, (side_px, side_px)) * np.where(distances_px < 1, crack_gain, 1)
    return np.dstack([gray.clip(0, 255).astype(np.uint8)] * 3), distances_px < 2.5


def generate_pothole(seed):
    image, _ = generate_road(seed, crack_gain=1)
    mask = np.hypot(*(np.indices(image.shape[:2]) - 50 - 4 * seed)) < 14
    image[mask] = (70, 35, 15)
    return image, mask


def cut_whole_patch(image, mask):
    return cut_patches(image, mask, mask.size, np.random.default_rng(0))


@pytest.fixture(scope="module")
def segmenter(tmp_path_factory):
    """Decoders of cracks in a road and in a roof, and of potholes in a street, in one network."""
    directory = tmp_path_factory.mktemp("cracks")
    examples = []
    for name, generate_image in {"road": generate_road, "roof": generate_road, "street": generate_pothole}.items():
        for seed in range(10):
            image, mask = generate_image(seed)
            cv2.imwrite(str(path := directory / f"{name}{seed}.png"), image[..., ::-1])
            write_mask(get_mask_path(path), mask)
            examples.append(Example(path, name, mask=get_mask_path(path)))
    backbone = load_backbone(Recipe())
    federation = LocalFederation([MaskTrainer(examples, backbone, 1, 0)])
    recipe = MaskRecipe(steps=60, crack_step_factor=5, crop_px=64)
    return Segmenter(backbone, train_mask_decoder(federation, backbone, recipe, ["road", "roof", "street"]), 1)


def test_only_road_with_thin_masks_gets_crack_decoder(segmenter):
    assert [segmenter.has_crack_decoder(name) for name in ("road", "roof", "street", "lawn")] == [1, 0, 0, 0]
    assert [segmenter.get_mask_side_px(name) for name in ("road", "street", "lawn")] == [160, 160, None]


def test_pothole_decoder_runs_beside_crack_decoder(segmenter):
    image, expected = generate_pothole(11)
    predicted = segmenter.segment_damage(image, "street")
    assert (predicted & expected).sum() / (predicted | expected).sum() > 0.7


def test_crack_decoder_finds_faint_crack_on_other_asphalt_and_ignores_shadow_and_marking(segmenter):
    image, expected = generate_road(99, 320, brightness=180, grain=3, crack_gain=0.88)
    image[:50] //= 3
    image[280:295] = 245
    predicted = segmenter.segment_damage(image, "road")
    assert (predicted & expected).any(axis=0).mean() > 0.8
    assert not predicted[:70].any()
    assert not predicted[260:].any()


@pytest.mark.parametrize("size", [(1, 1), (3, 200), (33, 31)])
def test_crack_decoder_marks_nothing_in_black_image(segmenter, size):
    np.testing.assert_array_equal(segmenter.segment_damage(np.zeros((*size, 3), np.uint8), "road"), np.zeros(size))


@pytest.mark.parametrize(("radius_px", "expected"), [(0, True), (4, False), (40, False)])
def test_has_crack_mask_rejects_discs(radius_px, expected):
    image, mask = generate_road(0)
    if radius_px:
        mask = np.hypot(*(np.indices(mask.shape) - 80)) < radius_px
    assert has_crack_mask(cut_whole_patch(image, mask)) == expected


def test_crack_contrast_is_invariant_to_shade():
    image, _ = generate_road(0, brightness=170)
    sunlit, shaded = compute_crack_inputs(np.stack([image, image // 3]))["contrast"]
    assert np.abs(sunlit - shaded).mean() < 0.1 * np.abs(sunlit).mean()


@pytest.mark.parametrize("crop_px", [32, 384])
def test_crack_crops_have_requested_size(crop_px):
    rng = np.random.default_rng(0)
    [patch] = cut_whole_patch(*generate_road(0, 40))
    for _ in range(40):
        crop = sample_crack_crop(patch, crop_px, rng)
        assert (crop.shape, crop.dtype) == ((crop_px, crop_px, 4), np.uint8)


@pytest.mark.parametrize("seed", range(5))
def test_generated_crack_is_darkest_inside_its_label(seed):
    image = np.full((96, 96, 3), 150, np.float32)
    target = np.zeros((96, 96), np.uint8)
    mask_synthesis.draw_cracks(image, target, 5, 10, np.random.default_rng(seed))
    assert target.flat[image[..., 0].argmin()] == 255


@pytest.mark.parametrize("name", ["marking", "joints", "shadow", "objects", "verge"])
def test_distractor_changes_image_and_labels_no_damage(name):
    rng = np.random.default_rng(0)
    image = np.full((96, 96, 3), 150, np.float32)
    target = np.zeros((96, 96), np.uint8)
    for _ in range(3):
        getattr(mask_synthesis, f"draw_{name}")(image, target, rng)
    assert np.abs(image - 150).max() > 10
    assert not target.any()
