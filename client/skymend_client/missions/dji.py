"""Missions for DJI's drones: WPML for Pilot 2, and Litchi's CSV. Heights are above the take-off point."""

import io
import re
import time
import zipfile
from itertools import pairwise

from skymend_client.geometry.geodesy import wrap_degrees
from skymend_client.missions.markup import KML_NAMESPACE, XmlNode, prefix_tags, serialize_xml
from skymend_client.missions.mission import CAPTURE_HOLD_S, TARGET_HOLD_S, Mission, Waypoint

MAX_SPEED_M_S = 15.0
_WPML_NAMESPACE = "http://www.dji.com/wpmz/1.0.2"
_MAVIC_3_ENTERPRISE = 77
_STOP_AND_TURN = "toPointAndStopWithDiscontinuityCurvature"
_LITCHI_ACTION_COUNT = 15
_ACTION_NONE = -1
_ACTION_STAY = 0
_ACTION_PHOTO = 1
_ACTION_ROTATE = 4
_ACTION_TILT = 5
_MAX_FILE_SUFFIX_LENGTH = 32
MAX_TARGETS_PER_WAYPOINT = _LITCHI_ACTION_COUNT // 5
"""Each target takes five of a Litchi waypoint's actions."""


def _make_nodes(**contents: object) -> list[XmlNode]:
    return list(prefix_tags("wpml", contents))


def serialize_wpml(mission: Mission) -> bytes:
    """Return `mission` as a KMZ archive. The app edits its `template.kml`, and the drone flies its `waylines.wpml`."""
    speed_m_s = round(mission.speed_m_s, 1)
    first_height_m = round(mission.waypoints[0].height_m, 2)
    heading = _make_nodes(waypointHeadingMode="followWayline", waypointHeadingPathMode="followBadArc")
    turn = _make_nodes(waypointTurnMode=_STOP_AND_TURN, waypointTurnDampingDist=0)
    config = _make_nodes(
        missionConfig=_make_nodes(
            flyToWaylineMode="safely",
            finishAction="autoLand" if mission.lands_at_end else "goHome",
            exitOnRCLost="executeLostAction",
            executeRCLostAction="goBack",
            takeOffSecurityHeight=max(2, first_height_m),
            globalTransitionalSpeed=speed_m_s,
            droneInfo=_make_nodes(droneEnumValue=_MAVIC_3_ENTERPRISE, droneSubEnumValue=0),
        )
    )
    template = _make_nodes(
        templateType="waypoint",
        templateId=0,
        waylineCoordinateSysParam=_make_nodes(coordinateMode="WGS84", heightMode="relativeToStartPoint"),
        autoFlightSpeed=speed_m_s,
        globalHeight=first_height_m,
        gimbalPitchMode="manual",
        globalWaypointHeadingParam=heading,
        globalWaypointTurnMode=_STOP_AND_TURN,
        globalUseStraightLine=1,
    )
    wayline = _make_nodes(
        templateId=0, executeHeightMode="relativeToStartPoint", waylineId=0, autoFlightSpeed=speed_m_s
    )
    arrival_headings_deg = _compute_arrival_headings(mission)
    for index, waypoint in enumerate(mission.waypoints):
        height_m = round(waypoint.height_m, 2)
        position = [("Point", [("coordinates", f"{waypoint.lon:.8f},{waypoint.lat:.8f}")]), *_make_nodes(index=index)]
        template_nodes = _make_nodes(
            ellipsoidHeight=height_m,
            height=height_m,
            useGlobalHeight=0,
            useGlobalSpeed=1,
            useGlobalHeadingParam=1,
            useGlobalTurnParam=1,
            useStraightLine=1,
        )
        wayline_nodes = _make_nodes(
            executeHeight=height_m,
            waypointSpeed=speed_m_s,
            waypointHeadingParam=heading,
            waypointTurnParam=turn,
            useStraightLine=1,
        )
        actions = _build_action_group(index, waypoint, arrival_headings_deg[index])
        template.append(("Placemark", position + template_nodes + actions))
        wayline.append(("Placemark", position + wayline_nodes + actions))

    now_ms = round(time.time() * 1000)
    authorship = _make_nodes(author="Skymend", createTime=now_ms, updateTime=now_ms)
    documents = {
        "template.kml": [*authorship, *config, ("Folder", template)],
        "waylines.wpml": [*config, ("Folder", wayline)],
    }
    namespaces = {"xmlns": KML_NAMESPACE, "xmlns:wpml": _WPML_NAMESPACE}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, nodes in documents.items():
            archive.writestr(f"wpmz/{name}", serialize_xml(("kml", [("Document", nodes)], namespaces)))
    return buffer.getvalue()


