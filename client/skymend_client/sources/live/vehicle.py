"""A MAVLink connection that follows one vehicle, with one of its gimbals and one of its cameras."""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pymavlink.dialects.v20 import ardupilotmega as mavlink

from skymend_client.sources.live.mavlink_transport import DatagramTransport, Transport, open_transport
from skymend_client.utils.validation import validate_range
from skymend_common.utils.errors import InputError

MessageListener = Callable[[Any, float], None]
"""Takes a pymavlink message and the `time.monotonic` of its arrival."""

MESSAGE_RATES_HZ = {
    "GLOBAL_POSITION_INT": 10,
    "ATTITUDE": 10,
    "GIMBAL_DEVICE_ATTITUDE_STATUS": 10,
    "GPS_RAW_INT": 1,
    "EXTENDED_SYS_STATE": 1,
    "SYS_STATUS": 1,
    "SYSTEM_TIME": 1,
    "CAMERA_FOV_STATUS": 1,
}
"""What inspection, flight detection and the telemetry log need. A faster message is left as it is."""
_LOSS_TIMEOUT_S = 3.0
_REOPEN_TIMEOUT_S = 5.0
_HEARTBEAT_INTERVAL_S = 1.0
_RATE_WINDOW_S = 2.0
_MAX_REQUEST_COUNT = 5
"""Per message and connection, since a vehicle without a gimbal or a camera never sends their messages."""
_UNASSIGNED_SYSTEM_ID = 254
_MIN_STATION_SYSTEM_ID = 245
"""Ground stations use 255 by default, and MAVSDK 245."""


@dataclass(frozen=True)
class DeviceSelection:
    """The MAVLink ids of the devices to follow."""

    system_id: int | None = None
    """The default is the first autopilot that sends a heartbeat."""
    gimbal_id: int | None = None
    """A component id or a gimbal device id. The default is the lowest."""
    camera_id: int | None = None
    """A component id or a camera device id. The default is the lowest."""

    def __post_init__(self) -> None:
        validate_range("--system-id", self.system_id, ge=1, le=255)
        validate_range("--gimbal-id", self.gimbal_id, ge=1, le=255)
        validate_range("--camera-id", self.camera_id, ge=1, le=255)


