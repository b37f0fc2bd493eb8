"""The client side of the MAVLink mission protocol, over a link that may lose, repeat and delay messages."""

import math
import queue
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pymavlink.dialects.v20 import ardupilotmega as mavlink

from skymend_client.missions.mavlink import Frame, MissionItem
from skymend_client.sources.live.vehicle import VehicleConnection
from skymend_common.utils.errors import SetupError

MISSION = mavlink.MAV_MISSION_TYPE_MISSION
FENCE = mavlink.MAV_MISSION_TYPE_FENCE
LIST_NAMES = {MISSION: "mission", FENCE: "fence"}
_RETRY_INTERVAL_S = 0.3
_COUNT_RETRY_INTERVAL_S = 1.0
"""A repeated count restarts the transfer, so it waits longer than an item."""
_PROGRESS_TIMEOUT_S = 8.0
_MAX_TRANSFER_ATTEMPTS = 3
_TRANSIENT_RESULTS = (mavlink.MAV_MISSION_ERROR, mavlink.MAV_MISSION_OPERATION_CANCELLED)
"""PX4 and ArduPilot end a transfer with these after a timeout, and PX4 also after an unexpected message."""


class TransferError(SetupError):
    """A transfer failed. `result` is the vehicle's MAV_MISSION_RESULT, or None after a timeout."""

    def __init__(self, message: str, *, code: str, result: int | None = None) -> None:
        super().__init__(message, code=code)
        self.result = result


class MissionClient:
    """Transfers lists of items to and from `vehicle` as `component_id`. Arming the vehicle aborts a transfer."""

    def __init__(self, vehicle: VehicleConnection, component_id: int) -> None:
        self._vehicle = vehicle
        self._component_id = component_id
        self._target = vehicle.heartbeat.get_srcSystem(), vehicle.heartbeat.get_srcComponent()
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        vehicle.add_listener(self._enqueue_message)

    def upload_items(self, list_type: int, items: list[MissionItem]) -> None:
        """Send `items`. The acknowledgement may be lost, so only a download proves that the vehicle holds them."""
        self._retry_transfer(lambda: self._upload_once(list_type, items))

    def download_items(self, list_type: int) -> list[MissionItem]:
        return self._retry_transfer(lambda: self._download_once(list_type))

    def _enqueue_message(self, message: Any, time_s: float) -> None:
        is_for_client = getattr(message, "target_component", None) in (0, self._component_id)
        if (
            message.get_type().startswith("MISSION_")
            and is_for_client
            and message.target_system in (0, self._target[0])
        ):
            self._inbox.put(message)

    def _retry_transfer(self, transfer: Callable[[], Any]) -> Any:
        for attempt_number in range(1, _MAX_TRANSFER_ATTEMPTS + 1):
            while not self._inbox.empty():
                self._inbox.get()
            try:
                return transfer()
            except TransferError as error:
                is_transient = error.result in _TRANSIENT_RESULTS or (
                    error.result is None and self._vehicle.is_connected
                )
                if attempt_number == _MAX_TRANSFER_ATTEMPTS or not is_transient:
                    raise
                time.sleep(_COUNT_RETRY_INTERVAL_S)
        raise AssertionError("the last attempt returns or raises")

    def _upload_once(self, list_type: int, items: list[MissionItem]) -> None:
        """The vehicle drives the transfer, and repeats a request whose item was lost."""
        count_message = mavlink.MAVLink_mission_count_message(*self._target, len(items), list_type)
        last_index = -1

        def is_reply(message: Any) -> bool:
            if message.get_type() == "MISSION_ACK":  # ArduPilot answers a repeated item so, and continues.
                is_early = message.type == mavlink.MAV_MISSION_ACCEPTED and last_index < len(items) - 1
                return not is_early and message.type != mavlink.MAV_MISSION_INVALID_SEQUENCE
            return message.get_type() in ("MISSION_REQUEST", "MISSION_REQUEST_INT") and message.seq < len(items)

        reply = self._send_request(list_type, count_message, is_reply, _COUNT_RETRY_INTERVAL_S)
        deadline_s = math.inf
        while reply.get_type() != "MISSION_ACK":
            if reply.seq > last_index:
                deadline_s = time.monotonic() + _PROGRESS_TIMEOUT_S
            last_index = max(last_index, reply.seq)
            item_message = _encode_item(self._target, list_type, reply.seq, items[reply.seq])
            if reply.seq == len(items) - 1:
                deadline_s = min(deadline_s, time.monotonic() + 2 * _COUNT_RETRY_INTERVAL_S)
            try:
                reply = self._send_request(list_type, item_message, is_reply, math.inf, deadline_s)
            except TransferError:
                if last_index == len(items) - 1:
                    return
                raise
        _check_result(reply, list_type, f" at item {last_index}" * (last_index >= 0))

    def _download_once(self, list_type: int) -> list[MissionItem]:
        def request_reply(request: Any, reply_type: str, index: int | None = None) -> Any:
            def is_reply(message: Any) -> bool:
                if message.get_type() == "MISSION_ACK":
                    return message.type != mavlink.MAV_MISSION_ACCEPTED
                return message.get_type() == reply_type and getattr(message, "seq", None) == index

            reply = self._send_request(list_type, request, is_reply, _RETRY_INTERVAL_S)
            if reply.get_type() == "MISSION_ACK":
                _check_result(reply, list_type, "'s download")
            return reply

        target = self._target
        count = request_reply(mavlink.MAVLink_mission_request_list_message(*target, list_type), "MISSION_COUNT").count
        requests = (mavlink.MAVLink_mission_request_int_message(*target, index, list_type) for index in range(count))
        items = [_decode_item(request_reply(request, "MISSION_ITEM_INT", request.seq)) for request in requests]
        self._vehicle.send_message(
            mavlink.MAVLink_mission_ack_message(*target, mavlink.MAV_MISSION_ACCEPTED, list_type)
        )
        return items

    def _send_request(
        self,
        list_type: int,
        request: Any,
        is_reply: Callable[[Any], bool],
        retry_interval_s: float,
        deadline_s: float | None = None,
    ) -> Any:
        """Send `request` every `retry_interval_s` until a message satisfies `is_reply`, and return that message."""
        deadline_s = deadline_s or time.monotonic() + _PROGRESS_TIMEOUT_S
        next_send_s = 0.0
        while (now_s := time.monotonic()) < deadline_s:
            if self._vehicle.is_armed:
                raise SetupError(
                    "the vehicle was armed during the transfer: disarm it, and upload again before it flies",
                    code="vehicle_armed",
                )
            if now_s >= next_send_s:
                self._vehicle.send_message(request)
                next_send_s = now_s + retry_interval_s
            with suppress(queue.Empty):
                message = self._inbox.get(timeout=0.05)
                if getattr(message, "mission_type", None) == list_type and is_reply(message):
                    return message
        raise TransferError(
            f"the vehicle stopped responding during the transfer of the {LIST_NAMES[list_type]}: check the link, and "
            "upload again before it flies",
            code="mission_transfer_timeout",
        )


