"""Orthophotos with ragged edges, world files and mosaics."""

import os

import numpy as np
import pytest
import rasterio
from PIL import Image

from skymend_client.sources.factory import FlightLog, open_source
from skymend_client.sources.frame import Rig
from skymend_client.sources.tiling import Tiling
from tests.support.errors import raises_error
from tests.support.painted_scenes import inspect_painted_scene, read_csv_rows

WORLD_FILE = "0.25\n0\n0\n-0.25\n499990.125\n5000009.875\n"
"""An image of 80 px is centred on the central meridian of its UTM zone."""
PAINT = 255, 0, 255


def open_path(path):
    return open_source(path, FlightLog(), Rig(), Tiling(32))


@pytest.mark.parametrize("border", ["alpha", "black", "white"])
def test_narrow_corridor_is_inspected_to_its_edge(tmp_path, border):
    rows, columns = np.indices((400, 400))
    is_data = abs(rows - columns) < 25
    image = np.full((400, 400, 4), (90, 90, 90, 255), np.uint8)
    image[200:220, 205:225, :3] = PAINT
    image[~is_data] = 255 if border == "white" else 0
    band_count = 4 if border == "alpha" else 3
    layout = {"crs": "EPSG:32632", "transform": rasterio.Affine(0.1, 0, 5e5, 0, -0.1, 5e6), "photometric": "RGB"}
    with rasterio.open(
        tmp_path / "a.tif", "w", "GTiff", 400, 400, band_count, dtype="uint8", alpha="YES", **layout
    ) as file:
        file.write(image.transpose(2, 0, 1)[:band_count])
    inspection = inspect_painted_scene(tmp_path / "a.tif", tmp_path / "out")
    seen_m2 = float(read_csv_rows(tmp_path / "out" / "regions.csv")[0]["seen_m2"])
    assert seen_m2 == pytest.approx(is_data.sum() / 100, rel=0.15)
    assert [defect.area_m2 for defect in inspection.defects] == [pytest.approx(4, rel=0.2)]
    with Image.open(tmp_path / "out" / inspection.views[0].path) as view:  # It must not show the mirrored ground.
        assert view.getpixel((view.width * 6 // 10, view.height // 2))[0] == pytest.approx(image[200, 240, 0], abs=9)


@pytest.mark.parametrize(
    ("name", "world_name", "encoding"),
    [
        ("a.jpg", "a.jgw", "ascii"),
        ("a.png", "a.PGW", "utf-8-sig"),
        (os.fsdecode(b"\xe4.tif"), os.fsdecode(b"\xe4.wld"), "utf-16"),
    ],
)
def test_world_file_georeferences_image(tmp_path, name, world_name, encoding):
    Image.new("RGB", (80, 80), "gray").save(tmp_path / name)
    (tmp_path / world_name).write_text(WORLD_FILE, encoding)
    source = open_path(tmp_path / name)
    assert source.origin is None and ".prj" in source.warnings[0]
    (tmp_path / name).with_suffix(".prj").write_text(rasterio.CRS.from_epsg(32632).to_wkt(version="WKT1_ESRI"))
    source = open_path(tmp_path / name)
    assert (source.origin.lat, source.origin.lon) == pytest.approx((45.153477, 9), abs=1e-6)
    assert len(list(source.frames)) == 1


def test_mosaic_with_missing_source_is_rejected(tmp_path):
    source = '<SimpleSource><SourceFilename relativeToVRT="1">tile.tif</SourceFilename></SimpleSource>'
    (tmp_path / "a.vrt").write_text(f"<VRTDataset><VRTRasterBand>{source}</VRTRasterBand></VRTDataset>")
    with raises_error("orthophoto_mosaic_source_missing", "tile.tif"):
        open_path(tmp_path / "a.vrt")
