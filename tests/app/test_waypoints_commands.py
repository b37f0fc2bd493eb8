import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import shapely
from playwright.sync_api import expect

from skymend.api import waypoints as api
from skymend.town.flights import ORIGIN, FlightProfile, build_lawnmower_route, write_flights
from skymend_client.geometry.geodesy import LocalFrame
from skymend_common.utils.errors import InputError
from tests.support.browser import TABLET_VIEWPORT, has_horizontal_overflow
from tests.support.errors import assert_command_error, raises_error

FRAME = LocalFrame(*ORIGIN)
HTML_INJECTION = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    profile = FlightProfile(fix_count=800, excursion_count=1)
    return write_flights(
        tmp_path_factory.mktemp("logs"), build_lawnmower_route(3, 200, 80), flight_count=4, profile=profile
    )


def make_square_feature(east, north, side=4, **properties):
    lat, lon = FRAME.to_degrees(np.array(shapely.box(east, north, east + side, north + side).exterior.coords))
    ring = np.column_stack([lon, lat]).tolist()
    return {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [ring]}, "properties": properties}


def write_geojson(path, *features):
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path


def test_track_summarises_and_plots(skymend, logs, tmp_path):
    summary = json.loads(skymend("track", logs[0], "--json", "--plot", tmp_path / "plot.png").stdout)
    assert (summary["samples"], len(summary["flights"])) == (800, 1)
    assert summary["bbox"][:2] == pytest.approx(ORIGIN, abs=6e-4)
    assert summary["max_height_m"] == pytest.approx(30, abs=2)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert "Flight 1" in skymend("track", logs[0]).stdout


