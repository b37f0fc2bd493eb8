"""A typical script that converts a COCO export into images with masks. It does not validate the images."""

import json
import shutil
import sys
from collections import defaultdict
from pathlib import Path

from PIL import Image
from pycocotools.mask import decode, merge


def convert_export(export_directory: Path, output_directory: Path) -> None:
    coco = json.loads((export_directory / "instances.json").read_bytes())
    segmentations = defaultdict(list)
    for annotation in coco["annotations"]:
        segmentations[annotation["image_id"]].append(annotation["segmentation"])
    output_directory.mkdir()
    for image in coco["images"]:
        mask = decode(merge(segmentations[image["id"]])) > 0
        image_path = shutil.copy(export_directory / image["file_name"], output_directory)
        Image.fromarray(mask).save(Path(image_path).with_suffix(".mask.png"))


if __name__ == "__main__":
    convert_export(*map(Path, sys.argv[1:]))
