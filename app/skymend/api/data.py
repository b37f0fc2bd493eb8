"""Create labelled directories from the exports of annotation tools and from public data sets."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from skymend_client.datasets.catalogue import CATALOGUE, PublicDataset
from skymend_common.utils.errors import InputError
from skymend_common.utils.progress import ProgressCallback, no_op_progress

if TYPE_CHECKING:
    from skymend_client.datasets.fetching import FetchResult
    from skymend_client.datasets.importing import ImportResult

MIN_TILE_SIZE_PX = 32


def import_data(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    object: str | None = None,
    meanings: Mapping[str, str] | None = None,
    as_objects: bool = False,
    pictures: str | os.PathLike[str] | None = None,
    tile_px: int | None = None,
    fill_boxes: bool = False,
    progress: ProgressCallback = no_op_progress,
) -> "ImportResult":
    """Convert a labelling tool's export `source` into the new labelled directory `out`. The export is only read.

    - `object` is the object that the images show, where the labels mark only damage.
    - `meanings` is a label mapping, such as `{"D40": "damage", "house": "roof", "car": "ignore"}`.
    - `as_objects` reads unrecognised labels as objects.
    - `pictures` is the image directory, if it is outside the export.
    - `tile_px` cuts the images into tiles of about that side length.
    - `fill_boxes` counts every pixel of a damage box as damaged.
    """
    from skymend_client.datasets.importing import import_annotations

    if tile_px is not None and tile_px < MIN_TILE_SIZE_PX:
        raise InputError(f"--tile must be at least {MIN_TILE_SIZE_PX} px, got {tile_px}", code="import_tile_too_small")
    return import_annotations(
        Path(source),
        Path(out),
        default_object=object,
        mapping_overrides=meanings or {},
        as_objects=as_objects,
        image_directory=Path(pictures) if pictures else None,
        tile_px=tile_px,
        fill_boxes=fill_boxes,
        progress=progress,
    )


def public_sets() -> list[PublicDataset]:
    """Return the catalogue of public data sets. Those with a `url` can be fetched."""
    return list(CATALOGUE.values())


def fetch_data(
    name: str,
    out: str | os.PathLike[str],
    *,
    archive: str | os.PathLike[str] | None = None,
    progress: ProgressCallback = no_op_progress,
) -> "FetchResult":
    """Download the public data set `name` into the new directory `out`.

    `archive` replaces the publisher's download with a mirror's URL or a local file.
    """
    from skymend_client.datasets.fetching import fetch_dataset

    return fetch_dataset(name, Path(out), os.fspath(archive) if archive else None, progress)
