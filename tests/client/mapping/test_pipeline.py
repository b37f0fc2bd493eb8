import json
import shutil
import subprocess
import sys
from dataclasses import replace

import laspy
import numpy as np
import pytest
import rasterio
import trimesh
from PIL import Image

from skymend.api.mapping import Map, make_map
from skymend.town import Pose, Town
from skymend.town.houses import ExtrudedTown, compute_projection_matrix
from skymend.town.town import GROUND_ALTITUDE_M, SOUTH_WEST
from skymend_client.flight_logs.track import LogOptions
from skymend_client.mapping.core import storage
from skymend_client.mapping.core.rasters import Grid, read_heights
from skymend_client.mapping.core.workspace import Workspace
from skymend_client.mapping.dense import pipeline as dense_pipeline
from skymend_client.mapping.inputs.survey import MAX_PHOTO_COUNT
from skymend_client.mapping.sparse_pipeline import Capture, read_survey
from skymend_client.sources.factory import FlightLog
from skymend_common.utils.errors import InputError
from tests.support.errors import assert_command_error, raises_error
from tests.support.mapping_scene import (
    SAMPLES_DIRECTORY,
    SMALL_CAMERA,
    compute_height_errors,
    get_raised_town,
    make_lane_poses,
    to_town_coordinates,
)


def strip_tags(directory):
    for path in directory.iterdir():
        Image.fromarray(np.asarray(Image.open(path))).save(path, quality=95)


def make_town_without_houses(image):
    town = get_raised_town().town
    return ExtrudedTown(replace(town, image=image, object_map=0 * town.object_map))


def test_surface_matches_true_heights(town_map):
    assert (town_map.quality.placed, town_map.quality.photos, len(town_map.record.lenses)) == (14, 14, 2)
    assert town_map.quality.reprojection_error_px < 0.5
    errors = compute_height_errors(town_map)
    assert np.isfinite(errors).mean() > 0.9
    assert np.nanmedian(np.abs(errors)) < 0.2


def test_terrain_excludes_houses(town_map):
    surface, terrain = (
        read_heights(town_map.folder / name, town_map.site, town_map.grid, "nearest") for name in ("dsm.tif", "dtm.tif")
    )
    assert (np.isnan(surface) == np.isnan(terrain)).all()
    assert np.percentile(np.abs(terrain[surface > GROUND_ALTITUDE_M + 5] - GROUND_ALTITUDE_M), 95) < 0.6


def test_orthophoto_matches_town_image(town_map):
    west, south = np.subtract(SOUTH_WEST, town_map.site.origin)
    rgba = town_map.colours(Grid(west, south + 48, 0.5, 96, 128))
    expected = get_raised_town().town.image.reshape(96, 10, 128, 10, 3).mean(axis=(1, 3))
    assert (rgba[..., 3] == 255).mean() > 0.95
    assert np.median(np.abs(rgba[..., :3] - expected)) < 8


@pytest.mark.parametrize("name", ["dsm.tif", "dtm.tif", "orthophoto.tif"])
def test_raster_is_cloud_optimised_in_local_utm_zone(town_map, name):
    with rasterio.open(town_map.folder / name) as file:
        assert file.crs.to_epsg() == 32632
        assert file.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        assert 0.3 < (file.dataset_mask() > 0).mean() < 1


def test_cloud_mesh_and_cameras_are_georeferenced(town_map):
    town = get_raised_town()
    cloud = laspy.read(town_map.folder / "cloud.laz")
    assert cloud.header.parse_crs().to_epsg() == 32632
    assert len(cloud) == town_map.quality.cloud_points
    assert np.median(np.abs(cloud.z - GROUND_ALTITUDE_M - town.get_heights(cloud.xyz[:, :2] - SOUTH_WEST))) < 0.3
    assert np.median(cloud.green) > np.median(cloud.blue) > 5000

    (mesh,) = trimesh.load(town_map.folder / "mesh.glb").geometry.values()
    points = to_town_coordinates(town_map, mesh.vertices[:, [0, 2, 1]] * (1, -1, 1))
    is_roof = town.get_heights(points[:, :2]) > 0
    assert np.median(points[is_roof, 2]) == pytest.approx(6.5, abs=0.5)
    assert np.median(mesh.face_normals[:, 1]) > 0.9
    red, green = np.median(mesh.visual.to_color().vertex_colors[is_roof, :2], axis=0)
    assert red > green + 40

    feature = json.loads((town_map.folder / "cameras.geojson").read_text())["features"][0]
    assert Town.to_metres(feature["geometry"]["coordinates"][:2]) == pytest.approx((8, 8), abs=0.4)
    assert feature["properties"]["pitch_deg"] == pytest.approx(-90, abs=1)