def test_waypoints_writes_all_files_without_torch(skymend, logs, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    process = skymend("waypoints", *logs, "--out", tmp_path, "--json")
    summary = json.loads(process.stdout)
    assert " torch" not in process.stderr
    missions = {f"mission.{suffix}" for suffix in ("plan", "waypoints", "kmz", "litchi.csv", "gpx", "kml", "geojson")}
    other_files = {"candidates.geojson", "route.geojson", "flights.geojson", "map.html", "summary.json"}
    assert {path.name for path in tmp_path.iterdir()} == missions | other_files
    assert len(json.loads((tmp_path / "candidates.geojson").read_text())["features"]) == summary["candidates"]
    assert len(json.loads((tmp_path / "mission.plan").read_text())["mission"]["items"]) == summary["mission_items"]


def test_compare_waypoints_reports_paper_metrics(logs, caplog):
    rows = {row["method"]: row for row in api.compare_waypoints(logs, api.PlanOptions(cell_m=1.5))}
    assert list(rows) == ["autoencoder", "autoencoder alone", "kmeans", "vote"]
    assert "network is left out" in caplog.text
    assert rows["autoencoder"]["path_m"] == pytest.approx(760, rel=0.1)
    assert rows["kmeans"]["summed_distance_m"] < rows["autoencoder"]["summed_distance_m"]


def test_waypoints_ignores_own_missions_as_logs(logs, tmp_path):
    shutil.copy(logs[0], tmp_path)
    assert [api.waypoints(tmp_path, tmp_path)["flights"] for _ in range(2)] == [1, 1]


def test_waypoints_rejects_invalid_via_in_one_line(skymend, logs, tmp_path):
    process = skymend("waypoints", logs[0], "--out", tmp_path / "out", "--via", "somewhere", ok=False)
    assert len(process.stderr.splitlines()) == 1
    assert_command_error(process, "via_invalid_format", "--via", "somewhere", "--via=47.998,9.001")
    assert not (tmp_path / "out").exists()


def test_revisit_tours_filtered_defects_over_inspection_track(skymend, logs, tmp_path):
    shutil.copy(logs[0], tmp_path / "track.csv")
    write_geojson(
        tmp_path / "defects.geojson",
        make_square_feature(100, 10, id=1, object="roof", grade=4),
        make_square_feature(150, 70, id=2, object="road", grade=3),
        make_square_feature(20, 150, id=3, object="roof", grade=1),
        {"type": "Feature", "geometry": None, "properties": {"id": 4, "object": "roof", "grade": 4}},
    )
    process = skymend("waypoints", "--revisit", tmp_path, "--min-grade", 3, "--out", tmp_path / "again", "--json")
    assert sorted(json.loads(process.stdout)["sorties"][0]["targets"]) == ["defect 1", "defect 2"]
    assert "no position: defects 4" in process.stderr
    summary = api.waypoints((), tmp_path / "again", revisit=tmp_path, objects=["roof"], defects=["2", "3"])
    assert summary["sorties"][0]["targets"] == ["defect 3"]
    with raises_error("revisit_unknown_defect", "defect 9", error_type=InputError):
        api.waypoints((), tmp_path / "again", revisit=tmp_path, defects=["9"])


def test_waypoints_reads_targets_from_csv(logs, tmp_path):
    (table := tmp_path / "targets.csv").write_text("name;lat;lon\nshed;47,998;9,001\n")
    assert api.waypoints(logs[0], tmp_path / "out", targets=table)["sorties"][0]["targets"] == ["target 1"]


@pytest.mark.parametrize(
    ("text", "code", "value"),
    [
        ("not json", "features_not_geojson", "zones.geojson"),
        ('{"type": "Point", "coordinates": [9, 48]}', "no_fly_not_polygon", "zones.geojson"),
        (
            '{"type": "Polygon", "coordinates": [[[5e5, 5e6], [5e5, 6e6], [6e5, 6e6], [5e5, 5e6]]]}',
            "features_not_wgs84",
            "EPSG:4326",
        ),
    ],
)
def test_waypoints_rejects_invalid_no_fly_file(logs, tmp_path, text, code, value):
    (zones := tmp_path / "zones.geojson").write_text(text)
    with raises_error(code, value, error_type=InputError):
        api.waypoints(logs, tmp_path / "out", no_fly=[zones])


def test_waypoints_replaces_only_own_files(logs, tmp_path):
    shutil.copy(Path(__file__).with_name("waypoints_summary_1.json"), tmp_path / "summary.json")
    for name in ("mission.plan", "mission-drone2.plan", "mission-notes.txt"):
        (tmp_path / name).write_text("old")
    api.waypoints(logs[0], tmp_path)
    assert [path.name for path in tmp_path.glob("mission-*")] == ["mission-notes.txt"]
    (tmp_path / "summary.json").write_text('{"format": 2, "files": []}')
    with raises_error("route_newer_format", error_type=InputError):
        api.waypoints(logs[0], tmp_path)
    (tmp_path / "summary.json").unlink()
    with raises_error("route_foreign_mission", error_type=InputError):
        api.waypoints(logs[0], tmp_path)


def test_map_page_works_offline_and_escapes_names(logs, tmp_path, page):
    renamed_log = shutil.copy(logs[0], tmp_path / f"{HTML_INJECTION}.csv")
    targets = write_geojson(
        tmp_path / "targets.geojson",
        make_square_feature(100, 0, name=f"</script>{HTML_INJECTION}"),
        make_square_feature(900, 0, name=HTML_INJECTION),
    )
    zones = write_geojson(tmp_path / "zones.geojson", make_square_feature(90, 110, 20))
    api.waypoints([renamed_log, *logs[1:]], tmp_path / "out", targets=targets, no_fly=[zones])
    page.goto((tmp_path / "out" / "map.html").as_uri())
    layers = ["No-fly zones", "Flights", "Rejected", "Route", "Candidates", "mission", "Targets"]
    expect(page.locator("#layers label")).to_have_text(layers)
    expect(page.locator("#profile polyline")).to_have_count(5)
    expect(page.locator(".notice")).to_contain_text(HTML_INJECTION)
    page.get_by_label("Flights", exact=True).uncheck()
    page.set_viewport_size(TABLET_VIEWPORT)
    assert page.locator("img").count() == 0
    assert not has_horizontal_overflow(page)


def test_waypoints_removes_real_excursion_and_rejects_manual_flights(real_data, tmp_path):
    api.waypoints(real_data / "flight-logs/repeated-amovfly-triangle", tmp_path)
    triangle = shapely.LinearRing([(108.75618, 34.030178), (108.75695, 34.03016), (108.75656, 34.030025)])
    for name in ("candidates.geojson", "mission.geojson"):
        points = shapely.get_coordinates(shapely.from_geojson((tmp_path / name).read_text()))
        assert shapely.distance(shapely.points(points), triangle).max() < 7.5 / 111_000
    with raises_error("route_no_consensus", error_type=InputError):
        api.waypoints(real_data / "flight-logs/repeated-amovfly-manual", tmp_path)