def _check_result(acknowledgement: Any, list_type: int, detail: str) -> None:
    if (result := acknowledgement.type) != mavlink.MAV_MISSION_ACCEPTED:
        entry = mavlink.enums["MAV_MISSION_RESULT"].get(result)
        is_full = result == mavlink.MAV_MISSION_NO_SPACE
        hint = "plan with a lower --max-items or fewer zones" if is_full else "check it in your ground station"
        raise TransferError(
            f"the vehicle rejected the {LIST_NAMES[list_type]}{detail} with {entry.name if entry else result}: {hint}",
            code="mission_rejected",
            result=result,
        )


def _get_coordinate_scale(frame: int) -> float:
    return 1 if frame == Frame.NO_POSITION else 1e7


def _encode_item(target: tuple[int, int], list_type: int, index: int, item: MissionItem) -> Any:
    params = [math.nan if value is None else value for value in item.params]
    x, y = (round(value * _get_coordinate_scale(item.frame)) for value in item.position[:2])
    is_current = list_type == MISSION and index == 0
    return mavlink.MAVLink_mission_item_int_message(
        *target, index, item.frame, item.command, is_current, 1, *params, x, y, item.position[2], list_type
    )


def _decode_item(message: Any) -> MissionItem:
    params = (message.param1, message.param2, message.param3, message.param4)
    scale = _get_coordinate_scale(message.frame)
    return MissionItem(
        message.command,
        message.frame,
        tuple(None if math.isnan(value) else value for value in params),
        (message.x / scale, message.y / scale, message.z),
    )