def test_map_lists_excluded_photos_and_maps_the_rest(photos, skymend):
    town = get_raised_town()
    (photos / "notes.jpg").write_text("not an image")
    (photos / "cut.jpg").write_bytes((photos / "DJI_0001.JPG").read_bytes()[:9000])
    shutil.copy(photos / "DJI_0002.JPG", photos / "DJI_0002 (1).jpeg")
    (photos / "DJI_0002.MRK").write_text("1 2 3")
    water = make_town_without_houses(np.full_like(town.town.image, 90))
    water.write_photos(make_lane_poses(1, first_m=32), photos / "water", replace(SMALL_CAMERA, focal_35mm=50))
    town.write_photos(make_lane_poses(2, north_m=5000), photos / "<far>", SMALL_CAMERA)
    process = skymend("map", photos, "--out", photos / "map", "--json")
    result = json.loads(process.stdout)
    assert (result["placed"], result["photos"]) == (4, 10)
    for name, reason in {
        "notes.jpg": "not an image",
        "cut.jpg": "truncated",
        "DJI_0002.JPG": "the same as DJI_0002 (1).jpeg",
        "water/DJI_0001.JPG": "water",
        "<far>/DJI_0002.JPG": "another site, 5.0 km away",
    }.items():
        assert reason in result["left_out"][name]
    assert "several sites" in process.stderr and "Fly higher" in process.stderr
    assert "&lt;far&gt;/DJI_0002.JPG" in (photos / "map" / "report.html").read_text()
    # With a single lane, only the gimbal's reading determines the roll.
    assert np.nanmedian(np.abs(compute_height_errors(Map.load(photos / "map")))) < 0.5


@pytest.mark.parametrize(
    ("poses", "is_tagged", "code", "values"),
    [
        (make_lane_poses(3, step_m=0.1), True, "survey_no_parallax", []),
        (make_lane_poses(3, step_m=0.0), False, "survey_no_parallax", []),
        (
            [replace(pose, height_m=12) for pose in make_lane_poses(3, step_m=19)],
            True,
            "survey_no_photo_registered",
            ["overlap", "Fly with 70%"],
        ),
        (make_lane_poses(2), True, "survey_too_few_photos", ["got 2"]),
    ],
)
def test_make_map_rejects_unusable_flight_without_output(tmp_path, poses, is_tagged, code, values):
    get_raised_town().write_photos(poses, tmp_path / "photos", SMALL_CAMERA, 0.01)
    if not is_tagged:
        strip_tags(tmp_path / "photos")
    with raises_error(code, *values, error_type=InputError):
        make_map(tmp_path / "photos", tmp_path / "map")
    assert not (tmp_path / "map").exists()


def test_make_map_rejects_textureless_photos(photos, tmp_path):
    rng = np.random.default_rng(0)
    for path in photos.iterdir():
        tags = Image.open(path).info
        Image.fromarray(rng.normal((40, 80, 110), 2, (300, 400, 3)).astype(np.uint8)).save(path, exif=tags["exif"])
    with raises_error("survey_no_photo_registered", "water", "Fly higher", error_type=InputError):
        make_map(photos, tmp_path / "map")


def test_surface_has_no_data_on_textureless_lake(tmp_path):
    image = get_raised_town().town.image.copy()
    image[330:630, 490:790] = 50, 100, 130  # A 15 m square around (32, 24).
    directory = make_town_without_houses(image).write_photos(make_lane_poses(), tmp_path / "photos", SMALL_CAMERA, 0.1)
    site_map = make_map(directory, tmp_path / "map")
    surface = site_map.relief()
    points = to_town_coordinates(site_map, surface.grid.to_points(surface.filled_heights))
    distances_m = np.abs(points[..., :2] - (32, 24)).max(axis=-1)
    assert np.isnan(surface.measured_heights[distances_m < 4]).all()
    assert np.isfinite(surface.measured_heights[(distances_m > 8) & (distances_m < 10)]).mean() > 0.8


