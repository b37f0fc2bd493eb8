import sys
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from skymend_client.imaging.mask_files import get_mask_path, write_mask
from skymend_client.imaging.morphology import segment_damage
from skymend_client.inference import segmenter
from skymend_client.inference.decoder_inputs import DecoderInputs
from skymend_client.inference.runtime import create_inference_session
from skymend_client.inference.segmenter import Segmenter, compute_image_logits
from skymend_client.training import mask_optimizer
from skymend_client.training.dataset import Example
from skymend_client.training.local_federation import LocalFederation
from skymend_client.training.mask_crops import cut_patches, generate_batches
from skymend_client.training.mask_trainer import MaskTrainer
from skymend_common.model import mask_network
from skymend_common.model.backbone import load_backbone
from skymend_common.model.limits import MIN_SAMPLE_COUNT
from skymend_common.model.recipe import MaskRecipe, Recipe
from skymend_common.training.mask_rounds import train_mask_decoder
from skymend_common.training.steps import MASK_STEPS, Step
from skymend_common.utils.errors import InputError
from tests.support.errors import raises_error
from tests.support.training_protocol import RecordingClient, assert_pinned_keys

SHORT_RECIPE = MaskRecipe(steps=100, crop_px=64)


def generate_scene(name, seed, size=(70, 90)):
    """Return an image of a red and a blue square, and the mask of `name`: red on a wall, and blue on a deck."""
    rng = np.random.default_rng(seed)
    image = rng.integers(100, 140, (*size, 3), np.uint8)
    masks = np.zeros((2, *size), bool)
    for index, color in enumerate([(200, 40, 40), (40, 40, 200)]):
        top = rng.integers(size[0] - 20)
        left = rng.integers(size[1] // 2 - 20) + index * size[1] // 2
        masks[index, top : top + 20, left : left + 20] = True
        image[masks[index]] = color
    return image, masks[["wall", "deck"].index(name)]


def write_examples(directory, name, seeds):
    examples = []
    for seed in seeds:
        image, mask = generate_scene(name, seed)
        Image.fromarray(image).save(path := directory / f"{name}{seed}.png")
        write_mask(get_mask_path(path), mask)
        examples.append(Example(path, name, mask=get_mask_path(path)))
    return examples


def compute_iou(predicted, expected):
    return (predicted & expected).sum() / (predicted | expected).sum()


@pytest.fixture(scope="module")
def backbone():
    return load_backbone(Recipe())


@pytest.fixture(scope="module")
def clients(backbone, tmp_path_factory):
    """Two clients hold walls, one holds every deck, and the last has no masks."""
    directory = tmp_path_factory.mktemp("masks")
    partitions = [("wall", range(9)), ("wall", range(9, 12)), ("deck", range(12)), ("deck", ())]
    return [
        RecordingClient(MaskTrainer(write_examples(directory, *partition), backbone, 1, seed))
        for seed, partition in enumerate(partitions)
    ]


@pytest.fixture(scope="module")
def decoder(backbone, clients):
    federation = LocalFederation(clients, MIN_SAMPLE_COUNT)
    return train_mask_decoder(federation, backbone, SHORT_RECIPE, ["deck", "lawn", "wall"])


@pytest.mark.parametrize("name", ["wall", "deck"])
def test_decoder_learns_damage_per_object(backbone, decoder, name):
    image, expected = generate_scene(name, 99, (101, 147))
    assert compute_iou(Segmenter(backbone, decoder, 1).segment_damage(image, name), expected) > 0.8


def test_responses_have_equal_shapes_and_empty_client_sends_zeros(decoder, clients):
    assert clients[0].exchanges
    for exchanges in zip(*(client.exchanges for client in clients), strict=True):
        responses = [response for _, response in exchanges]
        shapes = [
            {(name, key): value.shape for name, total in response.items() for key, value in total.arrays.items()}
            for response in responses
        ]
        assert all(client_shapes == shapes[0] for client_shapes in shapes)
        assert not any(
            total.sample_count or any(map(np.any, total.arrays.values())) for total in responses[-1].values()
        )


def test_mask_keys_are_pinned(decoder, clients):
    assert assert_pinned_keys(clients[0]) == MASK_STEPS
    assert list(decoder.settings) == [
        "format",
        "objects",
        "thresholds",
        "sides_px",
        "cracks",
        "shrink",
        "views",
        "metrics",
    ]
    assert list(decoder.settings["metrics"]["wall"]) == [
        "training_f1",
        "training_ratio_error",
        "loss_by_round",
        "mask_count",
    ]


def test_segmenter_falls_back_to_morphology(backbone, decoder):
    image, _ = generate_scene("wall", 0)
    assert decoder.objects == ["deck", "wall"]
    predicted = Segmenter(backbone, decoder).segment_damage(image, "lawn")
    np.testing.assert_array_equal(predicted, segment_damage(image, "lawn"))


@pytest.mark.parametrize("size", [(1, 1), (3, 200), (33, 31)])
def test_segmenter_preserves_image_size(backbone, decoder, size):
    assert Segmenter(backbone, decoder, 1).segment_damage(np.zeros((*size, 3), np.uint8), "wall").shape == size


@pytest.mark.parametrize("view_count", [1, 4])
def test_image_logits_align_across_windows_and_flips(monkeypatch, view_count):
    monkeypatch.setattr(segmenter, "_WINDOW_PX", 96)
    image = np.random.default_rng(0).integers(0, 255, (201, 290, 3), np.uint8)
    logits = compute_image_logits(lambda crops: crops[:, None, ..., 0].astype(np.float32), image, view_count)
    np.testing.assert_array_equal(logits, image[..., 0])


@pytest.mark.parametrize("preset", ["fast", "accurate"])
def test_onnx_decoder_matches_torch(backbone, monkeypatch, preset):
    monkeypatch.setattr(mask_optimizer, "HAS_NATIVE_BFLOAT16", False)
    recipe = MaskRecipe.preset(preset)
    rng = np.random.default_rng(0)
    inputs = DecoderInputs(backbone, 1)(rng.integers(0, 255, (2, 64, 96, 3), np.uint8), recipe.shrink)
    map_channels = {key: inputs[key].shape[1] for key in mask_network.MAP_STRIDES}
    shapes = mask_network.get_weight_shapes(recipe.layers, map_channels)
    weights = {key: rng.normal(0, 0.05, shape) for key, shape in shapes.items()}
    scaling = {key: rng.uniform(0.5, 1, (2, channel_count)) for key, channel_count in map_channels.items()}
    network = mask_network.export_onnx([(recipe.layers, mask_network.fold_scaling(weights, scaling))])
    [actual] = create_inference_session(network, 1).run(None, {"object": np.array(0), **inputs})
    expected = mask_optimizer.TorchDecoder(recipe.layers, weights, scaling).compute_logits(inputs)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_training_stops_after_count_with_too_few_masks(backbone, tmp_path, caplog):
    examples = write_examples(tmp_path, "wall", range(MIN_SAMPLE_COUNT))
    write_mask(examples[3].mask, np.ones((5, 5), bool))
    client = RecordingClient(MaskTrainer(examples, backbone))
    assert train_mask_decoder(LocalFederation([client]), backbone, SHORT_RECIPE, ["wall"]) is None
    assert [request.step for request, _ in client.exchanges] == [Step.MASK_COUNT]
    [size_warning] = [message for message in caplog.messages if "wall3.mask.png" in message]
    assert "5 x 5" in size_warning
    assert "90 x 70" in size_warning
    assert "wall has 9 masks" in caplog.text


def test_client_without_torch_answers_as_one_without_masks(backbone, tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "torch", None)
    trainer = MaskTrainer(write_examples(tmp_path, "wall", range(MIN_SAMPLE_COUNT)), backbone, 1)
    assert train_mask_decoder(LocalFederation([trainer]), backbone, MaskRecipe(), ["wall"]) is None
    assert "torch" in caplog.text


def test_training_drops_decoder_after_client_disconnects(backbone, tmp_path, caplog):
    class DisconnectingClient(RecordingClient):
        def handle_request(self, request):
            if len(self.exchanges) == 3:
                self.client = MaskTrainer([], backbone)
            return super().handle_request(request)

    client = DisconnectingClient(MaskTrainer(write_examples(tmp_path, "wall", range(10)), backbone, 1))
    assert train_mask_decoder(LocalFederation([client], MIN_SAMPLE_COUNT), backbone, SHORT_RECIPE, ["wall"]) is None
    assert "disconnected during training" in caplog.text


def test_segmenter_rejects_newer_decoder_format(backbone, decoder):
    with raises_error("mask_decoder_format_newer", 99, error_type=InputError):
        Segmenter(backbone, replace(decoder, settings={**decoder.settings, "format": 99}))


def test_patches_respect_quota_and_sample_rare_damage():
    rng = np.random.default_rng(0)
    mask = np.zeros((1500, 2000), bool)
    mask[700:710, 900:910] = True
    patches = cut_patches(np.dstack([mask.astype(np.uint8) * 255] * 3), mask, 600_000, rng)
    assert sum(patch.pixels[..., 0].size for patch in patches) <= 600_000
    crops, targets = next(generate_batches([patches], 200, 64, rng))
    assert (targets.sum((1, 2, 3)) > 0).mean() > 0.05
    assert compute_iou(crops[..., 0] > 110, targets[:, 0] > 0.5) > 0.85


def test_decoder_learns_negatives_from_unmasked_intact_images(backbone, tmp_path):
    """No masked image contains magenta, which is nearer to the red damage than to the gray background."""

    def generate_magenta_scene(seed):
        image, mask = generate_scene("wall", seed)
        image[mask] = (200, 40, 130)
        return image

    examples = write_examples(tmp_path, "wall", range(12))
    for seed in range(6):
        Image.fromarray(generate_magenta_scene(seed)).save(path := tmp_path / f"magenta{seed}.png")
        examples.append(Example(path, "wall", damaged=False))
    federation = LocalFederation([MaskTrainer(examples, backbone, 2, 0)])
    wall_segmenter = Segmenter(backbone, train_mask_decoder(federation, backbone, SHORT_RECIPE, ["wall"]), 1)
    image, expected = generate_scene("wall", 99)
    assert compute_iou(wall_segmenter.segment_damage(image, "wall"), expected) > 0.8
    assert wall_segmenter.segment_damage(generate_magenta_scene(99), "wall").sum() < 0.1 * expected.sum()
