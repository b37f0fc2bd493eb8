"""The time of one round of secure aggregation with stub clients: `python -m benchmarks.fleet.rounds`."""

import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from tests.support.stub_dataset import make_client_vector
from tests.support.stub_fleet import StubFleet


def time_rounds(fleet: StubFleet, value_count: int, round_count: int) -> list[float]:
    """Aggregate vectors of `value_count` values `round_count` times, check each sum, and return the seconds."""
    expected = sum(make_client_vector(name, value_count) for name in fleet.names)
    seconds = []
    for _ in range(round_count):
        start_time = time.perf_counter()
        total = fleet.aggregate_vectors(value_count, quorum_timeout_s=120)
        seconds.append(time.perf_counter() - start_time)
        assert np.array_equal(total.blocks["all"].arrays["x"], expected)
    return seconds


def measure_rounds(drone_count: int, update_bytes: int, round_count: int) -> None:
    """`update_bytes` counts four bytes per value, as float32 weights would. Twice that is sent."""
    with tempfile.TemporaryDirectory() as directory, StubFleet(Path(directory), drone_count) as fleet:
        clients = [psutil.Process(fleet.start_process(name).pid) for name in fleet.names]
        fleet.wait_for_all_drones()
        fleet.seal_batch()
        processes = [psutil.Process(), *clients]
        initial_cpu_s = sum(sum(process.cpu_times()[:2]) for process in processes)
        seconds = time_rounds(fleet, update_bytes // 4, round_count)
        cpu_s = (sum(sum(process.cpu_times()[:2]) for process in processes) - initial_cpu_s) / round_count
        print(
            f"{drone_count} drones, {update_bytes / 1e3:g} kB each: first {seconds[0]:.3f} s, "
            f"median {statistics.median(seconds):.3f} s, {cpu_s:.2f} CPU s per round, "
            f"server {psutil.Process().memory_info().rss / 1e6:.0f} MB, load {os.getloadavg()[0]:.1f}"
        )


def measure_reconnection() -> None:
    with tempfile.TemporaryDirectory() as directory, StubFleet(Path(directory), 1) as fleet:
        seconds = []
        for _ in range(6):
            start_time = time.perf_counter()
            process = fleet.start_process(fleet.names[0])
            while not fleet.server.grid.get_node_ids():
                time.sleep(0.002)
            seconds.append(time.perf_counter() - start_time)
            process.kill()
            while fleet.server.grid.get_node_ids():
                time.sleep(0.002)
    print(f"A killed drone, restarted with its imports done, reconnects within {max(seconds[1:]):.3f} s")


if __name__ == "__main__":
    measure_rounds(4, 4_000, 30)
    measure_rounds(4, 1_000_000, 9)
    measure_rounds(4, 10_000_000, 3)
    measure_rounds(100, 100_000, 3)
    measure_reconnection()