def test_map_without_gps_is_level_and_has_no_scale(photos, tmp_path):
    strip_tags(photos)
    site_map = make_map(photos, tmp_path / "map")
    assert site_map.quality.placed == 4
    assert any("no scale" in warning for warning in site_map.quality.notes)
    with rasterio.open(site_map.folder / "dsm.tif") as file:
        assert file.crs is None
    heights = site_map.relief().measured_heights
    assert np.nanpercentile(np.abs(heights - np.nanmedian(heights)), 60) < 1.5
    assert np.nanmax(heights) > np.nanmedian(heights) + 10
    assert json.loads((site_map.folder / "cameras.geojson").read_text())["features"][0]["geometry"] is None
    with raises_error("map_no_scale", "this test", error_type=InputError):
        site_map.require_scale("this test")


@pytest.mark.parametrize("is_tagged", [True, False])
def test_ground_control_georeferences_map(tmp_path, is_tagged):
    photo_directory = get_raised_town().write_photos(make_lane_poses(), tmp_path / "photos", SMALL_CAMERA, 1.0)
    if not is_tagged:
        strip_tags(photo_directory)
    lines = ["WGS84 UTM 32N"]
    for point_index, position in enumerate([(22, 4, 0), (36, 5, 0), (24, 43, 0), (35, 42, 0), (30, 24, 0)]):
        for photo_number, pose in enumerate(make_lane_poses(), 1):
            x, y, depth = compute_projection_matrix(SMALL_CAMERA, pose) @ (*position, 1)
            if 0 < x / depth < 400 and 0 < y / depth < 300:
                east, north = np.add(position[:2], SOUTH_WEST)
                mark = f"{x / depth:.1f} {y / depth:.1f} DJI_{photo_number:04}.JPG"
                lines.append(f"{east} {north} {GROUND_ALTITUDE_M} {mark} p{point_index}")
    # A check point with an error of 2 m, and a point without a height.
    lines += [line.replace("500030.0", "500032.0").replace("p4", "CHK-4") for line in lines if "p4" in line]
    lines += [line.replace(f" {GROUND_ALTITUDE_M} ", " NaN ").replace("p0", "flat") for line in lines if "p0" in line]
    control_path = tmp_path / "gcp.txt"
    control_path.write_text("\n".join(lines))
    site_map = make_map(photo_directory, tmp_path / "map", gcp=control_path)
    errors = {point.name: point.error_m for point in site_map.quality.control}
    assert errors.pop("CHK-4") == pytest.approx((-2, 0, 0), abs=0.1)
    assert len(errors) == 6 and np.abs(list(errors.values())).max() < 0.1
    assert to_town_coordinates(site_map, site_map.views[0].position) == pytest.approx((14, 24, 34), abs=0.3)
    assert np.nanmedian(np.abs(compute_height_errors(site_map))) < 0.2
    if is_tagged:
        control_path.write_text("\n".join(lines).replace("500030.0", "500039.0"))
        with raises_error("control_residual_too_large", "(p4 ", error_type=InputError):
            make_map(photo_directory, tmp_path / "map", gcp=control_path)
        assert Map.load(tmp_path / "map").record == site_map.record


