"""Fine-tune the pretrained crack decoder on generated cracks that are drawn over the footage's own roads."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from skymend_client.training.generated_cracks import load_pretrained_crack_weights, train_crack_weights
from skymend_common.model import mask_network
from skymend_common.model.mask_network import DECODER_FORMAT, MaskDecoder
from skymend_common.model.recipe import MaskRecipe
from skymend_common.utils.progress import ProgressCallback


@dataclass(frozen=True)
class CrackDecoderConfig:
    """Chosen on the odd-indexed images of `road-distress`, and the threshold on all of them."""

    step_count: int = 300
    learning_rate: float = 0.004
    threshold: float = -1.4
    """The logit above which a pixel is a crack."""
    side_px: int = 512
    """The side of the crops on which inspection compares scales, and at which it matches `--tile-m`."""


_CONFIG = CrackDecoderConfig()


def train_crack_decoder(
    objects: Sequence[str], backgrounds: Sequence[np.ndarray], rng: np.random.Generator, progress: ProgressCallback
) -> MaskDecoder:
    """Return one decoder for all of `objects`. `backgrounds` are crops of them, as in `train_crack_weights`."""
    recipe = MaskRecipe()
    weights = load_pretrained_crack_weights()
    weights = train_crack_weights(weights, backgrounds, _CONFIG.step_count, _CONFIG.learning_rate, rng, progress)
    settings = {
        "format": DECODER_FORMAT,
        "objects": list(objects),
        "thresholds": [_CONFIG.threshold] * len(objects),
        "sides_px": [_CONFIG.side_px] * len(objects),
        "cracks": [True] * len(objects),
        "shrink": recipe.shrink,
        "views": recipe.views,
        "metrics": {name: {} for name in objects},
    }
    return MaskDecoder(mask_network.export_onnx([(recipe.crack_layers, weights)] * len(objects)), settings)
