"""Write directories of scenes: generated towns with their true index masks, and noise with any labels."""

import json

import numpy as np
from PIL import ExifTags, Image

from skymend.town.canvas import OBJECTS


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))
    return path


def write_noise_image(path, size=(200, 160), orientation=1, seed=0):
    """Write an image whose stored pixels have `size` (width, height), with the EXIF `orientation`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)
    Image.fromarray(pixels).save(path, exif=exif)
    return path


def write_mask_scene(directory, indices, objects=("roof", "road"), stem="x", seed=0):
    """Write a noise image with the index mask `indices`, and return the image's path."""
    image_path = write_noise_image(directory / f"{stem}.jpg", indices.shape[::-1], seed=seed)
    Image.fromarray(indices).save(directory / f"{stem}.objects.png")
    write_json(directory / "objects.json", list(objects))
    return image_path


def write_town_scene(town, directory, stem, left=0, top=0, side_px=900):
    """Write a square of `town` with its true index mask, and return the image's path."""
    window = np.s_[top : top + side_px, left : left + side_px]
    write_json(directory / "objects.json", OBJECTS)
    Image.fromarray(town.object_map[window] + 1).save(directory / f"{stem}.objects.png")
    Image.fromarray(town.image[window]).save(directory / f"{stem}.jpg", quality=92)
    return directory / f"{stem}.jpg"
