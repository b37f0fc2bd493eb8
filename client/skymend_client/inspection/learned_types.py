"""Give defects the damage types that the model has learned from labels."""

from pathlib import Path

import cv2

from skymend_client.imaging.images import read_image
from skymend_client.inference.embedder import Embedder
from skymend_client.inference.type_crops import extract_type_crop
from skymend_client.inspection.results.record import Defect, Inspection
from skymend_common.model.model import Model


def assign_learned_types(directory: Path, model: Model, inspection: Inspection) -> Inspection:
    """Return `inspection` with the `learned_type` of each defect, from its thumbnail in `directory`."""
    if not (damage_types := model.damage_types):
        return inspection
    embedder = Embedder(model.backbone)

    def classify_defect(defect: Defect) -> Defect:
        if defect.object not in damage_types.names or defect.suspected:
            return defect
        left, top, width, height = cv2.boundingRect(read_image(directory / defect.mask, grayscale=True))
        region = (left, top, left + width, top + height) if width else None
        tile = extract_type_crop(read_image(directory / defect.picture.path), region, model.backbone.tile_px)
        (name,) = damage_types.predict_types(defect.object, embedder.embed_tiles(tile[None]))
        return defect.model_copy(update={"learned_type": name or None})

    return inspection.model_copy(update={"defects": tuple(map(classify_defect, inspection.defects))})
