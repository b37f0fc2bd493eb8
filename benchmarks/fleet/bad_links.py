"""Secure aggregation under packet loss and partitions: `python -m benchmarks.fleet.bad_links`. Linux only.

The server's address is routed through a TUN device. This program reflects its packets, and drops some or all of them.
"""

import fcntl
import os
import random
import struct
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks.fleet.rounds import time_rounds
from skymend_common.transport.flower import Message
from tests.support.isolation import enter_namespaces
from tests.support.stub_fleet import Fault, StubFleet

_LOCAL_ADDRESS = "10.77.0.1"
_REMOTE_ADDRESS = "10.77.0.2"
_TUNSETIFF = 0x400454CA
_TUN_WITHOUT_HEADERS = 0x1001
_VALUE_COUNT = 25_000


class LossyNetwork:
    """Reflects packets for the remote address as if they came from it, so they reach a server on the local one."""

    def __init__(self) -> None:
        self.loss_rate = 0.0
        self.dropped_count = 0
        self._device = os.open("/dev/net/tun", os.O_RDWR)
        fcntl.ioctl(self._device, _TUNSETIFF, struct.pack("16sH", b"wire", _TUN_WITHOUT_HEADERS))
        subprocess.run(["ip", "address", "add", f"{_LOCAL_ADDRESS}/24", "dev", "wire"], check=True)
        subprocess.run(["ip", "link", "set", "wire", "up"], check=True)
        threading.Thread(target=self._reflect_packets, daemon=True).start()

    def _reflect_packets(self) -> None:
        rng = random.Random(0)
        while packet := os.read(self._device, 65536):
            if rng.random() < self.loss_rate:
                self.dropped_count += 1
            elif packet[0] >> 4 == 4:  # Swapping the addresses keeps every checksum.
                os.write(self._device, packet[:12] + packet[16:20] + packet[12:16] + packet[20:])

    def start_partition(self, seconds: float) -> None:
        """Drop every packet for `seconds`."""
        self.loss_rate = 1
        threading.Timer(seconds, setattr, (self, "loss_rate", 0)).start()


def delay_once(seconds: float, message: Message, handle_message: Callable[[Message], Message]) -> Message:
    """Simulate `seconds` of local training, once."""
    if message.metadata.message_type == "train.keys" and not os.environ.get("TRAINED"):
        os.environ["TRAINED"] = "1"
        time.sleep(seconds)
    return handle_message(message)


@contextmanager
def run_trial(title: str, fault: Fault | None = None) -> Iterator[StubFleet]:
    settings = {"address": f"{_REMOTE_ADDRESS}:7443", "listen": f"{_LOCAL_ADDRESS}:7443", "patience_s": 60}
    with tempfile.TemporaryDirectory() as directory, StubFleet(Path(directory), 4, **settings) as fleet:
        for name in fleet.names:
            fleet.start_process(name, fault if name == fleet.names[0] else None)
        fleet.wait_for_all_drones()
        fleet.seal_batch()
        fleet.server.status.completed_aggregation_count = 0
        start_time = time.perf_counter()
        yield fleet
        elapsed_s = time.perf_counter() - start_time
        status = fleet.server.status
        actions = [event["action"] for event in fleet.home.audit.list_latest_events(999)]
        print(
            f"{title}: {status.completed_aggregation_count} exact sums over all four drones in {elapsed_s:.0f} s, "
            f"{status.aborted_attempt_count} attempts dropped, {actions.count('connected') - 4} reconnections",
            flush=True,
        )


def main() -> None:
    enter_namespaces()
    network = LossyNetwork()
    with run_trial("No loss") as fleet:
        time_rounds(fleet, _VALUE_COUNT, 10)
    with run_trial("10% of packets lost each way") as fleet:
        network.loss_rate = 0.1
        time_rounds(fleet, _VALUE_COUNT, 10)
        network.loss_rate = 0
    print(f"  ({network.dropped_count} packets dropped)")
    for seconds in (30, 90):
        with run_trial(f"A partition of {seconds} s during an aggregation") as fleet:
            threading.Timer(0.05, network.start_partition, (seconds,)).start()
            time_rounds(fleet, _VALUE_COUNT, 10)
    with run_trial("One drone trains for 150 s", partial(delay_once, 150)) as fleet:
        time_rounds(fleet, _VALUE_COUNT, 10)


if __name__ == "__main__":
    main()
