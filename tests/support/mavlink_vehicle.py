"""A vehicle on loopback that follows PX4's or ArduPilot's side of the MAVLink protocols, over a lossy link.

The rules are those of PX4's mavlink_mission.cpp and ArduPilot's AP_Mission.cpp and MissionItemProtocol.cpp.
"""

import math
import random
import select
import socket
import threading
import time

from pymavlink.dialects.v20 import ardupilotmega as mavlink

FENCE = mavlink.MAV_MISSION_TYPE_FENCE
_FENCE_COMMANDS = {5000, 5001, 5002, 5003, 5004}
_ARDUPILOT_COMMANDS = {16, 20, 21, 22, 177, 178, 201, 203, 206} | _FENCE_COMMANDS
"""Those of Copter 4.1, which has neither 195, 197 nor 2000."""
_PX4_COMMANDS_BY_FRAME = {
    **dict.fromkeys((0, 3, 5, 6), {16, 21, 22, 195} | _FENCE_COMMANDS),
    2: {20, 177, 178, 197, 203, 206, 2000},
}
_CAPACITIES = {"px4": {0: 500, FENCE: 64}, "ardupilot": {0: 650, FENCE: 70}}
_REQUEST_RETRY_S = 0.05


def find_free_udp_port():
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class MavlinkVehicle:
    """Sends to `address`. It streams only heartbeats, until other messages are requested."""

    def __init__(self, autopilot="px4", position=(48.0, 9.0), loss=0.0, port=None, system_id=1):
        self.autopilot = autopilot
        self.position = position
        self.height_m = 0.0
        self.is_armed = False
        self.is_silent = False
        self.port = port or find_free_udp_port()
        self.address = f"udp:127.0.0.1:{self.port}"
        self.lists = {0: [], FENCE: []}
        self.capacities = dict(_CAPACITIES[autopilot])
        self.commands = []
        self.received_types = set()
        self.intervals_s = {mavlink.MAVLINK_MSG_ID_HEARTBEAT: 0.1}
        self.on_item = lambda item: None
        self.on_tick = lambda: None
        self.velocity_m_s = (0.0, 0.0)
        self.heading_deg = 0.0
        self._loss = loss
        self._random = random.Random(0)
        self._mavlink = mavlink.MAVLink(None, system_id, 1)
        self._mavlink.robust_parsing = True
        self._transfer = None
        self._next_request_s = 0.0
        self._socket = socket.socket(type=socket.SOCK_DGRAM)
        self._socket.bind(("127.0.0.1", 0))
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run_loop, daemon=True)
        self._thread.start()

    def close(self):
        self._stop_event.set()
        self._thread.join()
        self._socket.close()

    def reboot(self):
        self.intervals_s = {mavlink.MAVLINK_MSG_ID_HEARTBEAT: 0.1}
        self.is_silent = False

    def _send_message(self, message):
        if not self.is_silent and self._random.random() >= self._loss:
            self._socket.sendto(message.pack(self._mavlink), ("127.0.0.1", self.port))

    def _run_loop(self):
        due_times_s = {}
        while not self._stop_event.is_set():
            if select.select([self._socket], [], [], 0.02)[0]:
                for message in self._mavlink.parse_buffer(self._socket.recv(4096)) or ():
                    if not self.is_silent and self._random.random() >= self._loss:
                        self._handle_message(message)
            self.on_tick()
            for message_id, interval_s in list(self.intervals_s.items()):
                if time.monotonic() >= due_times_s.get(message_id, 0) and (message := self._encode_message(message_id)):
                    due_times_s[message_id] = time.monotonic() + interval_s - 0.01
                    self._send_message(message)
            if self._transfer and time.monotonic() > self._next_request_s:
                self._request_item()

    def _encode_message(self, message_id):
        encoder = self._mavlink
        lat, lon = (round(degrees * 1e7) for degrees in self.position)
        height_mm = round(self.height_m * 1000)
        east_cm_s, north_cm_s = (round(100 * speed) for speed in self.velocity_m_s)
        match mavlink.mavlink_map[message_id].msgname:
            case "HEARTBEAT":
                autopilot_id = 12 if self.autopilot == "px4" else 3
                return encoder.heartbeat_encode(2, autopilot_id, 128 * self.is_armed, 0, 3)
            case "GLOBAL_POSITION_INT":
                motion = north_cm_s, east_cm_s, 0, round(self.heading_deg % 360 * 100)
                return encoder.global_position_int_encode(0, lat, lon, 400_000 + height_mm, height_mm, *motion)
            case "GPS_RAW_INT":
                return encoder.gps_raw_int_encode(0, 3, lat, lon, 400_000 + height_mm, 100, 100, 0, 0, 12)
            case "EXTENDED_SYS_STATE":
                return encoder.extended_sys_state_encode(0, 2 if self.height_m else 1)
            case "GIMBAL_DEVICE_ATTITUDE_STATUS":
                nadir = [math.sqrt(0.5), 0, -math.sqrt(0.5), 0]
                return encoder.gimbal_device_attitude_status_encode(0, 0, 0, 0, nadir, 0, 0, 0, 0)
        return None

    def _handle_message(self, message):
        encoder = self._mavlink
        client = message.get_srcSystem(), message.get_srcComponent()
        list_type = getattr(message, "mission_type", 0)
        self.received_types.add(message.get_type())
        match message.get_type():
            case "COMMAND_LONG":
                self.commands.append(message.command)
                is_interval = message.command == mavlink.MAV_CMD_SET_MESSAGE_INTERVAL
                if is_interval:
                    self.intervals_s[int(message.param1)] = message.param2 / 1e6
                self._send_message(encoder.command_ack_encode(message.command, 0 if is_interval else 3))
            case "MISSION_COUNT" if message.count > self.capacities[list_type]:
                self._send_message(encoder.mission_ack_encode(*client, mavlink.MAV_MISSION_NO_SPACE, list_type))
            case "MISSION_COUNT":
                self._transfer = client, list_type, message.count, []
                self._request_item()
            case "MISSION_ITEM_INT" if self._transfer:
                self._receive_item(message)
            case "MISSION_REQUEST_LIST":
                self._send_message(encoder.mission_count_encode(*client, len(self.lists[list_type]), list_type))
            case "MISSION_REQUEST_INT":
                item = self.lists[list_type][message.seq]
                item.target_system, item.target_component = client
                self._send_message(item)

    def _request_item(self):
        client, list_type, _, items = self._transfer
        self._next_request_s = time.monotonic() + _REQUEST_RETRY_S
        if self.autopilot == "ardupilot":
            self._send_message(self._mavlink.mission_request_encode(*client, len(items), list_type))
        else:
            self._send_message(self._mavlink.mission_request_int_encode(*client, len(items), list_type))

    def _receive_item(self, item):
        client, list_type, count, items = self._transfer
        is_ardupilot = self.autopilot == "ardupilot"
        if item.seq != len(items):
            if is_ardupilot:
                self._send_message(
                    self._mavlink.mission_ack_encode(*client, mavlink.MAV_MISSION_INVALID_SEQUENCE, list_type)
                )
            return
        result = mavlink.MAV_MISSION_ACCEPTED
        if item.command not in (_ARDUPILOT_COMMANDS if is_ardupilot else _PX4_COMMANDS_BY_FRAME.get(item.frame, ())):
            result = mavlink.MAV_MISSION_UNSUPPORTED
        else:
            if is_ardupilot:
                item.z = math.trunc(item.z * 100) / 100
                item.frame = 0 if item.frame == 2 else item.frame
                if item.seq == 0 and list_type != FENCE:
                    item.x, item.y = (round(degrees * 1e7) for degrees in self.position)
            self.on_item(item)
            items.append(item)
            if len(items) < count:
                self._request_item()
                return
            self.lists[list_type] = items
        self._transfer = None
        self._send_message(self._mavlink.mission_ack_encode(*client, result, list_type))
