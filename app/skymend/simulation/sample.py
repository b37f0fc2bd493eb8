"""Fill a drone's data directory from a generated town, unless it holds data: `python -m ... DIRECTORY NAME`."""

import shutil
import sys
import zlib
from pathlib import Path

SUBDIRECTORIES = ("labelled", "footage", "logs")


def write_sample(directory: Path, seed: int) -> None:
    """Write labelled tiles, a short video with its telemetry, and three flight logs to `directory`."""
    from skymend.town import Camera, Town, survey, write_labelled, write_video
    from skymend.town.flights import write_flights

    temporary_directory = directory / ".draft"
    shutil.rmtree(temporary_directory, ignore_errors=True)
    for name in SUBDIRECTORIES:
        (temporary_directory / name).mkdir(parents=True)
    town = Town.generate(seed, blocks=(1, 1))
    write_labelled(town, temporary_directory / "labelled", per_class=12, seed=seed)
    write_video(town, survey(town, rate_hz=2), temporary_directory / "footage" / "generated-flight.mp4", Camera())
    write_flights(temporary_directory / "logs", flight_count=3, seed=seed)
    for name in SUBDIRECTORIES:
        (temporary_directory / name).rename(directory / name)
    temporary_directory.rmdir()


if __name__ == "__main__":
    data_directory = Path(sys.argv[1])
    if not any((data_directory / name).exists() for name in SUBDIRECTORIES):
        print(f"{data_directory} is empty, so it gets generated data", file=sys.stderr)
        write_sample(data_directory, zlib.crc32(sys.argv[2].encode()))
    for name in SUBDIRECTORIES:
        (data_directory / name).mkdir(exist_ok=True)
