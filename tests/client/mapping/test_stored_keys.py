"""Snapshots of the keys that Skymend 0.2.0 stores in a map and in its workspace."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from skymend.api.mapping import make_map
from skymend_client.mapping.core.serialization import serialize_intrinsics
from skymend_client.mapping.core.storage import MAP_FILES, ControlResult
from skymend_client.mapping.core.workspace import RecordKey
from skymend_client.mapping.inputs.survey import Shot

INTRINSICS_KEYS = "name size focal_px centre_px distortion"


def join_keys(keys):
    return " ".join(keys)


def test_map_file_names():
    assert join_keys(MAP_FILES) == (
        "map.json dsm.tif dtm.tif ceiling.tif orthophoto.tif cloud.laz cameras.geojson mesh.glb report.html view.html"
    )


def test_map_json_keys(lane_map):
    record = json.loads((lane_map.folder / "map.json").read_text())
    assert join_keys(record) == "version source site take_off_altitude_m quality lenses photos ceiling"
    assert join_keys(record["site"]) == "epsg origin"
    assert join_keys(record["quality"]) == (
        "photos placed reprojection_error_px tie_points median_overlap area cloud_points control left_out notes"
    )
    assert join_keys(record["lenses"][0]) == INTRINSICS_KEYS
    assert join_keys(record["photos"][0]) == (
        "name path lens rotation position tie_points reprojection_error_px gps_offset_m"
    )
    assert join_keys(ControlResult(name="gate", photos=2, error_m=(0, 0, 0)).model_dump()) == "name photos error_m"


def test_cameras_geojson_keys(lane_map):
    feature = json.loads((lane_map.folder / "cameras.geojson").read_text())["features"][0]
    assert join_keys(feature["properties"]) == (
        "name tie_points reprojection_error_px gps_offset_m x y z yaw_deg pitch_deg roll_deg focal_px"
    )


def test_workspace_array_keys(photos, tmp_path):
    def interrupt_publishing(stage, completed_count, total_count):
        if stage == "Writing the mesh, report and 3D view":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        make_map(photos, tmp_path / "map", progress=interrupt_publishing)
    snapshot = set()
    for path in (tmp_path / "map" / ".work").glob("*/*.npz"):
        name = re.sub(r"-[0-9a-f]{20}", "-HASH", f"{path.parent.name}/{path.stem}")
        with np.load(path) as file:
            keys = dict.fromkeys(re.sub(r"-?\d+_-?\d+", "TILE", key) for key in file.files)
            if keys:
                snapshot.add((re.sub(r"\d+", "N", re.sub(r"(?<=[/-])-?\d+_-?\d+", "TILE", name)), join_keys(keys)))
            if path.stem.startswith("tile"):
                assert file["points"].dtype.names == ("place", "colour")
            if path.stem == "block":
                assert join_keys(json.loads(file["views"].item())[0][2]) == INTRINSICS_KEYS
    assert snapshot == {
        ("matches-HASH/orb-HASH", "pixels descriptors detail"),
        ("matches-HASH/orb-HASH-HASH", "matches pose parallax"),
        ("poses-HASH/block", "views rotations positions points view_of point_of pixels said"),
        ("dense-HASH/pair-N-N", "TILE"),
        ("dense-HASH/tile-TILE", "heights points"),
        ("dense-HASH/sight-N", "ranges"),
        ("dense-HASH/gains", "gains"),
        ("dense-HASH/TILE", "rgba"),
    }


def test_cache_key_text():
    shot = Shot("a.jpg", Path("a.jpg"), (400, 300), "video", 24.0, 48.0, 9.0, 460.0, 40.0, 90.0, -90.0, 0.0)
    assert repr(RecordKey("Shot", shot.to_dict())) == (
        f"Shot(name='a.jpg', path={shot.path!r}, size=(400, 300), camera='video', focal_35mm=24.0, lat=48.0, lon=9.0, "
        "altitude_m=460.0, height_m=40.0, yaw_deg=90.0, pitch_deg=-90.0, roll_deg=0.0)"
    )
    assert Shot.from_dict(json.loads(json.dumps(shot.to_dict(), default=str)), Path()) == shot
    assert join_keys(serialize_intrinsics(shot.intrinsics)) == INTRINSICS_KEYS
