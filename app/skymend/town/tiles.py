"""Sample labelled tiles from the town at random positions and headings, like the tiles of a flight."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from skymend.town.canvas import OBJECTS
from skymend.town.town import Town
from skymend_common.utils.atomic import write_atomic
from skymend_common.utils.errors import InputError

TILE_M = 8.0
_MIN_DAMAGE_FRACTION = 0.012
"""A tile with a smaller damaged fraction is neither intact nor damaged, and is discarded."""
_MIN_OBJECT_FRACTION = 0.5
_DAMAGEABLE = "roof", "road", "lawn"
_MAX_ATTEMPTS_PER_TILE = 400


def write_labelled(
    town: Town,
    output_directory: Path,
    per_class: int = 20,
    *,
    objects: Sequence[str] = (*_DAMAGEABLE, "other"),
    masks: bool = True,
    seed: int = 0,
    tile_m: float = TILE_M,
    tile_px: int = 160,
) -> Path:
    """Write `per_class` tiles into each `<object>/intact|damaged/`, or into `<object>/` for other and solar.

    A tile with a defect is labelled with the defect's object, and any other with the object that fills half of it.
    """
    rng = np.random.default_rng(seed)
    missing_counts = Counter({label: per_class for object_name in objects for label in _list_labels(object_name)})
    for attempt in range(_MAX_ATTEMPTS_PER_TILE * missing_counts.total()):
        if not missing_counts:
            break
        to_town = _sample_tile_transform(town, rng, tile_m, tile_px, next(iter(missing_counts)))
        label = _label_tile(town, to_town @ np.diag([4, 4, 1]), tile_px // 4)
        if label and label in missing_counts:
            missing_counts -= Counter([label])
            stem = output_directory / label / f"{seed}-{attempt:05}"
            _write_tile(town, to_town, tile_px, rng, stem, masks and label.endswith("damaged"))
    if missing_counts:
        raise InputError(
            f"the town has too few tiles of {', '.join(missing_counts)} for per_class={per_class}: "
            "generate a larger town, or use another seed",
            code="town_too_small",
        )
    return output_directory


def _list_labels(object_name: str) -> list[str]:
    return [f"{object_name}/damaged", f"{object_name}/intact"] if object_name in _DAMAGEABLE else [object_name]


def _sample_tile_transform(town: Town, rng: np.random.Generator, tile_m: float, tile_px: int, label: str) -> np.ndarray:
    """Return a random [2, 3] map from tile pixels to town pixels, near a defect if `label` is a damaged class."""
    defects = [defect for defect in town.defects if label == f"{defect.object}/damaged"]
    if defects:
        centre_m = defects[rng.integers(len(defects))].outline_m.centroid.coords[0] + rng.uniform(-0.5, 0.5, 2) * tile_m
    else:
        centre_m = rng.uniform(0, town.size_m)
    heading = rng.integers(4) * 90 + rng.normal(0, 3) if rng.random() < 0.6 else rng.uniform(0, 360)
    linear_map = cv2.getRotationMatrix2D((0, 0), heading, tile_m / town.resolution_m / tile_px)[:, :2]
    linear_map = linear_map * np.exp(rng.normal(0, 0.1) + rng.normal(0, 0.06, 2))
    centre_px = (town.metres_to_pixels @ [*centre_m, 1])[:2]
    return np.column_stack([linear_map, centre_px - linear_map.sum(1) * tile_px / 2])


def _warp_tile(
    layer: np.ndarray, to_town: np.ndarray, tile_px: int, interpolation: int = cv2.INTER_NEAREST
) -> np.ndarray:
    flags = interpolation | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(layer, to_town, (tile_px, tile_px), flags=flags, borderMode=cv2.BORDER_WRAP)


def _label_tile(town: Town, to_town: np.ndarray, tile_px: int) -> str | None:
    objects = _warp_tile(town.object_map, to_town, tile_px)
    damage_mask = _warp_tile(town.damage_mask, to_town, tile_px) > 0
    fractions = np.bincount(objects[damage_mask] if damage_mask.any() else objects.ravel()) / objects.size
    object_name = OBJECTS[fractions.argmax()]
    if damage_mask.any():
        return f"{object_name}/damaged" if fractions.max() >= max(_MIN_DAMAGE_FRACTION, 0.9 * fractions.sum()) else None
    return _list_labels(object_name)[-1] if fractions.max() >= _MIN_OBJECT_FRACTION else None


def _write_tile(
    town: Town, to_town: np.ndarray, tile_px: int, rng: np.random.Generator, stem: Path, with_mask: bool
) -> None:
    tile = cv2.convertScaleAbs(
        _warp_tile(town.image, to_town, tile_px, cv2.INTER_LINEAR), alpha=rng.uniform(0.92, 1.08)
    )
    # Footage comes in many sizes and codecs, so the tiles vary in sharpness too.
    coarse_px = round(tile_px * rng.uniform(0.5, 1))
    tile = cv2.resize(cv2.resize(tile, (coarse_px, coarse_px), interpolation=cv2.INTER_AREA), (tile_px, tile_px))
    quality = [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(70, 96))]
    write_atomic(stem.with_suffix(".jpg"), cv2.imencode(".jpg", tile[..., ::-1], quality)[1].tobytes())
    if with_mask:
        write_atomic(
            stem.with_suffix(".mask.png"),
            cv2.imencode(".png", _warp_tile(town.damage_mask, to_town, tile_px))[1].tobytes(),
        )
