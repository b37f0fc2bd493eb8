"""Generated flight logs, and the missions made from them."""

import numpy as np
from pymavlink.dialects.v20 import ardupilotmega as mavlink

from benchmarks.suite.cases import Call, Command, Page
from benchmarks.suite.inputs import cached_input, shared_input
from skymend.town.flights import ROUTES, FlightProfile, generate_flights, write_flights
from skymend_client.missions.mavlink import serialize_plan
from skymend_client.missions.mission import Mission, Waypoint
from tests.support.mavlink_vehicle import MavlinkVehicle


@shared_input((10_000, "fixes"))
def make_track(inputs, path):
    profile = FlightProfile(fix_count=10_000 * inputs.scale, battery_percent_per_minute=1)
    return generate_flights(ROUTES["river"] * inputs.scale, flight_count=1, seed=inputs.seed, profile=profile)[0]


@cached_input("track", ".csv")
def make_table(inputs, path):
    """The columns are those of an Airdata export."""
    track = inputs["track"]
    columns = track.time_s * 1000, track.lat, track.lon, track.height_m / 0.3048, track.battery_percent
    header = "time(millisecond),latitude,longitude,height_above_takeoff(feet),battery_percent"
    np.savetxt(path, np.column_stack(columns), "%.0f,%.7f,%.7f,%.1f,%.0f", header=header, comments="")


@cached_input("track", ".tlog")
def make_tlog(inputs, path):
    """Each fix comes with an attitude, and with a message that both readers skip."""
    track = inputs["track"]
    link = mavlink.MAVLink(None, srcSystem=1)
    with path.open("wb") as file:
        for time_s, lat, lon, height_m in zip(track.time_s, track.lat, track.lon, track.height_m, strict=True):
            boot_ms = round(time_s * 1000)
            position = map(round, (lat * 1e7, lon * 1e7, height_m * 1e3, height_m * 1e3))
            for message in (
                link.global_position_int_encode(boot_ms, *position, 0, 0, 0, 0),
                link.attitude_encode(boot_ms, 0.1, 0.1, 1, 0, 0, 0),
                link.vfr_hud_encode(5, 5, 90, 50, height_m, 0),
            ):
                file.write(round((1.78e9 + time_s) * 1e6).to_bytes(8) + message.pack(link))


@cached_input((17_000, "fixes"))
def make_flights(inputs, path):
    """Six flights of 1.3 km, or of 13 km."""
    profile = FlightProfile(fix_count=2834 * inputs.scale, speed_m_s=15)
    write_flights(path, ROUTES["figure-eight"] * inputs.scale, seed=inputs.seed, profile=profile)


@cached_input((40, "waypoints"), ".plan")
def make_plan(inputs, path):
    waypoints = tuple(Waypoint(48 + index / 1e4, 9, 30) for index in range(40 * inputs.scale))
    path.write_text(serialize_plan(Mission("mission", waypoints, 5)))


@shared_input()
def make_vehicle(inputs, path):
    """The address of a PX4 vehicle on loopback, which runs on a thread until the benchmark ends."""
    return MavlinkVehicle().address


_READERS = "benchmarks.waypoints.reading"
CASES = [
    Command("track $tlog"),
    Call("skymend.track($table, plot=$out.with_suffix('.png'))"),
    Call(
        "skymend.read_log($table)",
        peer=Call(f"{_READERS}.read_with_csv($table)", name="csv.DictReader, told the columns"),
    ),
    Call("skymend.read_log($tlog)", peer=Call(f"{_READERS}.read_with_pymavlink($tlog)", name="pymavlink")),
    Command("waypoints $flights --out $out", output_name="route"),
    Call("skymend.waypoints($flights, $out)"),
    Call("skymend.compare_waypoints($flights, skymend.PlanOptions(dense_steps=20))"),
    Command("waypoints --revisit $inspection --out $out"),
    Command("mission upload $plan --mavlink $vehicle"),
    Call("skymend.upload_mission($plan, $vehicle)"),
    Page("$route/map.html", "#profile polyline", name="Page: waypoint map"),
]
