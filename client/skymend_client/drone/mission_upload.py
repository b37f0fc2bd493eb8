"""Upload a mission and its fence to a disarmed vehicle at the mission's home, and verify them by reading them back."""

import math
import time
from contextlib import closing
from dataclasses import dataclass, replace

from pymavlink.dialects.v20 import ardupilotmega as mavlink

from skymend_client.drone.mission_protocol import FENCE, LIST_NAMES, MISSION, MissionClient
from skymend_client.flight_logs.track import Autopilot, find_autopilot
from skymend_client.geometry.geodesy import compute_distance_m
from skymend_client.missions.loading import MissionFile
from skymend_client.missions.mavlink import Command, Frame, MissionItem, translate_item
from skymend_client.sources.live.telemetry import PoseHistory
from skymend_client.sources.live.vehicle import DeviceSelection, VehicleConnection
from skymend_common.utils.errors import InputError, SetupError

_COMPONENT_ID = mavlink.MAV_COMP_ID_ONBOARD_COMPUTER2
"""It differs from the drone service's, which may use the same router."""
_CONNECT_TIMEOUT_S = 10.0
_DISCOVERY_S = 1.5
"""Every vehicle on the link sends a heartbeat, and its GPS state, within this time."""
_MAX_UPLOAD_COUNT = 2
_NON_INT_FRAMES = {5: 0, 6: 3, 11: 10}
"""A vehicle may return an item in either variant of a frame."""
_EXCLUSION_COMMANDS = (Command.FENCE_EXCLUSION_VERTEX, Command.FENCE_EXCLUSION_CIRCLE)
_VERIFIED_PARAMS: dict[int, tuple[int, ...]] = {
    Command.WAYPOINT: (0,),
    Command.JUMP: (0, 1),
    Command.CHANGE_SPEED: (1,),
    Command.FENCE_INCLUSION_VERTEX: (0,),
    Command.FENCE_EXCLUSION_VERTEX: (0,),
    Command.FENCE_INCLUSION_CIRCLE: (0,),
    Command.FENCE_EXCLUSION_CIRCLE: (0,),
}
"""Autopilots store only the parameters that they use, so the others may come back changed."""


@dataclass(frozen=True)
class UploadResult:
    system_id: int
    autopilot: Autopilot
    item_count: int
    fence_item_count: int
    """Zero if the mission has no fence, which leaves the vehicle's unchanged."""
    home_distance_m: float


def upload_mission_file(
    mission: MissionFile, address: str, system_id: int | None, max_distance_m: float
) -> UploadResult:
    """Upload `mission` to the vehicle at `address`, if it is disarmed and within `max_distance_m` of home."""
    rates_hz = {"GLOBAL_POSITION_INT": 1, "GPS_RAW_INT": 1}
    vehicle = VehicleConnection(address, DeviceSelection(system_id), rates_hz=rates_hz, component_id=_COMPONENT_ID)
    with closing(vehicle):
        lat, lon = _wait_for_position(vehicle)
        autopilot = _check_vehicle(vehicle, is_selected=system_id is not None)
        distance_m = float(compute_distance_m(lat, lon, *mission.home[:2]))
        if not distance_m <= max_distance_m:
            raise InputError(
                f"the vehicle is {distance_m:,.0f} m from the mission's home at {mission.home[0]:.6f}, "
                f"{mission.home[1]:.6f}, and may be {max_distance_m:g} m at most. The heights are measured from "
                "there: move the vehicle, or raise --max-distance",
                code="vehicle_far_from_home",
            )
        client = MissionClient(vehicle, _COMPONENT_ID)
        # The fence goes first, so that a failure never leaves the new mission without it.
        fence_items = _merge_fence(mission.fence_items, client.download_items(FENCE)) if mission.fence_items else []
        if fence_items:
            _upload_and_verify(client, FENCE, fence_items)
        items = _prepare_items(mission, autopilot)
        _upload_and_verify(client, MISSION, items, has_home_item=autopilot == "ardupilot")
        assert vehicle.system_id
        return UploadResult(vehicle.system_id, autopilot, len(mission.items), len(fence_items), round(distance_m, 1))


def _wait_for_position(vehicle: VehicleConnection) -> tuple[float, float]:
    """Start `vehicle`, and return its latitude and longitude once it is known to be disarmed."""
    poses = PoseHistory()
    vehicle.add_listener(poses.handle_message)
    vehicle.start()
    start_s = time.monotonic()
    while (elapsed_s := time.monotonic() - start_s) < _CONNECT_TIMEOUT_S:
        if vehicle.is_armed:
            raise SetupError("the vehicle is armed: disarm it before an upload", code="vehicle_armed")
        if vehicle.heartbeat and poses.origin and poses.get_reading(time.monotonic()) and elapsed_s > _DISCOVERY_S:
            return poses.origin.lat, poses.origin.lon
        time.sleep(0.05)
    if not vehicle.heartbeat:
        raise SetupError(
            f"no autopilot sent a heartbeat to {vehicle.address} in {_CONNECT_TIMEOUT_S:g} s: check the address, the "
            "baud rate and --system-id",
            code="vehicle_not_found",
        )
    raise SetupError(
        "the vehicle has no GPS fix, so its distance from the mission's home is unknown: wait for one outdoors",
        code="autopilot_no_position",
    )


