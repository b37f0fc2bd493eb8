"""Enlarge an inspection by copying its site and its defects, for tests and benchmarks of the report."""

import itertools
import shutil
from dataclasses import replace

import numpy as np
import shapely

from skymend_client.geometry import homography
from skymend_client.inspection.results.coverage import Coverage
from skymend_client.inspection.results.storage import load_inspection, save_inspection


def translate(geometry, offset):
    return shapely.transform(geometry, lambda points: points + offset)


def translate_image(image, offset, **changes):
    to_plane = homography.make_translation(*offset) @ np.reshape(image.to_plane, (3, 3))
    return image.model_copy(update={"to_plane": tuple(to_plane.ravel().tolist()), **changes})


def write_large_inspection(source_directory, directory, defect_count, sites_per_side=1):
    """Tile the site `sites_per_side` times each way, and scatter `defect_count` copies of its defects near them.

    Each copy has a thumbnail file of its own. Return the new inspection.
    """
    inspection = load_inspection(source_directory)
    shutil.copytree(source_directory / inspection.media, directory / inspection.media)
    coverage = Coverage.load(source_directory, inspection)
    shifts = np.indices((sites_per_side,) * 2).reshape(2, -1).T * (np.ptp(coverage.cell_indices, axis=0) + 1)
    offsets = shifts * coverage.cell_size
    tiled_fields = {
        name: np.tile(getattr(coverage, name), len(shifts))
        for name in ("object_indices", "vegetation_fraction", "finest_resolution")
    }
    cell_indices = (shifts[:, None] + coverage.cell_indices).reshape(-1, 2)
    replace(coverage, cell_indices=cell_indices, **tiled_fields).save(directory, inspection.media)

    rng = np.random.default_rng(0)
    defects = []
    for number, defect in zip(range(1, defect_count + 1), itertools.cycle(inspection.defects)):
        offset = rng.choice(offsets) + rng.uniform(-5, 5, 2)
        path = f"{inspection.media}/copy-{number}.jpg"
        (directory / path).hardlink_to(directory / defect.picture.path)
        centre_line = translate(defect.centre_line, offset)
        changes = {
            "id": f"D{number:04}",
            "outline": translate(defect.outline, offset),
            "picture": translate_image(defect.picture, offset, path=path),
            "measurement": defect.measurement.model_copy(update={"centre_line": centre_line}),
        }
        defects.append(defect.model_copy(update=changes))
    assets = [
        asset.model_copy(update={"id": f"{asset.id}-{index}", "outline": translate(asset.outline, offset)})
        for index, offset in enumerate(offsets)
        for asset in inspection.assets
    ]
    views = [translate_image(view, offset) for offset in offsets for view in inspection.views]
    changes = {"defects": tuple(defects), "assets": tuple(assets), "views": tuple(views)}
    save_inspection(directory, inspection := inspection.model_copy(update=changes))
    return inspection
