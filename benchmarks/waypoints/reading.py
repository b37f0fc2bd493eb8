"""Check every real log, and time `read_log` against the standard reader of each format.

python -m benchmarks.waypoints.reading
"""

import contextlib
import csv
import io
import json
import logging
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from pymavlink import mavutil
from pyulog import ULog

from benchmarks.measure import DATA_DIRECTORY
from skymend_client.flight_logs.reading import read_log
from skymend_common.utils.errors import InputError

LOGS = DATA_DIRECTORY / "flight-logs"


def read_with_pymavlink(path: Path) -> object:
    """Read the message types that Skymend uses."""
    message_types = ["GPS", "POS", "ATT", "BAT", "CURR", "CTUN", "EV"]
    if path.suffix == ".tlog":
        message_types = ["GPS_RAW_INT", "GLOBAL_POSITION_INT", "ATTITUDE", "HEARTBEAT", "SYS_STATUS"]
    log = mavutil.mavlink_connection(str(path))
    return [message.to_dict() for message in iter(lambda: log.recv_match(type=message_types), None)]


def read_with_pyulog(path: Path) -> object:
    return ULog(str(path), ["vehicle_gps_position", "vehicle_global_position", "vehicle_attitude", "battery_status"])


def read_with_csv(path: Path) -> object:
    names = ("time(millisecond)", "latitude", "longitude", "height_above_takeoff(feet)", "battery_percent")
    with path.open() as file:
        return np.array([[float(row[name]) for name in names] for row in csv.DictReader(file)])


def read_with_numpy(path: Path) -> object:
    """Fixed column indices and no validation: the lower bound for any reader built on numpy."""
    return np.loadtxt(path, delimiter=",", skiprows=1, usecols=(0, 2, 3, 4, 32), comments=None)


PEERS: dict[str, tuple[str, Callable[[Path], object]]] = {
    "dataflash-bin/*.[bB]*": ("pymavlink", read_with_pymavlink),
    "*tlog/*.tlog": ("pymavlink", read_with_pymavlink),
    "ulog/px4*.ulg": ("pyulog", read_with_pyulog),
    "csv/airdata*.csv": ("csv.DictReader, five known columns", read_with_csv),
    "csv/air*.csv": ("numpy.loadtxt, five known columns", read_with_numpy),
}


def measure_cpu_seconds(read: Callable[[Path], object], paths: list[Path]) -> float:
    runs = []
    for _ in range(5):
        start = time.process_time()
        with contextlib.redirect_stderr(io.StringIO()):
            for path in paths:
                read(path)
        runs.append(time.process_time() - start)
    return min(runs)


def check_real_logs() -> None:
    read_count = rejected_count = 0
    false_rejections = []
    max_error_deg = max_error_m = 0.0
    for name, expected in json.loads((LOGS / "expected.json").read_text()).items():
        try:
            track = read_log(LOGS / name)
        except InputError:
            rejected_count += 1
            false_rejections += [name] * expected["usable"]
            continue
        read_count += 1
        max_error_deg = max(max_error_deg, *abs(np.subtract(track.bbox, expected["bbox"])))
        if expected["max_rel_alt_m"] is not None:
            max_error_m = max(max_error_m, abs((track.max_height_m or 0) - expected["max_rel_alt_m"]))
    print(f"{read_count} read, within {max_error_deg:.0e} degrees and {max_error_m:.2f} m")
    print(f"{rejected_count} rejected; wrongly rejected: {false_rejections}")


def main() -> None:
    logging.disable(logging.WARNING)
    check_real_logs()
    print("\n| Logs | MB | Skymend, CPU s | Peer | Peer, CPU s | Times as fast |\n|---|---|---|---|---|---|")
    for pattern, (peer, read) in PEERS.items():
        paths = sorted(LOGS.glob(pattern))
        skymend_s = measure_cpu_seconds(read_log, paths)
        peer_s = measure_cpu_seconds(read, paths)
        size_mb = sum(path.stat().st_size for path in paths) / 1e6
        print(f"| {pattern} | {size_mb:.1f} | {skymend_s:.3f} | {peer} | {peer_s:.3f} | {peer_s / skymend_s:.1f} |")


if __name__ == "__main__":
    main()
