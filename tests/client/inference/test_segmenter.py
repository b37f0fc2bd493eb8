import json
from pathlib import Path

import numpy as np

from skymend_client.inference.segmenter import Segmenter
from skymend_common.model import archive
from skymend_common.model.backbone import Backbone
from skymend_common.model.mask_network import MaskDecoder


def test_segmenter_runs_format_1_decoder():
    """The sample was trained on generated squares, over plain pooling: red is a wall's damage, and blue a deck's."""
    members = archive.unpack_archive((Path(__file__).parent / "samples" / "mask-decoder-1.zip").read_bytes())
    decoder = MaskDecoder(members["masks.onnx"], json.loads(members["settings.json"]))
    segmenter = Segmenter(Backbone(32, 1, b"", members["maps.onnx"]), decoder)
    image = np.full((70, 90, 3), 120, np.uint8)
    image[10:30, 10:30] = (200, 40, 40)
    image[40:60, 60:80] = (40, 40, 200)
    for name, channel in (("wall", 0), ("deck", 2)):
        predicted = segmenter.segment_damage(image, name)
        expected = image[..., channel] == 200
        assert (predicted & expected).sum() / (predicted | expected).sum() > 0.8
