import csv
import json
import re
import shutil
from dataclasses import replace
from functools import partial
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import shapely
from playwright.sync_api import expect

from skymend.api.mapping import Flight, fuse, render_views
from skymend.town import Camera, Pose, Town
from skymend.town.houses import EAVES_HEIGHT_M, RIDGE_HEIGHT_M, compute_projection_matrix
from skymend.town.town import SOUTH_WEST
from skymend_client.flight_logs.reading import read_log
from skymend_client.fusion.inspection import MapFusion
from skymend_client.fusion.registered_video import RegisteredVideo
from skymend_client.fusion.registration import FrameRegistrar
from skymend_client.fusion.viewer import write_viewer
from skymend_client.geometry import homography
from skymend_client.geometry.camera import compute_focal_px
from skymend_client.imaging.images import read_image, resize_image, sample_bilinear
from skymend_client.inspection.results.storage import load_inspection
from skymend_client.mapping.inputs.video import SurveyVideoSource
from skymend_client.sources.factory import FlightLog
from skymend_client.sources.frame import Frame, Rig
from skymend_common.utils.progress import no_op_progress
from tests.support.browser import has_horizontal_overflow
from tests.support.errors import raises_error
from tests.support.mapping_scene import CAMERA, get_raised_town, to_town_coordinates


def write_route(path, *positions):
    path.write_text(json.dumps({"type": "LineString", "coordinates": Town.to_lonlat(positions).tolist()}))
    return path


@pytest.mark.parametrize("subtitles", [True, False])
def test_fusion_registers_video_and_measures_sloped_area(town_map, later_flight, tmp_path, subtitles):
    video, poses = later_flight
    source = SurveyVideoSource(
        video if subtitles else shutil.copy(video, tmp_path / "a.mp4"), FlightLog(), Rig(), no_op_progress
    )
    fusion = MapFusion(town_map, source)
    cameras = [frame.projection for frame in source.frames]
    assert fusion.unregistered_count == 0
    for camera, pose in zip(cameras, poses, strict=True):
        x, y, depth = compute_projection_matrix(CAMERA, pose) @ (pose.east_m + 5, 24, 0, 1)
        if 20 < x / depth < 620 and pose.east_m > 22:
            position = fusion.surface.to_site(camera.to_plane(np.array([[x, y]]) / depth + 0.5))
            assert to_town_coordinates(town_map, np.append(position, 0))[:2] == pytest.approx(
                (pose.east_m + 5, 24), abs=0.4
            )

    house = get_raised_town().houses[1]
    edge = shapely.get_coordinates(house.footprint.segmentize(0.25))
    projected = (
        np.column_stack([edge, house.get_roof_height(edge[:, 1]), np.ones(len(edge))])
        @ compute_projection_matrix(CAMERA, poses[2]).T
    )
    outline = homography.repair_polygons(
        shapely.Polygon(cameras[2].to_plane(projected[:, :2] / projected[:, 2:] + 0.5))
    )
    slope_factor, height_m = fusion.surface.measure_slope_and_height(outline)
    assert outline.area * slope_factor == pytest.approx(house.roof_area_m2, rel=0.05)
    assert height_m == pytest.approx((EAVES_HEIGHT_M + RIDGE_HEIGHT_M) / 2, abs=0.4)


def test_fusion_applies_map_calibration_to_same_camera(town_map):
    view = town_map.views[4]
    lens = replace(view.intrinsics, distortion=(-0.2, 0.05, 0, 0, 0))
    width, height = lens.size
    pixels = np.indices(lens.size).T.reshape(-1, 2) + 0.5
    source_pixels = view.intrinsics.project_unbounded(lens.cast_rays(pixels)).reshape(height, width, 2)
    image = sample_bilinear(read_image(view.path), source_pixels)
    site_map = replace(town_map, record=town_map.record.model_copy(update={"lenses": (lens,)}))
    registrar = FrameRegistrar(site_map, town_map.relief(), lens.focal_px / compute_focal_px(1, lens.size))
    registered = registrar.register_frame(Frame("a.jpg", lens.size, partial(resize_image, image)), None)
    corners = np.array([[40, 40], [width - 40, height - 40]])
    np.testing.assert_allclose(
        registered.cast_rays(corners), replace(view, intrinsics=lens).cast_rays(corners), atol=0.01
    )