def test_video_is_georeferenced_by_subtitles_or_log(tmp_path, caplog):
    poses = [Pose(time_s, 14 + 9 * time_s, 24, 34, 90) for time_s in np.arange(0, 4, 0.25)]
    video_path = get_raised_town().write_video(poses, tmp_path / "DJI_0001.MP4", SMALL_CAMERA, gps_offset_m=(3, -2))
    site_map = make_map(video_path, tmp_path / "map")
    assert site_map.quality.placed == site_map.quality.photos >= 4
    assert to_town_coordinates(site_map, site_map.views[0].position) == pytest.approx((14 + 3, 24 - 2, 34), abs=0.5)
    assert site_map.record.take_off_altitude_m == pytest.approx(GROUND_ALTITUDE_M)

    def read_video_survey(log):
        return read_survey(Capture((video_path,), log), tmp_path / "map", Workspace(tmp_path / "work"))

    rows = (f"{pose.time_s},{{1}},{{0}},1000".format(*Town.to_lonlat((pose.east_m, 24))) for pose in poses)
    (tmp_path / "log.csv").write_text("\n".join(["time,a,b,altitude", *rows]))
    survey = read_video_survey(FlightLog(tmp_path / "log.csv", 0, LogOptions(None, "ft", {"lat": "a", "lon": "b"})))
    assert (survey.shots[0].altitude_m, survey.take_off_altitude_m) == (pytest.approx(304.8), None)
    video_path.with_suffix(".srt").write_text("1\n00:00:00,000 --> 00:00:01,000\nHello\n")
    assert not read_video_survey(FlightLog()).shots[0].has_position
    assert "The subtitles cannot be used" in caplog.text


def test_make_map_rejects_hovering_video(real_data, tmp_path):
    with raises_error("survey_no_parallax", "Fly lanes", error_type=InputError):
        make_map(next((real_data / "video").glob("*.mp4")), tmp_path / "map")


def test_make_map_resumes_after_interrupt(photos, tmp_path, monkeypatch):
    def interrupt_merging(stage, completed_count, total_count):
        if stage == "Merging heights":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        make_map(photos, tmp_path / "map", progress=interrupt_merging)
    with raises_error("map_not_found", tmp_path / "map", error_type=InputError):
        Map.load(tmp_path / "map")
    monkeypatch.setattr(dense_pipeline, "compute_dense_points", None)
    stages = set()
    site_map = make_map(photos, tmp_path / "map", progress=lambda stage, *_: stages.add(stage))
    assert "Merging heights" in stages and "Matching photos" not in stages
    assert all((site_map.folder / name).stat().st_size for name in storage.MAP_FILES)


def test_make_map_does_not_overwrite_unrelated_files(photos, tmp_path):
    (tmp_path / "report.html").write_text("an inspection")
    with raises_error("map_output_conflict", "report.html", error_type=InputError):
        make_map(photos, tmp_path)


def test_only_make_map_requires_extra(tmp_path):
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["pycolmap", "laspy", "lazrs", "trimesh"]))
import skymend.town.footage, skymend_client.fusion.clearance, skymend_client.fusion.registered_video
from skymend.cli.main import run
skymend.fuse({str(SAMPLES_DIRECTORY / "map-1")!r}, out="view.html")
skymend.render_views({str(SAMPLES_DIRECTORY / "map-1")!r}, "views", flight=skymend.Flight(20, width_px=64))
run()
"""
    command = [sys.executable, "-c", script, "map", "x", "--out", "map"]
    process = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert_command_error(process, "map_extra_missing", "pip install 'skymend[map]'")
    assert process.returncode == 4
    assert (tmp_path / "view.html").exists() and (tmp_path / "views" / "views.csv").exists()


def test_make_map_rejects_too_many_photos_unopened(tmp_path):
    for index in range(MAX_PHOTO_COUNT + 1):
        (tmp_path / f"{index}.jpg").touch()
    with raises_error("survey_too_many_photos", "at most 3,000", "got 3,001", error_type=InputError):
        make_map(tmp_path, tmp_path / "map")


def test_load_opens_stored_map_and_rejects_newer_format(tmp_path):
    sample_directory = SAMPLES_DIRECTORY / "map-1"
    site_map = Map.load(sample_directory)
    assert site_map.views[0].intrinsics.size == (400, 300)
    assert np.nanmedian(site_map.relief().measured_heights) == pytest.approx(GROUND_ALTITUDE_M, abs=1)
    assert site_map.colours(site_map.grid)[..., 3].any()
    (tmp_path / "map.json").write_text(
        (sample_directory / "map.json").read_text().replace('"version":1', '"version":2')
    )
    with raises_error("map_newer_format", "version 2", error_type=InputError):
        Map.load(tmp_path)
