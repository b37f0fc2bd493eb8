import json
import os
import threading
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from skymend.api.mission import upload_mission
from skymend_client.drone import mission_protocol, mission_upload
from skymend_client.missions import mavlink
from skymend_client.missions.loading import load_mission_file
from skymend_client.missions.mission import Mission, Target, Waypoint
from skymend_common.utils.errors import InputError
from tests.support.errors import raises_error
from tests.support.fleet_checks import wait_until
from tests.support.mavlink_vehicle import FENCE, MavlinkVehicle

HOME = Waypoint(48.0, 9.0, 30.0)
LAP = (Waypoint(48.001, 9.0, 30.0), Waypoint(48.001, 9.001, 35.55), Waypoint(48.0, 9.001, 30.0))
STOP = Waypoint(48.0005, 9.0, 30.0, (Target("roof", 48.0005, 9.0002),))
ZONE = ((48.01, 9.0), (48.01, 9.01), (48.02, 9.01))
MISSION = Mission("mission", (HOME, STOP, *LAP, HOME), 6.5, no_fly=(ZONE,))
LAPS_MISSION = Mission("mission", (HOME, *LAP * 5, HOME), 6.5, max_item_count=12)


@pytest.fixture
def start_vehicle(monkeypatch):
    monkeypatch.setattr(mission_upload, "_DISCOVERY_S", 0.3)
    monkeypatch.setattr(mission_protocol, "_RETRY_INTERVAL_S", 0.05)
    monkeypatch.setattr(mission_protocol, "_COUNT_RETRY_INTERVAL_S", 0.3)
    with ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(closing(MavlinkVehicle(*args, **options)))


@pytest.fixture
def plan(tmp_path):
    (path := tmp_path / "mission.plan").write_text(mavlink.serialize_plan(MISSION))
    return path


def list_flown_positions(items):
    """Execute stored `items` as an autopilot does, for which a jump's target is an index into them."""
    positions = []
    index = 0
    jump_count = 0
    while index < len(items):
        item = items[index]
        index += 1
        if item.command == 177 and jump_count < item.param2:
            jump_count += 1
            index = int(item.param1)
        elif item.command == 16 and item.frame != 0:
            positions.append((round(item.x / 1e7, 6), round(item.y / 1e7, 6)))
    return positions


@pytest.mark.parametrize(
    ("autopilot", "expected"),
    [
        ("px4", [22, 178, 16, 195, 16, 2000, 16, 197, 16, 16, 16, 16, 20]),
        ("ardupilot", [16, 22, 178, 16, 201, 16, 203, 16, 201, 16, 16, 16, 16, 20]),
    ],
)
@pytest.mark.parametrize("planned_for", ["px4", "ardupilot"])
def test_upload_survives_loss_and_starts_nothing(start_vehicle, plan, autopilot, expected, planned_for):
    plan.write_text(mavlink.serialize_plan(replace(MISSION, autopilot=planned_for)))
    vehicle = start_vehicle(autopilot, loss=0.25)
    result = upload_mission(plan.parent, vehicle.address)
    assert (result.autopilot, result.item_count, result.fence_item_count) == (autopilot, 13, 3)
    assert [item.command for item in vehicle.lists[0]] == expected
    assert [(item.command, item.param1, item.x / 1e7, item.y / 1e7) for item in vehicle.lists[FENCE]] == [
        (5002, 3, *vertex) for vertex in ZONE
    ]
    assert set(vehicle.commands) == {511}
    assert not vehicle.received_types & {"SET_MODE", "COMMAND_INT", "MISSION_SET_CURRENT"}


@pytest.mark.parametrize("autopilot", ["px4", "ardupilot"])
@pytest.mark.parametrize("serialize", [mavlink.serialize_plan, mavlink.serialize_wpl])
def test_upload_keeps_every_corner_of_repeated_laps(start_vehicle, plan, autopilot, serialize):
    plan.write_text(serialize(LAPS_MISSION))
    vehicle = start_vehicle(autopilot)
    upload_mission(plan, vehicle.address)
    assert 177 in [item.command for item in vehicle.lists[0]]
    assert list_flown_positions(vehicle.lists[0]) == [(point.lat, point.lon) for point in LAPS_MISSION.waypoints]