def _check_vehicle(vehicle: VehicleConnection, is_selected: bool) -> Autopilot:
    if len(vehicle.autopilot_system_ids) > 1 and not is_selected:
        raise InputError(
            f"vehicles {sorted(vehicle.autopilot_system_ids)} are all on this link: choose one with --system-id",
            code="vehicle_ambiguous",
        )
    if not (autopilot := find_autopilot(vehicle.heartbeat.autopilot)):
        raise SetupError(
            f"the autopilot must be PX4 or ArduPilot, got MAV_AUTOPILOT {vehicle.heartbeat.autopilot}: upload with "
            "its own ground station",
            code="vehicle_autopilot_unsupported",
        )
    return autopilot


def _merge_fence(new_items: list[MissionItem], vehicle_items: list[MissionItem]) -> list[MissionItem]:
    """Return `new_items`, with the vehicle's inclusion fence and return point unless they have an inclusion fence."""
    if any(item.command not in _EXCLUSION_COMMANDS for item in new_items):
        return new_items
    return [item for item in vehicle_items if item.command not in _EXCLUSION_COMMANDS] + new_items


def _prepare_items(mission: MissionFile, autopilot: Autopilot) -> list[MissionItem]:
    """ArduPilot keeps home as item 0. PX4 has no such item, so the target of each jump is one lower."""
    items = [translate_item(item, autopilot) for item in mission.items]
    if autopilot == "ardupilot":
        return [MissionItem(Command.WAYPOINT, Frame.SEA_LEVEL, position=mission.home), *items]
    return [
        replace(item, params=((item.params[0] or 0) - 1, *item.params[1:])) if item.command == Command.JUMP else item
        for item in map(_adapt_frame_to_px4, items)
    ]


def _adapt_frame_to_px4(item: MissionItem) -> MissionItem:
    """Mission Planner gives every command a global frame, which PX4 rejects for those without a position."""
    is_positionless = item.command in (Command.JUMP, Command.CHANGE_SPEED, Command.RETURN_TO_LAUNCH)
    return replace(item, frame=Frame.NO_POSITION) if is_positionless else item


def _upload_and_verify(
    client: MissionClient, list_type: int, items: list[MissionItem], has_home_item: bool = False
) -> None:
    for _ in range(_MAX_UPLOAD_COUNT):
        client.upload_items(list_type, items)
        stored_items = client.download_items(list_type)
        pairs = list(enumerate(zip(items, stored_items, strict=False)))[has_home_item:]  # The vehicle sets its home.
        different_indices = [index for index, pair in pairs if not _is_stored_correctly(*pair)]
        if len(stored_items) == len(items) and not different_indices:
            return
    difference = f"item {different_indices[0]} differs" if different_indices else f"it has {len(stored_items)} items"
    raise SetupError(
        f"the {LIST_NAMES[list_type]} that was read back is not the one of {len(items)} items that was sent "
        f"({difference}): do not fly it, and check it in your ground station",
        code="mission_verification_failed",
    )


def _is_stored_correctly(sent: MissionItem, stored: MissionItem) -> bool:
    """ArduPilot stores heights in whole centimetres, and hold times and radii as integers."""
    if sent.command != stored.command:
        return False
    for index in _VERIFIED_PARAMS.get(sent.command, ()):
        sent_value = sent.params[index] or 0
        if not any(abs(value - (stored.params[index] or 0)) < 0.01 for value in (sent_value, math.trunc(sent_value))):
            return False
    is_navigation = sent.command in (Command.WAYPOINT, Command.TAKEOFF, Command.LAND)
    is_aim = sent.command in (Command.SET_ROI, Command.SET_ROI_LOCATION)
    if not (is_navigation or is_aim or sent.command >= mavlink.MAV_CMD_NAV_FENCE_RETURN_POINT):
        return True
    if max(abs(sent.position[axis] - stored.position[axis]) for axis in (0, 1)) > 3e-7:
        return False
    has_same_frame = _NON_INT_FRAMES.get(sent.frame, sent.frame) == _NON_INT_FRAMES.get(stored.frame, stored.frame)
    return not is_navigation or (has_same_frame and abs(sent.position[2] - stored.position[2]) < 0.02)
