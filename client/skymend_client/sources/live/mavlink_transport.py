"""The byte streams that carry MAVLink: UDP, TCP, a serial port, or the drone service's Unix socket.

pymavlink's own connections set SO_REUSEADDR, with which Linux diverts a ground station's datagrams without an error.
"""

import errno
import re
import select
import socket
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from skymend_common.utils.errors import InputError

_NETWORK_ADDRESS = re.compile(r"(udp|udpin|udpout|tcp|tcpin):([\w.-]+):(\d+)")
_SERIAL_ADDRESS = re.compile(r"(/dev/[^,]+|COM\d+)(?:,(\d+))?")
_DEFAULT_BAUD = 115200
_CONNECT_TIMEOUT_S = 2.0
_MAX_READ_BYTES = 65536


class Transport(Protocol):
    def read(self, timeout_s: float) -> bytes:
        """Return the bytes that arrive within `timeout_s`. Raise `OSError` if the connection has ended."""
        ...

    def write(self, data: bytes) -> None: ...

    def close(self) -> None: ...


def open_transport(address: str) -> Transport:
    """Open `address`. Raise `InputError` if it is invalid or taken, and `OSError` if a later attempt may succeed."""
    if address.startswith("unix:"):
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.connect(address.removeprefix("unix:"))
        except OSError:
            connection.close()
            raise
        return StreamTransport(connection)
    if (match := _NETWORK_ADDRESS.fullmatch(address)) and 0 < int(match[3]) < 2**16:
        scheme, endpoint = match[1], (match[2], int(match[3]))
        try:
            if scheme == "tcp":
                return StreamTransport(socket.create_connection(endpoint, _CONNECT_TIMEOUT_S))
            if scheme == "tcpin":
                return _ListeningTransport(socket.create_server(endpoint))
            return DatagramTransport(endpoint, is_listening=scheme != "udpout")
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            raise InputError(
                f"--mavlink {address} is in use by another program, such as a ground station or `skymend drone run`: "
                "forward MAVLink to another port, and give that one",
                code="mavlink_port_in_use",
            ) from None
    device, _, baud = address.partition(",")
    if _SERIAL_ADDRESS.fullmatch(address) or (Path(device).is_char_device() and (baud or "0").isdigit()):
        return _SerialTransport(device, int(baud or _DEFAULT_BAUD))
    raise InputError(
        "--mavlink must be an address such as udp:127.0.0.1:14540, tcp:HOST:PORT or /dev/ttyAMA0,921600, "
        f"got {address}",
        code="mavlink_address_invalid",
    )


class DatagramTransport:
    def __init__(self, endpoint: tuple[str, int], is_listening: bool) -> None:
        self._socket = socket.socket(type=socket.SOCK_DGRAM)
        self._peer = None if is_listening else endpoint
        self._last_sender: tuple[str, int] | None = None
        if is_listening:
            try:
                self._socket.bind(endpoint)
            except OSError:
                self._socket.close()
                raise

    def read(self, timeout_s: float) -> bytes:
        if not select.select([self._socket], [], [], timeout_s)[0]:
            return b""
        data, self._last_sender = self._socket.recvfrom(_MAX_READ_BYTES)
        return data

    def select_last_sender(self) -> None:
        """Write from now on to the sender of the datagram that was read last."""
        self._peer = self._last_sender

    def write(self, data: bytes) -> None:
        if self._peer:
            self._socket.sendto(data, self._peer)

    def close(self) -> None:
        self._socket.close()


class StreamTransport:
    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(_CONNECT_TIMEOUT_S)
        self._socket = connection

    def read(self, timeout_s: float) -> bytes:
        if not select.select([self._socket], [], [], timeout_s)[0]:
            return b""
        if not (data := self._socket.recv(_MAX_READ_BYTES)):
            raise ConnectionResetError(errno.ECONNRESET, "the peer closed the connection")
        return data

    def write(self, data: bytes) -> None:
        self._socket.sendall(data)

    def close(self) -> None:
        self._socket.close()


class _ListeningTransport:
    """Accepts one TCP connection."""

    def __init__(self, server: socket.socket) -> None:
        self._server = server
        self._stream: StreamTransport | None = None

    def read(self, timeout_s: float) -> bytes:
        if not self._stream and select.select([self._server], [], [], timeout_s)[0]:
            self._stream = StreamTransport(self._server.accept()[0])
        return self._stream.read(timeout_s) if self._stream else b""

    def write(self, data: bytes) -> None:
        if self._stream:
            self._stream.write(data)

    def close(self) -> None:
        self._server.close()
        if self._stream:
            self._stream.close()


class _SerialTransport:
    def __init__(self, device: str, baud: int) -> None:
        import serial

        try:
            self._port = serial.Serial(device, baud, timeout=0.1, write_timeout=1, exclusive=True)
        except (ValueError, OverflowError) as error:
            raise InputError(
                f"{device} does not support {baud} baud ({error}): give the autopilot's rate",
                code="mavlink_open_failed",
            ) from None

    def read(self, timeout_s: float) -> bytes:
        """The timeout is fixed when the port is opened, since changing it reconfigures the port."""
        data = self._port.read(1)
        return data + self._port.read(self._port.in_waiting)

    def write(self, data: bytes) -> None:
        self._port.write(data)

    def close(self) -> None:
        with suppress(OSError):
            self._port.close()
