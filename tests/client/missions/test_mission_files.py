import csv
import io
import json
import zipfile
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from pymavlink import mavwp

from skymend_client.missions import dji, geographic, mavlink
from skymend_client.missions.formats import MISSION_FORMATS
from skymend_client.missions.mission import Mission, Target, Waypoint

HOME = Waypoint(-33.9, -70.5, 30.0)
STOP = Waypoint(-33.899, -70.5, 40.0, (Target("<roof> & co", -33.899, -70.5 + 40 / 92_490),))
MISSION = Mission("mission", (HOME, Waypoint(-33.9, -70.499, 35.0), STOP, HOME), 6.0, home_altitude_m=420.0)


def test_wpl_loads_in_pymavlink(tmp_path):
    (path := tmp_path / "mission.waypoints").write_text(mavlink.serialize_wpl(MISSION))
    loader = mavwp.MAVWPLoader()
    loader.load(str(path))
    assert [item.command for item in loader.wpoints] == [16, 22, 178, 16, 16, 201, 16, 203, 16, 201, 16, 20]
    assert [item.seq for item in loader.wpoints] == list(range(12))
    home, take_off, _, above_home, first = loader.wpoints[:5]
    assert (above_home.x, above_home.y, above_home.z) == (take_off.x, take_off.y, 30)
    aim, hold, trigger, pause, release = loader.wpoints[5:10]
    assert (aim.x, hold.param1, trigger.x, pause.param1, pause.x) == (-33.899, 3, 1, 2, hold.x)
    assert (release.x, release.y, release.z) == (0, 0, 0)
    assert (home.frame, home.z, take_off.frame, take_off.z) == (0, 420, 3, 30)
    assert (first.frame, first.x, first.y, first.z) == (3, -33.9, -70.499, 35)
    assert {len(row.split("\t")) for row in path.read_text().splitlines()[1:]} == {12}


def test_plan_has_home_and_geofence():
    zone = ((-33.91, -70.5), (-33.91, -70.49), (-33.92, -70.49))
    plan = json.loads(mavlink.serialize_plan(replace(MISSION, no_fly=(zone,), lands_at_end=True)))
    items = plan["mission"]["items"]
    assert plan["mission"]["plannedHomePosition"] == [-33.9, -70.5, 420]
    assert [item["doJumpId"] for item in items] == list(range(1, 12))
    assert {len(item["params"]) for item in items} == {7}
    assert (items[0]["command"], items[-1]["command"]) == (22, 21)
    assert plan["geoFence"]["polygons"] == [{"inclusion": False, "polygon": [*map(list, zone)], "version": 1}]


def test_sea_level_mission_uses_absolute_frame():
    mission = replace(MISSION, heights_above="sea level")
    assert {item.frame for item in mavlink.build_mission_items(mission) if item.command in (16, 22)} == {0}
    assert "<altitudeMode>absolute" in geographic.serialize_kml(mission)


def parse_wpml(content, name):
    return ElementTree.fromstring(zipfile.ZipFile(io.BytesIO(content)).read(f"wpmz/{name}"))


def test_wpml_coordinates_and_camera_angles():
    waylines = parse_wpml(dji.serialize_wpml(MISSION), "waylines.wpml")
    assert waylines.findtext(".//{*}executeHeightMode") == "relativeToStartPoint"
    assert waylines.findtext(".//{*}coordinates") == "-70.50000000,-33.90000000"
    assert [float(height.text) for height in waylines.findall(".//{*}executeHeight")] == [30, 35, 40, 30]
    assert (waylines.findtext(".//{*}aircraftHeading"), waylines.findtext(".//{*}gimbalPitchRotateAngle")) == (
        "90",
        "-45",
    )


def test_wpml_turns_shorter_way_and_completes_photo_action():
    offsets = {"west": (0, -4e-4), "north_east": (3e-4, 3e-4), "north": (4e-4, -1e-5)}
    targets = tuple(Target(name, STOP.lat + north, STOP.lon + east) for name, (north, east) in offsets.items())
    mission = replace(MISSION, waypoints=(HOME, replace(STOP, targets=targets), HOME))
    waylines = parse_wpml(dji.serialize_wpml(mission), "waylines.wpml")

    def list_texts(tag):
        return [node.text for node in waylines.findall(f".//{{*}}{tag}")]

    assert list_texts("aircraftPathMode") == ["counterClockwise", "clockwise", "counterClockwise"]
    assert list_texts("fileSuffix") == ["west", "north-east", "north"]
    assert list_texts("useGlobalPayloadLensIndex") == ["0"] * 3
    assert list_texts("actionActuatorFunc")[3:5] == ["takePhoto", "hover"]
    assert not any("Fly" in mission_format.application for mission_format in MISSION_FORMATS)


def test_litchi_columns_and_camera_angles():
    header, *rows = csv.reader(dji.serialize_litchi(MISSION).splitlines())
    assert {len(row) for row in rows} == {len(header)} == {46}
    assert rows[2][8:20] == ["4", "90", "5", "-45", "0", "3000", "1", "0", "0", "2000", "-1", "0"]


def test_xml_escapes_names_and_gpx_uses_altitudes():
    gpx, kml = (
        ElementTree.fromstring(serialize(MISSION)) for serialize in (geographic.serialize_gpx, geographic.serialize_kml)
    )
    assert [float(height.text) for height in gpx.findall(".//{*}ele")] == [450, 455, 460, 450]
    assert "<roof> & co" in [name.text for name in kml.findall(".//{*}name")]
    assert "<ele>" not in geographic.serialize_gpx(replace(MISSION, home_altitude_m=None))


@pytest.fixture
def real_missions(real_data):
    return real_data / "missions"


def test_plan_keys_match_real_files(real_missions):
    actual = json.loads(mavlink.serialize_plan(MISSION))
    plans = [json.loads(path.read_bytes()) for path in real_missions.glob("*/*.plan")]
    simple_items = [item for plan in plans for item in plan["mission"]["items"] if item["type"] == "SimpleItem"]
    pairs = [(actual, plans), (actual["mission"], [plan["mission"] for plan in plans])]
    for actual_object, references in pairs + [(item, simple_items) for item in actual["mission"]["items"]]:
        assert set.intersection(*map(set, references)) <= set(actual_object) <= set().union(*references)


def test_text_headers_match_real_files(real_missions):
    for text, name in (
        (dji.serialize_litchi(MISSION), "litchi-csv/46col-metres.csv"),
        (mavlink.serialize_wpl(MISSION), "wpl110/fuji.waypoints"),
    ):
        assert text.splitlines()[0] == (real_missions / name).read_text().splitlines()[0]


@pytest.mark.parametrize("name", ["template.kml", "waylines.wpml"])
def test_wpml_nesting_matches_real_files(real_missions, name):
    def list_nestings(root):
        return {(parent.tag.split("}")[1], child.tag.split("}")[1]) for parent in root.iter() for child in parent}

    actual = list_nestings(parse_wpml(dji.serialize_wpml(replace(MISSION, waypoints=MISSION.waypoints[:2])), name))
    references = [list_nestings(parse_wpml(path.read_bytes(), name)) for path in real_missions.glob("dji-wpml/*.kmz")]
    assert {tag for _, tag in actual - set.union(*references)} <= {"waypointHeadingPathMode"}
    optional = {"distance", "duration", "waypointHeadingAngle", "waypointPoiPoint", "waypointHeadingAngleEnable"}
    assert {tag for _, tag in set.intersection(*references) - actual} <= optional
