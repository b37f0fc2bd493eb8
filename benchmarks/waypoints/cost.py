"""Time the whole `track` and `waypoints` commands as their input grows: python -m benchmarks.waypoints.cost"""

import os
import tempfile
from pathlib import Path

from benchmarks.measure import DATA_DIRECTORY, measure_skymend
from skymend.town.flights import ROUTES, FlightProfile, write_flights

CASES = {
    "Six flights of 1.3 km, 17,000 positions": (1, 6, 2834),
    "Ten times the positions": (1, 6, 28_340),
    "Ten times the extent": (10, 6, 2834),
    "Both": (10, 6, 28_340),
    "Ten times the flights": (1, 60, 2834),
}


def write_case(directory: Path, scale: int, flight_count: int, fix_count: int) -> Path:
    profile = FlightProfile(fix_count=fix_count, speed_m_s=15 if scale > 1 else 5)
    write_flights(directory, ROUTES["loop"] * scale, flight_count=flight_count, seed=200, profile=profile)
    return directory


def main() -> None:
    print("| Input | Seconds | CPU s | Peak MB |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as temporary_directory:
        inputs = {name: write_case(Path(temporary_directory, name), *case) for name, case in CASES.items()}
        inputs |= {
            f"Real: {site.name}": site for site in sorted(DATA_DIRECTORY.glob("flight-logs/repeated-amovfly-[st]*"))
        }
        for name, logs in inputs.items():
            cost = measure_skymend("waypoints", logs, "--out", Path(temporary_directory, "out"), "--json")
            print(f"| waypoints: {name} | {cost.seconds:.2f} | {cost.cpu_seconds:.2f} | {cost.peak_mb:.0f} |")
        for name, logs in list(inputs.items())[:2]:
            for plot_arguments in ((), ("--out", Path(temporary_directory, "plot.png"))):
                cost = measure_skymend("track", min(logs.iterdir()), "--json", *plot_arguments)
                label = f"track{' --out' * bool(plot_arguments)}: one flight of '{name}'"
                print(f"| {label} | {cost.seconds:.2f} | {cost.cpu_seconds:.2f} | {cost.peak_mb:.0f} |")
    print(f"Load average: {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
