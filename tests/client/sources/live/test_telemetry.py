import math
import os
import socket
import time
from contextlib import closing

import pytest
from pymavlink.dialects.v20 import ardupilotmega as mavlink

from skymend_client.sources.live.stream import redact_address
from skymend_client.sources.live.telemetry import PoseHistory
from skymend_client.sources.live.vehicle import DeviceSelection, VehicleConnection
from tests.support.errors import raises_error
from tests.support.fleet_checks import wait_until

ENCODER = mavlink.MAVLink(None, srcSystem=1, srcComponent=1)
POSITION = ENCODER.global_position_int_encode(0, 480_000_000, 90_000_000, 0, 40_000, 1000, 0, 0, 9000)
FIELD_OF_VIEW = ENCODER.camera_fov_status_encode(0, 0, 0, 0, 0, 0, 0, [1, 0, 0, 0], 71.6, 44)


def receive_packets(*packets, selection=None):
    """Send `packets` to a new listener, and return it with the arrival time of the last position."""
    with socket.socket(type=socket.SOCK_DGRAM) as udp_socket:
        udp_socket.bind(("127.0.0.1", 0))
        address = udp_socket.getsockname()
    telemetry = PoseHistory()
    with (
        closing(VehicleConnection(f"udp:127.0.0.1:{address[1]}", selection)) as vehicle,
        socket.socket(type=socket.SOCK_DGRAM) as udp_socket,
    ):
        vehicle.add_listener(telemetry.handle_message)
        vehicle.start()
        for packet in (*packets, FIELD_OF_VIEW):
            udp_socket.sendto(packet if isinstance(packet, bytes) else packet.pack(ENCODER), address)
        deadline = time.monotonic() + 20
        while not telemetry._history["focal_length"] and time.monotonic() < deadline:
            time.sleep(0.01)
        return telemetry, telemetry._history["position"][-1][0]


def test_get_reading_extrapolates_until_stale():
    telemetry, time_s = receive_packets(b"noise", POSITION)
    reading = telemetry.get_reading(time_s + 0.5)
    assert (reading["north_m"], reading["height_m"], reading["yaw_deg"]) == pytest.approx((5, 40, 90))
    assert reading["focal_length_35mm"] == pytest.approx(24, abs=0.1)
    assert telemetry.get_reading(time_s + 3) is None


@pytest.mark.parametrize(("flags", "yaw_deg"), [(0, 120), (mavlink.GIMBAL_DEVICE_FLAGS_YAW_IN_EARTH_FRAME, 30)])
def test_get_reading_keeps_gimbal_yaw_at_nadir(flags, yaw_deg):
    cos = math.cos(math.radians(15))
    sin = math.sin(math.radians(15))
    sqrt_half = math.sqrt(0.5)
    quaternion = [cos * sqrt_half, sin * sqrt_half, -cos * sqrt_half, sin * sqrt_half]
    telemetry, time_s = receive_packets(
        POSITION, ENCODER.gimbal_device_attitude_status_encode(0, 0, 0, flags, quaternion, 0, 0, 0, 0)
    )
    reading = telemetry.get_reading(time_s)
    assert (reading["gimbal_yaw_deg"], reading["gimbal_pitch_deg"]) == pytest.approx((yaw_deg, -90), abs=0.01)


def test_get_reading_requires_gps_fix():
    telemetry, time_s = receive_packets(ENCODER.gps_raw_int_encode(0, 1, 0, 0, 0, 0, 0, 0, 0, 2), POSITION)
    assert telemetry.get_reading(time_s) is None


def test_listener_ignores_other_vehicles():
    other = ENCODER.global_position_int_encode(0, 490_000_000, 90_000_000, 0, 0, 0, 0, 0, 0)
    telemetry, time_s = receive_packets(POSITION, other.pack(mavlink.MAVLink(None, srcSystem=2)))
    assert telemetry.get_reading(time_s)["north_m"] == 0


def pack_from(message, system_id, component_id):
    return message.pack(mavlink.MAVLink(None, system_id, component_id))


@pytest.mark.parametrize("station", [(255, 190), (7, 1), (1, 190)])
def test_listener_ignores_position_from_ground_station(station):
    station_position = ENCODER.global_position_int_encode(0, 490_000_000, 90_000_000, 0, 0, 0, 0, 0, 0)
    heartbeat = ENCODER.heartbeat_encode(mavlink.MAV_TYPE_QUADROTOR, mavlink.MAV_AUTOPILOT_PX4, 0, 0, 0)
    packet = pack_from(station_position, *station)
    telemetry, time_s = receive_packets(packet, heartbeat, POSITION, packet)
    assert (telemetry.origin.lat, telemetry.get_reading(time_s)["height_m"]) == (48, 40)


@pytest.mark.parametrize("sources", [((154, 0), (171, 0)), ((1, 1), (1, 2))], ids=["components", "device ids"])
@pytest.mark.parametrize("selects_second", [False, True])
def test_listener_follows_one_gimbal(sources, selects_second):
    packets = []
    for (component_id, device_id), pitch_deg in zip(sources, (-90, -30), strict=True):
        quaternion = [math.cos(math.radians(pitch_deg / 2)), 0, math.sin(math.radians(pitch_deg / 2)), 0]
        status = ENCODER.gimbal_device_attitude_status_encode(0, 0, 0, 0, quaternion, 0, 0, 0, 0, 0, 0, device_id)
        packets.append(pack_from(status, 1, component_id))
    selection = DeviceSelection(gimbal_id=max(sources[1]) if selects_second else None)
    telemetry, _ = receive_packets(POSITION, *packets[::-1] * 3, selection=selection)
    pitches_deg = {round(sample["gimbal_pitch_deg"]) for _, sample in telemetry._history["gimbal"]}
    assert pitches_deg == {-30 if selects_second else -90}


def test_listener_does_not_take_port_from_ground_station():
    with socket.socket(type=socket.SOCK_DGRAM) as station:
        station.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # As QGroundControl does.
        station.bind(("127.0.0.1", 0))
        with raises_error("mavlink_port_in_use", station.getsockname()[1]):
            VehicleConnection(f"udp:127.0.0.1:{station.getsockname()[1]}")


def test_connection_reads_serial_port_and_reconnects_tcp():
    heartbeat = ENCODER.heartbeat_encode(2, 12, mavlink.MAV_MODE_FLAG_SAFETY_ARMED, 0, 3).pack(ENCODER)
    controller, terminal = os.openpty()
    with closing(VehicleConnection(f"{os.ttyname(terminal)},921600")) as vehicle:
        vehicle.start()
        os.write(controller, heartbeat)
        wait_until(lambda: vehicle.is_armed, 20)
    os.close(controller)
    os.close(terminal)
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        closing(VehicleConnection(f"tcp:127.0.0.1:{server.getsockname()[1]}")) as vehicle,
    ):
        server.settimeout(20)
        vehicle.start()
        server.accept()[0].close()
        with server.accept()[0] as client:
            client.sendall(heartbeat)
            assert wait_until(lambda: vehicle.is_armed, 20)


def test_listener_rejects_file_address(tmp_path):
    (tmp_path / "a.tlog").touch()
    with raises_error("mavlink_address_invalid", "a.tlog"):
        VehicleConnection(str(tmp_path / "a.tlog"))


def test_redact_address_removes_credentials():
    assert redact_address("rtsp://admin:p@ss@127.0.0.1:554/main?token=x") == "rtsp://127.0.0.1:554/main"
