from dataclasses import replace

import cv2
import numpy as np

from skymend_client.inference.segmenter import Segmenter
from skymend_client.training.decoder_fine_tuning import FineTuningConfig, fine_tune_decoder, read_decoder_weights
from skymend_common.model.mask_network import export_onnx
from skymend_common.model.model import Model
from skymend_common.utils.progress import no_op_progress

CONFIG = FineTuningConfig(step_range=(30, 30))


def draw_sample(seed):
    """Return a lawn with a blue patch, which the town's decoder has never seen, and its mask."""
    rng = np.random.default_rng(seed)
    image = (np.array([70, 140, 60]) + rng.integers(-15, 16, (128, 128, 1))).astype(np.uint8)
    mask = cv2.circle(np.zeros((128, 128), np.uint8), rng.integers(40, 90, 2).tolist(), 25, 1, cv2.FILLED) > 0
    image[mask] = image[mask] + np.array([0, 20, 90], np.uint8)
    return image, mask


def test_fine_tuning_learns_masks_of_one_object_and_keeps_the_others(town_model):
    model = Model.load(town_model)
    decoders = read_decoder_weights(model.masks, model.recipe.masks)
    assert export_onnx(list(decoders.values())) == model.masks.network
    samples = list(map(draw_sample, range(4)))
    assert fine_tune_decoder(model, "lawn", samples[:2], [], no_op_progress, CONFIG) is None

    result = fine_tune_decoder(model, "lawn", samples, [], no_op_progress, CONFIG)
    image, expected = draw_sample(9)
    mask = Segmenter(model.backbone, result.decoder).segment_damage(image, "lawn")
    assert (mask & expected).sum() / (mask | expected).sum() > 0.8
    new_decoders = read_decoder_weights(result.decoder, model.recipe.masks)
    assert export_onnx([new_decoders["roof"]]) == export_onnx([decoders["roof"]])

    unchanged = fine_tune_decoder(
        model, "lawn", samples, [], no_op_progress, replace(CONFIG, step_range=(4, 4), min_f1_gain=1)
    )
    assert unchanged.decoder is model.masks
