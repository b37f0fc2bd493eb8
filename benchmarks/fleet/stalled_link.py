"""Time how soon both ends notice a stalled connection: `python -m benchmarks.fleet.stalled_link`.

It also checks that a slow connection is not mistaken for a stalled one during a long transfer.
"""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from skymend_common.stubs.sums_pb2 import DeliveryReceipt, ModelDelivery
from tests.support.fleet_checks import wait_until
from tests.support.stub_fleet import StubFleet
from tests.support.tcp_proxy import TcpProxy

SLOW_BYTES_PER_SECOND = 50_000
TRANSFER_BYTES = 4_000_000


def connect_through_proxy(fleet: StubFleet, proxy: TcpProxy):
    fleet.drones["d000"].update_settings(address=proxy.address)
    connection = fleet.start_thread("d000")
    fleet.wait_for_all_drones()
    return connection


def get_port(fleet: StubFleet) -> int:
    return int(fleet.home.get_local_address().rpartition(":")[2])


def measure_stall(directory: Path, idle_s: float) -> str:
    with StubFleet(directory, 1) as fleet, TcpProxy(get_port(fleet)) as proxy, ThreadPoolExecutor() as executor:
        connection = connect_through_proxy(fleet, proxy)
        time.sleep(idle_s)
        proxy.forwarding_event.clear()
        start_time = time.monotonic()

        def measure_wait(condition) -> float:
            wait_until(condition)
            return time.monotonic() - start_time

        conditions = lambda: not fleet.server.grid.list_streams(), lambda: not connection.is_connected
        server_s, drone_s = executor.map(measure_wait, conditions)
    return f"stall after {idle_s:g} s: the server notices in {server_s:.1f} s, and the drone in {drone_s:.1f} s"


def measure_slow_transfer(directory: Path) -> str:
    with StubFleet(directory, 1) as fleet, TcpProxy(get_port(fleet), SLOW_BYTES_PER_SECOND) as proxy:
        connect_through_proxy(fleet, proxy)
        delivery = ModelDelivery(blobs={"padding": bytes(TRANSFER_BYTES)})
        start_time = time.monotonic()
        nodes = fleet.cohort.get_ready_nodes()
        accepted = fleet.cohort.call_clients("query.deliver", nodes, delivery, DeliveryReceipt, lambda *reply: None)
        outcome = f"{'arrives' if accepted else 'FAILS'} after {time.monotonic() - start_time:.0f} s"
    return f"{TRANSFER_BYTES / 1e6:g} MB at {SLOW_BYTES_PER_SECOND / 1e3:g} kB/s {outcome}"


def main() -> None:
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(8) as executor:
        futures = [executor.submit(measure_stall, Path(directory, str(idle_s)), idle_s) for idle_s in (1, 6, 11)]
        futures.append(executor.submit(measure_slow_transfer, Path(directory, "slow")))
        for future in futures:
            print(future.result(), flush=True)


if __name__ == "__main__":
    main()
