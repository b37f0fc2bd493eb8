"""Export road-cracks in example format, import it again, and compare the masks: python -m benchmarks.data_import"""

import json
import os
import tempfile
from pathlib import Path

import cv2
import numpy as np
from pycocotools import mask as coco_masks

from benchmarks.masks import DATASETS, format_mask_scores
from benchmarks.measure import measure_skymend
from skymend_client.imaging.mask_files import read_mask
from skymend_client.training.dataset import Example, scan


def export(examples: list[Example], directory: Path) -> None:
    """Write exact RLE masks for COCO. YOLO and LabelMe get example mask's external contours, which fill its holes."""
    for name in ("coco", "yolo", "labelme"):
        (directory / name).mkdir()
    coco: dict[str, list] = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "crack"}]}
    (directory / "yolo" / "classes.txt").write_text("crack")
    for image_id, example in enumerate(examples):
        assert example.mask
        mask = read_mask(example.mask).astype(np.uint8)
        name = example.path.name
        for export_directory in directory.iterdir():
            (export_directory / name).symlink_to(example.path)
        rle = coco_masks.encode(np.asfortranarray(mask))
        coco["images"].append({"id": image_id, "file_name": name})
        segmentation = {**rle, "counts": rle["counts"].decode()}
        coco["annotations"].append({"image_id": image_id, "category_id": 1, "segmentation": segmentation})
        rings = [ring[:, 0] + 0.5 for ring in cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]]
        rings = [ring for ring in rings if len(ring) > 2]
        rows = ("0 " + " ".join(f"{value:.6f}" for value in (ring / mask.shape[::-1]).ravel()) for ring in rings)
        (directory / "yolo" / name).with_suffix(".txt").write_text("\n".join(rows))
        shapes = [{"label": "crack", "points": ring.tolist()} for ring in rings]
        (directory / "labelme" / name).with_suffix(".json").write_text(
            json.dumps({"imagePath": name, "shapes": shapes})
        )
    (directory / "coco" / "instances.json").write_text(json.dumps(coco))


if __name__ == "__main__":
    originals = scan([DATASETS[0] / "train"])
    with tempfile.TemporaryDirectory() as temporary_directory:
        export(originals, root := Path(temporary_directory))
        for format_name in ("coco", "yolo", "labelme"):
            cost = measure_skymend(
                "data", "import", root / format_name, "--object", "road", "--out", root / f"{format_name}-out"
            )
            print(f"{format_name}, {len(originals)} images: {cost}, load {os.getloadavg()[0]:.1f}")
        masks = {example.path.name: example.mask for example in scan([root / "coco-out"]) if example.mask}
        print(
            "COCO's masks against the originals:",
            format_mask_scores(originals, lambda example: read_mask(masks[example.path.name])),
        )
