"""A loopback TCP proxy, as `ssh -L` provides, that can also throttle or stall its connections."""

import socket
import socketserver
import threading
import time
from contextlib import suppress
from typing import Self

_CHUNK_BYTES = 16 << 10


class TcpProxy:
    """Forwards `address` to `target_port` on 127.0.0.1, at up to `bytes_per_second` per connection and direction.

    While `forwarding_event` is cleared, connections stay open and the kernel acknowledges data, but none is forwarded.
    """

    def __init__(self, target_port: int, bytes_per_second: float = float("inf")) -> None:
        self._target_port = target_port
        self._bytes_per_second = bytes_per_second
        self.forwarding_event = threading.Event()
        self.forwarding_event.set()
        self._server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), self._forward_connection)
        self._server.daemon_threads = True
        self.address = f"127.0.0.1:{self._server.server_address[1]}"

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.forwarding_event.set()
        self._server.shutdown()
        self._server.server_close()

    def _forward_connection(self, client: socket.socket, *_: object) -> None:
        with suppress(OSError), socket.create_connection(("127.0.0.1", self._target_port)) as target:
            thread = threading.Thread(target=self._copy_bytes, args=(target, client), daemon=True)
            thread.start()
            self._copy_bytes(client, target)
            thread.join()

    def _copy_bytes(self, source: socket.socket, destination: socket.socket) -> None:
        with suppress(OSError):
            while content := source.recv(_CHUNK_BYTES):
                self.forwarding_event.wait()
                destination.sendall(content)
                time.sleep(len(content) / self._bytes_per_second)
        self.forwarding_event.wait()
        with suppress(OSError):
            destination.shutdown(socket.SHUT_WR)
