"""Write an explanation as a mask overlay and one self-contained HTML page."""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from skymend_client.explanation.attribution import Explanation
from skymend_client.explanation.evidence import attribute_to_cells, list_damage_classifiers
from skymend_client.imaging.crops import encode_jpeg
from skymend_client.imaging.images import fit_size, read_image, read_region_tiles, resize_image
from skymend_client.inference.detector import Detector
from skymend_client.inference.prediction import predict_damage_mask
from skymend_common.model.model import Model
from skymend_common.utils.atomic import atomic_path, write_atomic
from skymend_common.web.rendering import encode_jpeg_data_uri, render_template

_MASK_COLOR = np.array([255, 0, 200])
_OVERLAY_TARGET_PX = 512
_THUMBNAIL_PX = 160
_MAX_EMBEDDED_SIDE_PX = 1600


def write_explanation(model: Model, explanation: Explanation, output_directory: Path) -> None:
    prediction = explanation.prediction
    image = read_image(prediction.path)
    detector = Detector(model)
    mask = predict_damage_mask(detector, image, prediction.object, prediction.damaged)
    overlay = _draw_overlay(image, mask)
    with atomic_path(output_directory / "overlay.png") as temporary_path:
        Image.fromarray(overlay).save(temporary_path)
    parts = {(neighbour.path, neighbour.region) for neighbour in explanation.neighbours}
    parts |= {(rule.example, rule.example_region) for rule in explanation.rules if rule.example}
    thumbnails = {}
    for path in {path for path, _ in parts if path.is_file()}:
        regions = [region for other_path, region in parts if other_path == path]
        for region, tile in zip(regions, read_region_tiles(path, regions, _THUMBNAIL_PX), strict=True):
            thumbnails[path, region] = _embed_image(tile)
    classifiers = list_damage_classifiers(model, prediction.object) if explanation.rules else []
    cell_evidence, blurred_evidence = attribute_to_cells(classifiers, image) if classifiers else (np.empty((0, 0)), 0)
    page = render_template(
        Path(__file__).with_name("explanation.html"),
        **vars(explanation),
        log_odds=explanation.log_odds,
        threshold=classifiers[0].fbls.readout.threshold.item() if classifiers else 0.5,
        cell_evidence=cell_evidence.tolist(),
        blurred_evidence=blurred_evidence,
        image_url=_embed_image(image),
        overlay_url=_embed_image(overlay),
        thumbnails=thumbnails,
        has_decoder=detector.segmenter.has_decoder(prediction.object),
    )
    write_atomic(output_directory / "explanation.html", page.encode(errors="replace"))


def _draw_overlay(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Tint and outline `mask` on `image`. A small image is upscaled by an integer factor."""
    scale = max(1, _OVERLAY_TARGET_PX // max(mask.shape))
    overlay = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_CUBIC)
    scaled_mask = cv2.resize(mask.astype(np.uint8), overlay.shape[1::-1], interpolation=cv2.INTER_NEAREST)
    overlay[scaled_mask > 0] = 0.7 * overlay[scaled_mask > 0] + 0.3 * _MASK_COLOR
    overlay[scaled_mask > cv2.erode(scaled_mask, np.ones((3, 3), np.uint8))] = _MASK_COLOR
    return overlay


def _embed_image(image: np.ndarray) -> str:
    return encode_jpeg_data_uri(encode_jpeg(resize_image(image, fit_size(image.shape[1::-1], _MAX_EMBEDDED_SIDE_PX))))