class VehicleConnection:
    """Receives from `address` on a thread, from `start` until `close`, and reopens it whenever it fails.

    It sends heartbeats as `component_id`, and requests the messages of `rates_hz`. With `waits_for_device`, an address
    that cannot be opened yet is no error.
    """

    def __init__(
        self,
        address: str,
        selection: DeviceSelection | None = None,
        *,
        rates_hz: dict[str, int] = MESSAGE_RATES_HZ,
        component_id: int = mavlink.MAV_COMP_ID_ONBOARD_COMPUTER,
        waits_for_device: bool = False,
    ) -> None:
        self.address = address
        self.system_id: int | None = None
        self.heartbeat: Any = None
        """The latest from the vehicle's autopilot."""
        self.autopilot_system_ids: set[int] = set()
        self.last_error = "no vehicle has sent a message"
        self._selection = selection or DeviceSelection()
        self._rates_hz = rates_hz
        self._encoder = mavlink.MAVLink(None, _UNASSIGNED_SYSTEM_ID, component_id)
        self._other_sources: set[tuple[int, int]] = set()
        self._device_keys: dict[str, tuple[bool, int, int]] = {}
        self._message_counts: Counter[str] = Counter()
        self._request_counts: Counter[str] = Counter()
        self._last_message_s = -math.inf
        self._window_start_s = 0.0
        self._listeners: tuple[MessageListener, ...] = ()
        self._send_lock = threading.Lock()
        self._listener_lock = threading.Lock()
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run_loop, name="mavlink", daemon=True)
        self._transport: Transport | None = None
        try:
            self._transport = open_transport(address)
        except OSError as error:
            self.last_error = error.strerror or str(error)
            if not waits_for_device:
                raise InputError(
                    f"--mavlink {address} cannot be opened ({error}): check the address and that it is not in use",
                    code="mavlink_open_failed",
                ) from None

    @property
    def is_connected(self) -> bool:
        return time.monotonic() - self._last_message_s < _LOSS_TIMEOUT_S

    @property
    def is_armed(self) -> bool:
        return bool(self.heartbeat and self.heartbeat.base_mode & mavlink.MAV_MODE_FLAG_SAFETY_ARMED)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._stop_event.set()
        if self._thread.is_alive():
            self._thread.join(3)
        self._close_transport()

    def add_listener(self, listener: MessageListener) -> None:
        """Call `listener` on the receiving thread with each message of the followed devices."""
        with self._listener_lock:
            self._listeners += (listener,)

    def remove_listener(self, listener: MessageListener) -> None:
        with self._listener_lock:
            self._listeners = tuple(other for other in self._listeners if other != listener)

    def send_message(self, message: Any) -> None:
        """Send `message` once. It may be lost, so the caller repeats it until it has its effect."""
        with self._send_lock:
            self._encoder.srcSystem = self.system_id or _UNASSIGNED_SYSTEM_ID
            self._encoder.seq = (self._encoder.seq + 1) % 256
            data = message.pack(self._encoder)
        self.send_frame(data)

    def send_frame(self, data: bytes) -> None:
        with self._send_lock, suppress(OSError):
            if self._transport:
                self._transport.write(data)

    def _run_loop(self) -> None:
        parser = mavlink.MAVLink(None)
        parser.robust_parsing = True
        last_data_s = time.monotonic()
        next_heartbeat_s = 0.0
        while not self._stop_event.is_set():
            try:
                transport = self._transport = self._transport or open_transport(self.address)
                if time.monotonic() > next_heartbeat_s:
                    next_heartbeat_s = time.monotonic() + _HEARTBEAT_INTERVAL_S
                    self._send_heartbeat()
                data = transport.read(0.1)
                if data:
                    last_data_s = time.monotonic()
                elif time.monotonic() - last_data_s > _REOPEN_TIMEOUT_S and not isinstance(
                    transport, DatagramTransport
                ):
                    raise TimeoutError(0, "no data arrived")
            except (OSError, InputError) as error:
                self.last_error = getattr(error, "strerror", None) or str(error)
                self._close_transport()
                self._stop_event.wait(0.5)
                last_data_s = time.monotonic()
                continue
            for message in parser.parse_buffer(data) or ():
                if message.get_msgId() >= 0 and self._is_from_vehicle(message):
                    if isinstance(transport, DatagramTransport) and self._is_from_autopilot(message):
                        transport.select_last_sender()
                    self._handle_message(message, last_data_s)

    def _close_transport(self) -> None:
        with self._send_lock:
            if self._transport:
                self._transport.close()
            self._transport = None

    def _send_heartbeat(self) -> None:
        self.send_message(
            mavlink.MAVLink_heartbeat_message(
                mavlink.MAV_TYPE_ONBOARD_CONTROLLER, mavlink.MAV_AUTOPILOT_INVALID, 0, 0, mavlink.MAV_STATE_ACTIVE, 3
            )
        )

    def _is_from_vehicle(self, message: Any) -> bool:
        """Choose the vehicle by an autopilot's heartbeat. Until one arrives, a plausible source of positions serves."""
        source = system_id, component_id = message.get_srcSystem(), message.get_srcComponent()
        is_allowed = self._selection.system_id in (None, system_id)
        if message.get_type() == "HEARTBEAT":
            if message.autopilot == mavlink.MAV_AUTOPILOT_INVALID or message.type == mavlink.MAV_TYPE_GCS:
                self._other_sources.add(source)
            else:
                self.autopilot_system_ids.add(system_id)
                if is_allowed and (not self.heartbeat or source == self._get_autopilot_source()):
                    self.heartbeat = message
                    self._select_vehicle(system_id)
        elif self.system_id is None and is_allowed and message.get_type() in ("GLOBAL_POSITION_INT", "GPS_RAW_INT"):
            is_station = source in self._other_sources or system_id >= _MIN_STATION_SYSTEM_ID
            if component_id <= mavlink.MAV_COMP_ID_AUTOPILOT1 and not is_station:
                self._select_vehicle(system_id)
        return system_id == self.system_id

    def _select_vehicle(self, system_id: int) -> None:
        if system_id != self.system_id:
            self.system_id = system_id
            self._device_keys.clear()

    def _get_autopilot_source(self) -> tuple[int, int]:
        return self.heartbeat.get_srcSystem(), self.heartbeat.get_srcComponent()

    def _is_from_autopilot(self, message: Any) -> bool:
        if self.heartbeat:
            return message.get_srcComponent() == self.heartbeat.get_srcComponent()
        return message.get_srcComponent() <= mavlink.MAV_COMP_ID_AUTOPILOT1

    def _handle_message(self, message: Any, time_s: float) -> None:
        message_type = message.get_type()
        if message_type in ("GIMBAL_DEVICE_ATTITUDE_STATUS", "MOUNT_STATUS"):
            is_followed = self._follow_device("gimbal", message, self._selection.gimbal_id)
        elif message_type == "CAMERA_FOV_STATUS":
            is_followed = self._follow_device("camera", message, self._selection.camera_id)
        elif is_followed := self._is_from_autopilot(message):
            if not self.is_connected:  # A rebooted autopilot has forgotten the requests.
                self._request_counts.clear()
                self._message_counts.clear()
                self._window_start_s = time_s
            self._last_message_s = time_s
            self.last_error = "no message arrived"
            if time_s - self._window_start_s > _RATE_WINDOW_S:
                self._request_slow_messages(time_s)
            elif not self._request_counts and time_s - self._window_start_s > _RATE_WINDOW_S / 4:
                self._request_slow_messages(time_s, min_rate_hz=5)  # The first result should not wait for a window.
        if is_followed:
            self._message_counts[message_type] += 1
            for listener in self._listeners:
                listener(message, time_s)

    def _follow_device(self, device_type: str, message: Any, selected_id: int | None) -> bool:
        """Return whether `message` is from the followed gimbal or camera. Only a lower id replaces that device."""
        ids = message.get_srcComponent(), getattr(message, f"{device_type}_device_id", 0)
        # An autopilot that relays several devices is component 1, which would match `selected_id` 1 for each.
        if selected_id is not None and selected_id not in (ids[1:] if ids[0] == 1 and ids[1] else ids):
            return False
        key = (message.get_type() == "MOUNT_STATUS", *ids)
        self._device_keys[device_type] = min(key, self._device_keys.get(device_type, key))
        return key == self._device_keys[device_type]

    def _request_slow_messages(self, time_s: float, min_rate_hz: float = 0) -> None:
        """Request each message of at least `min_rate_hz` that arrived at under half its rate since the last call."""
        for name, rate_hz in self._rates_hz.items():
            is_slow = self._message_counts[name] < rate_hz * (time_s - self._window_start_s) / 2
            is_due = is_slow and rate_hz >= min_rate_hz and self._request_counts[name] < _MAX_REQUEST_COUNT
            self._request_counts[name] += is_due
            if is_due:
                # Component 0 addresses the autopilot, and any gimbal or camera that sends the message itself.
                is_device_message = name.startswith(("GIMBAL", "CAMERA"))
                component_id = 0 if is_device_message or not self.heartbeat else self.heartbeat.get_srcComponent()
                params = getattr(mavlink, f"MAVLINK_MSG_ID_{name}"), 1e6 / rate_hz, 0, 0, 0, 0, 0
                self.send_message(
                    mavlink.MAVLink_command_long_message(
                        self.system_id or 0, component_id, mavlink.MAV_CMD_SET_MESSAGE_INTERVAL, 0, *params
                    )
                )
        self._message_counts.clear()
        self._window_start_s = time_s