def _compute_arrival_headings(mission: Mission) -> list[float]:
    """Return the heading at each waypoint of a drone that faces along its leg. The first faces the second."""
    headings_deg = [start.compute_camera_angles(end)[0] for start, end in pairwise(mission.waypoints)]
    return [*headings_deg[:1], *headings_deg]


def _is_clockwise_shorter(start_deg: float, end_deg: float) -> bool:
    return bool(wrap_degrees(end_deg - start_deg) >= 0)


def _build_action_group(index: int, waypoint: Waypoint, previous_heading_deg: float) -> list[XmlNode]:
    """Return the actions that photograph each target of `waypoint`, which is at `index` in the mission."""
    actions: list[tuple[str, list[XmlNode]]] = []
    for target in waypoint.targets:
        heading_deg, pitch_deg = waypoint.compute_camera_angles(target)
        direction = "clockwise" if _is_clockwise_shorter(previous_heading_deg, heading_deg) else "counterClockwise"
        previous_heading_deg = heading_deg
        file_suffix = "-".join(re.findall(r"[A-Za-z0-9]+", target.name))[:_MAX_FILE_SUFFIX_LENGTH] or "target"
        gimbal = _make_nodes(
            gimbalHeadingYawBase="north",
            gimbalRotateMode="absoluteAngle",
            gimbalPitchRotateEnable=1,
            gimbalPitchRotateAngle=round(pitch_deg),
            gimbalRollRotateEnable=0,
            gimbalRollRotateAngle=0,
            gimbalYawRotateEnable=0,
            gimbalYawRotateAngle=0,
            gimbalRotateTimeEnable=0,
            gimbalRotateTime=0,
            payloadPositionIndex=0,
        )
        actions += [
            ("rotateYaw", _make_nodes(aircraftHeading=round(heading_deg), aircraftPathMode=direction)),
            ("gimbalRotate", gimbal),
            ("hover", _make_nodes(hoverTime=TARGET_HOLD_S)),
            ("takePhoto", _make_nodes(fileSuffix=file_suffix, payloadPositionIndex=0, useGlobalPayloadLensIndex=0)),
            ("hover", _make_nodes(hoverTime=CAPTURE_HOLD_S)),
        ]
    group = _make_nodes(actionGroupId=index, actionGroupStartIndex=index, actionGroupEndIndex=index)
    group += _make_nodes(actionGroupMode="sequence", actionTrigger=_make_nodes(actionTriggerType="reachPoint"))
    for action_id, (function, params) in enumerate(actions):
        action = _make_nodes(actionId=action_id, actionActuatorFunc=function, actionActuatorFuncParam=params)
        group += _make_nodes(action=action)
    return _make_nodes(actionGroup=group) if actions else []


def serialize_litchi(mission: Mission) -> str:
    action_header = ",".join(f"actiontype{number},actionparam{number}" for number in range(1, _LITCHI_ACTION_COUNT + 1))
    rows = [
        "latitude,longitude,altitude(m),heading(deg),curvesize(m),rotationdir,gimbalmode,gimbalpitchangle,"
        f"{action_header},altitudemode,speed(m/s),poi_latitude,poi_longitude,poi_altitude(m),poi_altitudemode,"
        "photo_timeinterval,photo_distinterval"
    ]
    heading_deg = 0.0
    for waypoint, next_waypoint in zip(mission.waypoints, [*mission.waypoints[1:], None], strict=True):
        if next_waypoint:
            heading_deg = waypoint.compute_camera_angles(next_waypoint)[0]
        action_cells: list[int] = []
        for yaw_deg, pitch_deg in map(waypoint.compute_camera_angles, waypoint.targets):
            action_cells += [_ACTION_ROTATE, round(yaw_deg) % 360, _ACTION_TILT, round(pitch_deg)]
            action_cells += [_ACTION_STAY, round(TARGET_HOLD_S * 1000), _ACTION_PHOTO, 0]
            action_cells += [_ACTION_STAY, round(CAPTURE_HOLD_S * 1000)]
        action_cells += [_ACTION_NONE, 0] * (_LITCHI_ACTION_COUNT - len(action_cells) // 2)
        pose = f"{waypoint.lat:.8f}", f"{waypoint.lon:.8f}", f"{waypoint.height_m:.2f}", round(heading_deg) % 360
        speed = f"{mission.speed_m_s:.1f}"
        rows.append(",".join(map(str, (*pose, 0, 0, 0, 0, *action_cells, 0, speed, 0, 0, 0, 0, -1, -1))))
    return "\n".join(rows) + "\n"
