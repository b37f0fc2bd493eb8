import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from skymend import Live, inspect, watch
from skymend.town import Pose, Town, write_video
from tests.support.errors import raises_error


def test_watch_follows_replay_to_final_defects(town_model, tmp_path):
    poses = [Pose(index / 5, 26 + index, 24, 40, 0) for index in range(10)]
    video = write_video(Town.generate(1, blocks=(1, 1)), poses, tmp_path / "a.mp4")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with ThreadPoolExecutor(1) as pool:
        updates_future = pool.submit(list, watch(f"127.0.0.1:{port}"))
        inspection = inspect(town_model, video, tmp_path / "out", live=Live(replay=True, port=port))
    areas_by_id = {}
    for update in updates_future.result():
        areas_by_id |= {defect.id: defect.area_m2 for defect in update.defects}
        areas_by_id = {defect_id: area for defect_id, area in areas_by_id.items() if defect_id not in update.withdrawn}
    assert areas_by_id == {defect.id: defect.area_m2 for defect in inspection.defects} != {}
    assert inspection.complete
    assert inspection.seconds > 1.8
    assert updates_future.result()[1].frame.position.latitude == pytest.approx(48, abs=0.01)


def test_watch_reports_unavailable_service():
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        with raises_error("results_unavailable"):
            next(watch(f"127.0.0.1:{closed_socket.getsockname()[1]}", wait_s=0.1))
