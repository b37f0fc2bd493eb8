import json
import os
import shutil

import cv2
import numpy as np
import pytest
import trimesh
from PIL import Image
from scipy.spatial.transform import Rotation

from skymend.api.mapping import make_map
from skymend_client.mapping.poses.colmap import to_colmap_model
from skymend_client.mapping.poses.colmap_import import MAX_CLOUD_BYTES
from skymend_client.mapping.poses.reconstruction import Reconstruction
from skymend_common.utils.errors import InputError
from tests.support.errors import raises_error
from tests.support.mapping_scene import compute_height_errors

SIMILARITY = 0.1, Rotation.from_rotvec([1, 2, 0.5]).as_matrix(), np.array([3.0, -7, 1])
"""From the map's coordinates to the arbitrary ones of the COLMAP project."""


@pytest.fixture
def colmap_project(lane_map, tmp_path):
    """A project directory with a sparse model written by pycolmap."""
    reconstruction = Reconstruction.from_arrays(dict(np.load(next(lane_map.folder.glob(".work/poses-*/block.npz")))))
    model_directory = tmp_path / "project" / "sparse" / "1"
    model_directory.mkdir(parents=True)
    to_colmap_model(reconstruction.apply_similarity(*SIMILARITY), tangential=True).write(model_directory)
    return tmp_path / "project"


def write_fused_cloud(site_map, directory, offset=0):
    scale, rotation, translation = SIMILARITY
    surface = site_map.relief()
    points = surface.grid.to_points(surface.measured_heights)[np.isfinite(surface.measured_heights)]
    points = scale * points @ rotation.T + translation + offset
    directory.mkdir(parents=True, exist_ok=True)
    trimesh.PointCloud(points, np.full(points.shape, 99, np.uint8)).export(directory / "fused.ply")
    return directory / "fused.ply"


@pytest.mark.parametrize("has_cloud", [False, True])
def test_colmap_import_georeferences_by_gps_tags(lane_map, colmap_project, tmp_path, has_cloud):
    write_fused_cloud(lane_map, colmap_project / "dense" / "0", offset=5)  # Belongs to another model.
    if has_cloud:
        write_fused_cloud(lane_map, colmap_project / "dense" / "1")
    stages = set()
    site_map = make_map(
        colmap_project,
        tmp_path / "map",
        photos=lane_map.views[0].path.parent,
        progress=lambda stage, *_: stages.add(stage),
    )
    assert site_map.quality.placed == 5
    assert np.nanmedian(np.abs(compute_height_errors(site_map))) < 0.4
    assert "Matching photos" not in stages and ("Measuring heights" in stages) == site_map.has_ceiling != has_cloud


def test_colmap_import_rejects_inconsistent_project(lane_map, colmap_project, tmp_path):
    def assert_rejected(code, value):
        with raises_error(code, value, error_type=InputError):
            make_map(colmap_project, tmp_path / "map")

    assert_rejected("colmap_photos_not_found", "--photos")
    shutil.copytree(lane_map.views[0].path.parent, colmap_project / "images")
    cloud_path = write_fused_cloud(lane_map, colmap_project, offset=5)
    assert_rejected("colmap_cloud_mismatch", cloud_path)
    os.truncate(cloud_path, MAX_CLOUD_BYTES + 1)
    assert_rejected("colmap_cloud_too_large", "1 GB")
    photo_path = colmap_project / "images" / "DJI_0001.JPG"
    with Image.open(photo_path) as image:
        image.rotate(90, expand=True).save(photo_path, exif=image.info["exif"])
    assert_rejected("colmap_photo_size_mismatch", "400 x 300")


@pytest.mark.parametrize(
    ("file_names", "code"),
    [
        (["opensfm/tracks.csv", "images/a.jpg"], "odm_incomplete_project"),
        (["odm_orthophoto/odm_orthophoto.tif", "odm_dem/dsm.tif"], "odm_unreadable_orthophoto"),
    ],
)
def test_odm_import_rejects_unfinished_project(tmp_path, file_names, code):
    for name in file_names:
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    with raises_error(code, tmp_path, error_type=InputError):
        make_map(tmp_path, tmp_path / "map")


@pytest.mark.parametrize(
    ("odm_name", "map_name"),
    [("odm_dem/dsm.tif", "dsm.tif"), ("odm_georeferencing/odm_georeferenced_model.laz", "cloud.laz")],
)
def test_odm_import_preserves_heights_and_cameras(lane_map, tmp_path, odm_name, map_name):
    project = tmp_path / "project"
    view = lane_map.views[0]
    for source_name, target_name in (map_name, odm_name), ("orthophoto.tif", "odm_orthophoto/odm_orthophoto.tif"):
        (project / target_name).parent.mkdir(parents=True)
        shutil.copy(lane_map.folder / source_name, project / target_name)
    shot = {
        "filename": view.path.name,
        "camera": "v2 dji fc300s 400 300 brown 0.69",
        "focal": view.intrinsics.focal_px / 400,
        "width": 400,
        "height": 300,
        "translation": np.add(view.position, (*lane_map.site.origin, 0)).tolist(),
        "rotation": cv2.Rodrigues(view.rotation.T)[0].ravel().tolist(),
    }
    (project / "odm_report").mkdir()
    (project / "odm_report" / "shots.geojson").write_text(json.dumps({"features": [{"properties": shot}]}))
    camera = {"projection_type": "brown", "width": 400, "height": 300, "c_x": 0.01, "k1": 0.02}
    (project / "cameras.json").write_text(json.dumps({shot["camera"][3:]: camera}))
    site_map = make_map(project, tmp_path / "map", photos=view.path.parent)
    assert site_map.quality.area == pytest.approx(lane_map.quality.area, rel=0.1)
    original_error_m = np.nanmedian(np.abs(compute_height_errors(lane_map)))
    assert np.nanmedian(np.abs(compute_height_errors(site_map))) < 1.2 * original_error_m + 0.05
    imported_view = site_map.views[0]
    assert imported_view.rotation == pytest.approx(view.rotation)
    assert imported_view.path == view.path
    assert (imported_view.intrinsics.centre_px[0], imported_view.intrinsics.distortion[0]) == (204, 0.02)
    assert site_map.orthophoto_grid.shape == lane_map.orthophoto_grid.shape
