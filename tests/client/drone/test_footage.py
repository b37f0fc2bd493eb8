"""No footage goes uninspected, and no inspection of other footage is replaced."""

import json
import shutil
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import av
import pytest
from PIL import Image

from skymend.api.inspection import inspect
from skymend.cli.main import app
from skymend.town import Camera, Pose, Town, photograph, write_video
from skymend_client.drone.background_jobs import BackgroundJobs
from skymend_client.drone.footage import find_video_logs
from skymend_client.drone.ground_work import GroundWork
from skymend_client.flight_logs.reading import read_log
from skymend_client.flight_logs.table import write_table
from skymend_client.inspection.replacement import holds_other_footage, identify_footage, protect_inspection
from skymend_client.inspection.results.storage import load_inspection
from skymend_common.utils.errors import SkymendError
from tests.support.errors import raises_error

TOWN = Town.generate(1, blocks=(1, 1))
CAMERA = Camera(480, 360)
START = datetime(2026, 5, 1, 10, tzinfo=UTC)


def write_card(directory, east_m):
    poses = [Pose(index / 2, east_m + index, 24, 25, 0) for index in range(3)]
    return write_video(TOWN, poses, directory / "DJI_0001.MP4", CAMERA)


@pytest.fixture
def run_jobs(tmp_path, town_model, monkeypatch):
    """Runs the pending jobs, with their commands in this process."""

    def run_command(self, arguments):
        try:
            app(list(map(str, arguments)), standalone_mode=False)
        except SkymendError:
            return 1
        return 0

    monkeypatch.setattr(BackgroundJobs, "_run_command", run_command)
    directories = {name: tmp_path / name for name in ("home", "footage_directory", "log_directory", "output_directory")}
    for directory in directories.values():
        directory.mkdir()
    jobs = BackgroundJobs(GroundWork(**directories, own_model_file=town_model))
    return lambda: [jobs.run_pending() for _ in range(2)]


def test_jobs_keep_first_card_pair_log_and_inspect_loose_photo(tmp_path, run_jobs, town_model):
    footage = tmp_path / "footage_directory"
    inspections = tmp_path / "output_directory" / "inspections"
    video = write_card(footage, 20)
    Image.fromarray(photograph(TOWN, CAMERA, Pose(0, 32, 24, 25, 0))).save(footage / "DJI_0002.JPG")
    run_jobs()
    first_inspection = (inspections / "DJI_0001.MP4" / "inspection.json").read_bytes()
    assert load_inspection(inspections / "loose-photos").frames_analysed == 1

    write_card(footage, 40)
    (subtitles,) = footage.glob("DJI_0001.[sS][rR][tT]")
    write_table(replace(read_log(subtitles), clock_start=None), tmp_path / "log_directory" / "flight.csv")
    subtitles.unlink()
    run_jobs()
    assert load_inspection(inspections / "DJI_0001.MP4-2").origin
    with raises_error("output_other_footage", "DJI_0001.MP4", "--out"):
        inspect(town_model, video, inspections / "DJI_0001.MP4")
    assert (inspections / "DJI_0001.MP4" / "inspection.json").read_bytes() == first_inspection

    moved_video = video.rename(tmp_path / "renamed.mp4")
    assert not holds_other_footage(inspections / "DJI_0001.MP4-2", moved_video, identify_footage(moved_video))


def test_live_run_archives_previous_inspection(painted_flight, tmp_path):
    directory = shutil.copytree(painted_flight, tmp_path / "out")
    protect_inspection(directory, None, ())
    (archive,) = (directory / "earlier").iterdir()
    assert [path.name for path in directory.glob("[!.]*")] == ["earlier"]
    assert load_inspection(archive).defects == load_inspection(painted_flight).defects


def test_inspection_without_digests_is_replaced_only_by_unchanged_file(painted_flight, tmp_path):
    directory = shutil.copytree(painted_flight, tmp_path / "out")
    (video := tmp_path / "a.mp4").write_bytes(b"video")
    record = json.loads((directory / "inspection.json").read_text()) | {"source": str(video), "footage": []}
    for hours, expected in ((1, False), (-1, True)):
        record["created"] = (datetime.now(UTC) + timedelta(hours=hours)).isoformat()
        (directory / "inspection.json").write_text(json.dumps(record))
        assert holds_other_footage(directory, video, identify_footage(video)) == expected


def test_find_video_logs_ranks_by_clock(tmp_path):
    (tmp_path / "card").mkdir()
    with closing(av.open(str(video := tmp_path / "card" / "a.mp4"), "w")) as container:
        container.metadata["creation_time"] = (START + timedelta(seconds=20)).isoformat()
        stream = container.add_stream("mpeg4", 1, width=16, height=16)
        for _ in range(30):
            container.mux(stream.encode(av.VideoFrame(16, 16, "yuv420p")))
    logs = []
    for name, minutes in (("yesterday", -1440), ("earlier", -17), ("same", 0), ("other zone", 120)):
        times = (START + timedelta(minutes=minutes, seconds=second) for second in range(60))
        rows = [f"{time.isoformat()},{48 + index / 1e5},9,30" for index, time in enumerate(times)]
        logs.append(tmp_path / f"{name}.csv")
        logs[-1].write_text("\n".join(["time,lat,lon,height_m", *rows, ""]))
    assert [path.stem for path in find_video_logs(video, logs)] == ["same", "other zone", "earlier"]
