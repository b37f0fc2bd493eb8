import itertools
import math
from contextlib import closing

import numpy as np
import pytest
import rasterio
import shapely

from skymend_client.geometry.camera import compute_footprint
from skymend_client.sources.orthophoto import OrthophotoSource
from skymend_client.sources.tiling import Tiling


def create_orthophoto(path, side_px, metres_per_pixel, tiled=True):
    transform = rasterio.Affine(metres_per_pixel, 0, 5e5, 0, -metres_per_pixel, 5e6)
    layout = {"crs": "EPSG:32632", "transform": transform, "tiled": tiled, "sparse_ok": True}
    return rasterio.open(path, "w", "GTiff", side_px, side_px, 3, dtype="uint8", **layout)


def test_window_keeps_every_pixel_at_unknown_scale(tmp_path):
    image = np.random.default_rng(0).integers(1, 255, (3, 900, 900), np.uint8)
    with create_orthophoto(tmp_path / "a.tif", 900, 0.02) as dataset:
        dataset.write(image)
    [frame] = OrthophotoSource(tmp_path / "a.tif", Tiling(160, working_tile_px=160)).frames
    np.testing.assert_array_equal(frame.read_rgb(frame.size), image.transpose(1, 2, 0))


@pytest.mark.parametrize(("tiled", "tile_m"), [(True, None), (False, None), (True, 6)])
def test_building_on_seam_is_whole_in_one_window(tmp_path, tiled, tile_m):
    create_orthophoto(tmp_path / "a.tif", 2000, 0.2, tiled).close()
    source = OrthophotoSource(tmp_path / "a.tif", Tiling(48, tile_m, working_tile_px=48))
    footprints = [compute_footprint(frame.projection) for frame in source.frames]
    assert len(footprints) > 4
    for x, y in itertools.product(range(-199, 179, 7), repeat=2):
        assert shapely.covers(footprints, shapely.box(x, y, x + 20, y + 20)).any()


@pytest.mark.parametrize(("metres_per_pixel", "tile_m"), [(0.002, None), (0.02, None), (0.05, 11), (0.01, 11)])
def test_window_is_bounded_as_analysed(tmp_path, metres_per_pixel, tile_m):
    create_orthophoto(tmp_path / "a.tif", 12_000, metres_per_pixel).close()
    tiling = Tiling(160, tile_m, working_tile_px=500)
    with closing(OrthophotoSource(tmp_path / "a.tif", tiling).frames) as frames:
        frame = next(frames)
    assert math.prod(frame.size) * tiling.compute_working_scale(metres_per_pixel) ** 2 < 12e6
