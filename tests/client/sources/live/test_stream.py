import re
import signal
import socket
from contextlib import closing

import pytest
import shapely

from skymend.town import Camera, Pose, Town, photograph, write_video
from skymend_client.inspection.live_service import ResultsService
from skymend_client.inspection.results.storage import load_inspection
from skymend_client.sources.frame import Rig
from skymend_client.sources.live import stream
from tests.support.errors import raises_error
from tests.support.loopback_drone import LoopbackDrone, run_live_inspection, skip_without_rtsp_server


@pytest.fixture
def drone(tmp_path):
    """A hovering drone, so that frames delayed by a busy machine are not paired with a different pose."""
    skip_without_rtsp_server()
    town = Town.generate(1, blocks=(1, 1))
    poses = [Pose(index / 15, 32, 24, 45, 0) for index in range(45)]
    with closing(
        LoopbackDrone(write_video(town, poses, tmp_path / "a.mp4", Camera(960, 720)), poses)
    ) as loopback_drone:
        loopback_drone.town = town
        yield loopback_drone


def test_live_inspection_streams_reconnects_and_reports(drone, town_model, tmp_path):
    defects_by_id = {}

    def consume_updates(updates, predicate):
        for update in updates:
            defects_by_id.update((defect.id, defect) for defect in update.defects)
            for defect_id in update.withdrawn:
                del defects_by_id[defect_id]
            if predicate(update):
                return update
        return None

    with run_live_inspection(town_model, drone, tmp_path / "out") as (process, updates):
        before = consume_updates(updates, lambda update: len(defects_by_id) >= 3 and update.frame.time_s > 1)
        drone.stop_server()
        drone.start_server()
        assert consume_updates(updates, lambda update: update.frame.time_s > before.frame.time_s + 3)
        process.send_signal(signal.SIGINT)
        consume_updates(updates, lambda update: False)
        assert process.wait(60) == 0
    positions = Town.to_metres(
        [(defect.position.longitude, defect.position.latitude) for defect in defects_by_id.values()]
    )
    errors_m = [shapely.multipoints(positions).distance(defect.outline_m.centroid) for defect in drone.town.defects]
    assert sum(error_m < 1 for error_m in errors_m) >= 3
    inspection = load_inspection(tmp_path / "out")
    assert {defect.id for defect in inspection.defects} <= defects_by_id.keys()
    assert "stream was lost" in " ".join(inspection.notes)
    assert (tmp_path / "out" / "report.html").exists()


def test_stream_yields_newest_frame(drone):
    with closing(stream.StreamSource(drone.address, stream.Live(), Rig())) as source, closing(source.frames):
        first = next(source.frames)
        while source.received_count < 12:
            source.stop_event.wait(0.05)
        assert next(source.frames).time_s - first.time_s > 5 / 15
        assert source.max_skipped_s > 5 / 15


def test_stream_merges_keyframe_slices(drone):
    expected = photograph(drone.town, Camera(960, 720), Pose(0, 32, 24, 45, 0)).astype(int)
    with closing(stream.StreamSource(drone.address, stream.Live(), Rig())) as source, closing(source.frames):
        assert abs(next(source.frames).read_rgb((960, 720)) - expected).mean() < 8


def test_stream_timeout_error_omits_password(monkeypatch):
    monkeypatch.setattr(stream, "_FIRST_FRAME_TIMEOUT_S", 0.3)
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        source = stream.StreamSource(
            f"rtsp://me:secret@127.0.0.1:{closed_port.getsockname()[1]}/a", stream.Live(), Rig()
        )
        with raises_error("stream_no_video") as raised:
            next(source.frames)
    assert re.match(r"rtsp://127\.0\.0\.1:\d+/a ", str(raised.value))


def test_results_service_binds_loopback_exclusively():
    with closing(ResultsService(0, None)) as service, raises_error("results_port_in_use"):
        assert service.address.startswith("127.0.0.1:")
        ResultsService(int(service.address.partition(":")[2]), None)