def test_inspect_with_map_measures_roof_hole(town_map, town_model, later_flight, tmp_path, skymend, page, coarse_view):
    skymend("inspect", town_model, later_flight[0], "--map", town_map.folder, "--out", tmp_path / "flight")
    rows = [
        feature["properties"]
        for feature in json.loads((tmp_path / "flight" / "defects.geojson").read_text())["features"]
    ]
    hole = max(
        (defect for defect in get_raised_town().town.defects if defect.object == "roof"),
        key=lambda defect: defect.area_m2,
    )
    positions = shapely.points(Town.to_metres([(row["longitude"], row["latitude"]) for row in rows]))
    hole_row = max(
        (row for row, position in zip(rows, positions, strict=True) if hole.outline_m.contains(position)),
        key=lambda row: row["area_m2"],
    )
    assert hole_row["area_m2"] == pytest.approx(get_raised_town().get_surface_area_m2(hole), rel=0.1)
    assert EAVES_HEIGHT_M < hole_row["height_m"] < RIDGE_HEIGHT_M

    page.set_viewport_size({"width": 900, "height": 400})
    page.goto(fuse(town_map, inspection=tmp_path / "flight", out=tmp_path / "view.html").page.as_uri())
    page.locator("#defects").get_by_role("button", name=hole_row["id"], exact=True).click()
    east, north, _ = map(float, re.findall(r"\d+\.\d", page.locator("#position").inner_text()))
    assert hole.outline_m.buffer(0.2).contains(shapely.Point(np.subtract((east, north), SOUTH_WEST)))


def test_viewer_draws_defect_without_area_and_zooms_by_pinch(town_map, painted_flight, tmp_path, page, coarse_view):
    inspection = load_inspection(painted_flight)
    defects = tuple(defect.model_copy(update={"outlined": False}) for defect in inspection.defects)
    write_viewer(town_map, tmp_path / "view.html", inspection.model_copy(update={"defects": defects}))
    page.set_viewport_size({"width": 390, "height": 500})
    page.goto((tmp_path / "view.html").as_uri())
    expect(page.locator("#model")).to_have_attribute("data-drawn", "model")
    expect(page.locator("#defects td.number").first).to_have_text("\N{EN DASH}")
    assert not has_horizontal_overflow(page)
    distance = page.evaluate("orbit.distance")
    session = page.context.new_cdp_session(page)
    top = page.locator("#model").bounding_box()["y"]
    for event_type, spread_px in (("touchStart", 60), ("touchMove", 120)):
        points = [{"x": 195 + sign * spread_px, "y": top + 10} for sign in (-1, 1)]
        session.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": points})
    page.wait_for_function("distance => Math.abs(orbit.distance / distance - 0.5) < 0.01", arg=distance)


def test_fuse_rejects_other_site(town_map, tmp_path):
    video = get_raised_town().write_video(
        [Pose(time, 9000, 0, 30, 0) for time in (0, 1)], tmp_path / "far.mp4", Camera(64, 48)
    )
    with raises_error("fusion_other_site"):
        fuse(town_map, video=video, out=tmp_path / "view.html")


def test_render_views_match_photos_and_carry_pose(town_map, tmp_path):
    route = write_route(tmp_path / "route.geojson", (12, 24), (52, 24))
    flight = Flight(25, -80, 20, 320)
    tour = render_views(town_map, tmp_path / "views", route=route, flight=flight)
    track = read_log(tmp_path / "views")
    assert Town.to_metres(np.column_stack([track.lon, track.lat])) == pytest.approx(
        np.array([(22, 24), (42, 24)]), abs=0.05
    )
    expected = get_raised_town().render_image(Camera(320, 180), Pose(0, 22, 24, 25, 90, -80))
    assert np.median(np.abs(read_image(tour.pictures[0]).astype(int) - expected)) < 10
    with (tmp_path / "views" / "views.csv").open() as file:
        assert [0.3 < float(row["greening_rate"]) < 0.9 for row in csv.DictReader(file)] == [True, True]
    header = (tmp_path / "views" / "views.csv").read_text("utf-8-sig").splitlines()[0]
    assert header == "picture,latitude,longitude,altitude_m,yaw_deg,pitch_deg,mapped_share,greening_rate"
    with raises_error("render_output_not_empty", tmp_path / "views"):
        render_views(town_map, tmp_path / "views")
    with raises_error("render_outside_map", route):
        render_views(town_map, tmp_path / "none", route=write_route(route, (900, 0), (950, 0)))


