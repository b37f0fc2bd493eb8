import subprocess
import sys

import rasterio

from skymend_client.inspection.results.regions import read_regions
from skymend_client.sources import photos
from skymend_common.utils.errors import InputError
from tests.support.errors import raises_error
from tests.support.memory_limit import limit_memory
from tests.support.painted_scenes import inspect_painted_scene

OPEN_ORTHOPHOTO_SCRIPT = """
import sys
from pathlib import Path
from skymend_client.sources.orthophoto import OrthophotoSource
from skymend_client.sources.tiling import Tiling
from skymend_common.utils.errors import InputError
try:
    OrthophotoSource(Path(sys.argv[1]), Tiling(160))
except InputError as error:
    sys.exit(f"{error} [{error.code}]")
"""


def test_oversized_orthophoto_is_rejected_from_header(tmp_path):
    layout = {"crs": "EPSG:32632", "transform": rasterio.Affine(0.01, 0, 5e5, 0, -0.01, 5e6), "count": 3}
    layout |= {"tiled": True, "blockxsize": 8192, "blockysize": 8192, "sparse_ok": True, "bigtiff": "yes"}
    rasterio.open(tmp_path / "a.tif", "w", "GTiff", 2**22, 2**22, dtype="uint8", **layout).close()
    command = [sys.executable, "-c", OPEN_ORTHOPHOTO_SCRIPT, tmp_path / "a.tif"]
    process = subprocess.run(command, capture_output=True, text=True, preexec_fn=limit_memory)
    assert "[orthophoto_too_many_tiles]" in process.stderr
    assert "5,000,000" in process.stderr


def test_too_many_photos_are_rejected_unopened(tmp_path, monkeypatch):
    monkeypatch.setattr(photos, "MAX_PHOTO_COUNT", 2)
    for index in range(3):
        (tmp_path / f"{index}.jpg").touch()
    with raises_error("source_too_many_photos", "2 photos", error_type=InputError):
        inspect_painted_scene(tmp_path, tmp_path / "out")


def test_oversized_regions_file_is_rejected_unread(tmp_path):
    with (tmp_path / "a.geojson").open("wb") as file:
        file.truncate(2**33)
    with raises_error("regions_too_large", "a.geojson", "50 MB", error_type=InputError):
        read_regions(tmp_path / "a.geojson")