def test_upload_command_keeps_inclusion_fence(start_vehicle, plan, skymend, tmp_path):
    vehicle = start_vehicle()
    content = json.loads(plan.read_text())
    content["geoFence"]["polygons"][0]["inclusion"] = True
    (inclusion_plan := tmp_path / "inclusion.plan").write_text(json.dumps(content))
    upload_mission(inclusion_plan, vehicle.address)
    vehicle.reboot()
    result = json.loads(skymend("mission", "upload", plan, "--mavlink", vehicle.address, "--json").stdout)
    assert (result["items"], result["fence_items"]) == (13, 6)
    assert [item.command for item in vehicle.lists[FENCE]] == [5001] * 3 + [5002] * 3


def test_upload_rejects_armed_distant_or_ambiguous_vehicle(start_vehicle, plan):
    vehicle = start_vehicle(position=(48.00034, 9.0))
    with raises_error("vehicle_far_from_home", "38 m", "--max-distance"):
        upload_mission(plan, vehicle.address)
    vehicle.position = (48.0, 9.0)
    vehicle.is_armed = True
    with raises_error("vehicle_armed"):
        upload_mission(plan, vehicle.address)
    vehicle.is_armed = False
    second_vehicle = start_vehicle(port=vehicle.port, system_id=2)
    with raises_error("vehicle_ambiguous", "[1, 2]"):
        upload_mission(plan, vehicle.address)
    upload_mission(plan, vehicle.address, system_id=2)
    assert second_vehicle.lists[0]
    assert not any(name.startswith("MISSION") for name in vehicle.received_types)


def test_upload_reports_full_or_corrupting_vehicle(start_vehicle, plan):
    vehicle = start_vehicle()
    vehicle.capacities[FENCE] = 2
    with raises_error("mission_rejected", "fence", "NO_SPACE"):
        upload_mission(plan, vehicle.address)
    assert not vehicle.lists[0]
    vehicle.capacities[FENCE] = 64
    vehicle.on_item = lambda item: setattr(item, "z", item.z - (item.seq == 8))
    with raises_error("mission_verification_failed", "item 8"):
        upload_mission(plan, vehicle.address)


def test_upload_stops_when_vehicle_is_armed(start_vehicle, plan):
    vehicle = start_vehicle()

    def arm_vehicle(item):
        vehicle.is_armed = True
        threading.Event().wait(0.12)

    vehicle.on_item = arm_vehicle
    with raises_error("vehicle_armed", "during"):
        upload_mission(plan, vehicle.address)
    assert not vehicle.lists[0]


@pytest.mark.parametrize("mission", [MISSION, LAPS_MISSION, replace(LAPS_MISSION, max_item_count=500)])
def test_mavsdk_uploads_plan_to_px4(start_vehicle, plan, mission):
    mavsdk = pytest.importorskip("mavsdk")
    from mavsdk.plugins.mission_raw import MissionRaw

    plan.write_text(mavlink.serialize_plan(mission))
    vehicle = start_vehicle()
    with mavsdk.Mavsdk(mavsdk.Configuration.create_with_component_type(mavsdk.ComponentType.GROUND_STATION)) as sdk:
        sdk.add_any_connection(f"udpin://127.0.0.1:{vehicle.port}")
        client = MissionRaw(wait_until(lambda: sdk.first_autopilot(1), 30))
        imported = client.import_qgroundcontrol_mission(os.fspath(plan))
        client.upload_mission(imported.mission_items)
        if mission.no_fly:
            client.upload_geofence(imported.geofence_items)
        client.destroy()
    expected = [(point.lat, point.lon) for point in mission.waypoints for _ in range(1 + len(point.targets))]
    assert list_flown_positions(vehicle.lists[0]) == expected
    assert len(vehicle.lists[FENCE]) == sum(map(len, mission.no_fly))


def test_load_reads_real_missions(real_data):
    for path in (*real_data.glob("missions/*/*.plan"), *real_data.glob("missions/*/*.waypoints")):
        if "structured_scan" in path.name:
            with raises_error("mission_file_invalid", "QGroundControl"):
                load_mission_file(path)
        elif "Fence" not in path.name:
            assert load_mission_file(path).items


@given(st.data())
def test_load_rejects_or_reads_corrupted_file(tmp_path_factory, data):
    text = data.draw(st.sampled_from([mavlink.serialize_plan(LAPS_MISSION), mavlink.serialize_wpl(MISSION)]))
    start = data.draw(st.integers(0, len(text)))
    path = tmp_path_factory.getbasetemp() / "corrupted.plan"
    path.write_text(text[:start] + data.draw(st.sampled_from(["", "1e999", "null", '"', "-"])) + text[start + 3 :])
    try:
        assert all(abs(item.position[0]) <= 90 for item in load_mission_file(path).items if item.frame != 2)
    except InputError as error:
        assert error.code == "mission_file_invalid"