def test_viewer_projects_video_and_zooms_to_original_pixels(town_map, later_flight, tmp_path, page, coarse_view):
    fused = fuse(town_map, video=later_flight[0], out=tmp_path / "view.html")
    assert fused.registered == fused.frames == 25
    page.set_viewport_size({"width": 900, "height": 520})
    page.goto(fused.page.as_uri())
    page.locator("#time").fill("10")
    expect(page.locator("#model")).to_have_attribute("data-drawn", "frame 10")
    page.locator("#model").click()
    expect(page.locator("#zoom img")).to_have_js_property("naturalWidth", 640)

    position = np.array(re.findall(r"\d+\.\d", page.locator("#position").inner_text()), float) - (
        *town_map.site.origin,
        0,
    )
    view = next(view for view in town_map.views if view.name in page.locator("#photo").inner_text())
    page.locator("#photo").select_option(
        index=page.evaluate("n => zoom.observations.findIndex(o => o.photo.name === n)", view.name)
    )
    expect(page.locator("#zoom img")).to_have_js_property("src", view.path.as_uri())
    pixel = np.array(page.locator("#zoom").get_attribute("data-pixel").split(","), float)
    assert pixel == pytest.approx(view.project_points(position), abs=2)
    resolutions = page.evaluate("zoom.observations.filter(o => !o.isOccluded).map(o => o.metresPerPixel)")
    assert resolutions == sorted(resolutions) and len(resolutions) > 3

    page.goto((town_map.folder / "report.html").as_uri())
    expect(page.locator("#placed")).to_have_text("14 of 14")
    assert not has_horizontal_overflow(page)


def test_fusion_clears_only_position_warnings(town_map, later_flight):
    source = SurveyVideoSource(later_flight[0], FlightLog(), Rig(), no_op_progress)
    source.frames = islice(source.frames, 2)
    source.add_position_warning("The log has no heading.")
    source.add_warning("assumed.mp4 is truncated.")
    MapFusion(town_map, source)
    assert len(list(source.frames)) == 2
    assert source.warnings == ["assumed.mp4 is truncated."]


def test_viewer_scene_keys_are_stable(town_map, tmp_path, coarse_view):
    outline = shapely.box(0, 0, 1, 1)
    defect = SimpleNamespace(id="1", object="roof", grade=1, area_m2=1.0, outline=outline, located=True)
    vars(defect).update(damage_type="collapse", severity="high", suspected=False, review="unreviewed")
    lat, lon = town_map.site.to_degrees(town_map.views[0].position)
    inspection = SimpleNamespace(origin=(lon, lat), repair_list=lambda: [defect])
    write_viewer(town_map, tmp_path / "view.html", inspection, RegisteredVideo(b"", 10, town_map.views[:1], [], 1, 1))
    scene = json.loads(re.search(r'id="scene"[^>]*>(.*?)</script>', (tmp_path / "view.html").read_text())[1])
    camera_keys = {"axes", "position", "size", "focal", "centre", "bend"}
    assert scene.keys() == {"grid", "heights", "known", "texture", "origin", "crs", "photos", "defects", "film"}
    assert scene["grid"].keys() == {"west", "north", "cell", "rows", "columns", "low", "high"}
    assert scene["photos"][0].keys() == camera_keys | {"name", "url"}
    assert scene["defects"][0].keys() == {"id", "object", "grade", "area", "spot", "rings", "type", "severity"}
    assert scene["film"].keys() == {"mp4", "rate", "views"}
    assert scene["film"]["views"][0].keys() == camera_keys
