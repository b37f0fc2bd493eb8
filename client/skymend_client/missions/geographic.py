"""Missions for maps and GIS: GPX, KML and GeoJSON."""

from skymend_client.geometry.geojson import build_feature, format_feature_collection
from skymend_client.missions.markup import KML_NAMESPACE, XmlNode, serialize_xml
from skymend_client.missions.mission import Mission, Waypoint


def _format_label(number: int, waypoint: Waypoint) -> str:
    return ", ".join(target.name for target in waypoint.targets) or str(number)


def serialize_gpx(mission: Mission) -> str:
    """Return `mission` as a GPX route. `ele` is above sea level, so it is omitted if the altitude is unknown."""
    points: list[XmlNode] = []
    for number, waypoint in enumerate(mission.waypoints, 1):
        altitude_m = mission.get_altitude_m(waypoint)
        children: list[XmlNode] = [] if altitude_m is None else [("ele", f"{altitude_m:.2f}")]
        children += [
            ("name", _format_label(number, waypoint)),
            ("desc", f"{waypoint.height_m:.1f} m above {mission.heights_above}"),
        ]
        points.append(("rtept", children, {"lat": f"{waypoint.lat:.8f}", "lon": f"{waypoint.lon:.8f}"}))
    attributes = {"xmlns": "http://www.topografix.com/GPX/1/1", "version": "1.1", "creator": "Skymend"}
    return serialize_xml(("gpx", [("rte", [("name", mission.name), *points])], attributes))


def serialize_kml(mission: Mission) -> str:
    mode = ("altitudeMode", "relativeToGround" if mission.heights_above == "take-off" else "absolute")
    positions = [f"{waypoint.lon:.8f},{waypoint.lat:.8f},{waypoint.height_m:.2f}" for waypoint in mission.waypoints]
    line = ("Placemark", [("name", mission.name), ("LineString", [mode, ("coordinates", " ".join(positions))])])
    points = [
        ("Placemark", [("name", _format_label(number, waypoint)), ("Point", [mode, ("coordinates", position)])])
        for number, (waypoint, position) in enumerate(zip(mission.waypoints, positions, strict=True), 1)
    ]
    return serialize_xml(("kml", [("Document", [("name", mission.name), line, *points])], {"xmlns": KML_NAMESPACE}))


def serialize_geojson(mission: Mission) -> str:
    positions = [
        [round(waypoint.lon, 8), round(waypoint.lat, 8), round(waypoint.height_m, 2)] for waypoint in mission.waypoints
    ]
    line = build_feature("LineString", positions, name=mission.name, heights_above=mission.heights_above)
    points = [
        build_feature("Point", position, order=number, name=_format_label(number, waypoint), height_m=position[2])
        for number, (waypoint, position) in enumerate(zip(mission.waypoints, positions, strict=True), 1)
    ]
    return format_feature_collection([line, *points])
