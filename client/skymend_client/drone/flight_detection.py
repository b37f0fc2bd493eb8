"""Decide from an autopilot's messages when a flight begins and ends."""

import math
from typing import Any

from pymavlink.dialects.v20 import ardupilotmega as mavlink

_LANDED_CONFIRMATION_S = 3.0
"""A shorter contact with the ground, such as a bounce, does not end the flight."""
_TELEMETRY_TIMEOUT_S = 600.0
"""A flight continues without telemetry for this long, since the camera may still be in the air."""


class FlightDetector:
    """A flight lasts from arming until disarming, or until a landing after which the vehicle stays armed."""

    def __init__(self) -> None:
        self._is_armed = False
        self._has_taken_off = False
        self._landing_time_s = math.inf
        self._last_message_s = -math.inf

    def handle_message(self, message: Any, time_s: float) -> None:
        self._last_message_s = time_s
        if message.get_type() == "HEARTBEAT" and message.autopilot != mavlink.MAV_AUTOPILOT_INVALID:
            self._is_armed = bool(message.base_mode & mavlink.MAV_MODE_FLAG_SAFETY_ARMED)
            if not self._is_armed:
                self._has_taken_off = False
                self._landing_time_s = math.inf
        elif message.get_type() == "EXTENDED_SYS_STATE" and self._is_armed:
            if message.landed_state > mavlink.MAV_LANDED_STATE_ON_GROUND:
                self._has_taken_off = True
                self._landing_time_s = math.inf
            elif message.landed_state == mavlink.MAV_LANDED_STATE_ON_GROUND and self._has_taken_off:
                self._landing_time_s = min(self._landing_time_s, time_s)

    def is_in_flight(self, time_s: float) -> bool:
        has_landed = self._last_message_s - self._landing_time_s > _LANDED_CONFIRMATION_S
        return self._is_armed and not has_landed and time_s - self._last_message_s < _TELEMETRY_TIMEOUT_S
