import json
import os
import shutil

import av
import numpy as np
import pytest

from skymend.api.inspection import Live, Rig, inspect
from skymend.town import Camera, Town, survey, write_video
from skymend_client.imaging.grades import RatioRule
from skymend_client.inspection.results.assessment import describe_assessed_fraction
from skymend_client.inspection.results.storage import load_inspection
from skymend_common.utils.errors import InputError
from tests.support.errors import raises_error
from tests.support.ground_truth import score_inspection


@pytest.fixture(scope="module")
def town():
    return Town.generate(1, blocks=(1, 1))


@pytest.fixture(scope="module")
def video(town, tmp_path_factory):
    return write_video(town, survey(town, rate_hz=4), tmp_path_factory.mktemp("video") / "a.mp4", Camera(1280, 720))


def test_inspect_detects_generated_defects_without_torch(skymend, town_model, town, video, tmp_path):
    output_directory = tmp_path / "flight"
    env = {**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}
    process = skymend("inspect", town_model, video, "--out", output_directory, "--annotate", "--json", env=env)
    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "onnxruntime" in imported_modules
    assert not {"torch", "matplotlib"} & imported_modules
    score = score_inspection(output_directory, town.defects)
    assert (score.detected_count, score.duplicate_count) == (6, 0)
    assert max(score.distances_m) < 1
    assert json.loads(process.stdout)["located"] == 6 + score.false_positive_count
    assert json.loads(process.stdout)["assessed_fraction"] == load_inspection(output_directory).assessed_fraction > 0.5

    with av.open(str(video)) as original, av.open(str(output_directory / "annotated.mp4")) as annotated:
        frame_pairs = list(zip(original.decode(video=0), annotated.decode(video=0), strict=True))
    assert [frame.time for frame, _ in frame_pairs] == pytest.approx([frame.time for _, frame in frame_pairs], abs=1e-3)
    before, after = (frame.to_ndarray(format="gray").astype(int) for frame in frame_pairs[10])
    assert 0.001 < (np.abs(before - after) > 50).mean() < 0.05

    (output_directory / "report.html").unlink()
    skymend("report", output_directory)
    assert (output_directory / "report.html").exists()
    assert (
        json.loads(skymend("compare", output_directory, output_directory, "--json").stdout)["counts"]["unchanged"]
        == 6 + score.false_positive_count
    )


def test_inspect_reports_no_position_without_telemetry(skymend, town_model, real_data, tmp_path):
    process = skymend("inspect", town_model, real_data / "video" / "hover-1080p.mp4", "--out", tmp_path)
    assert "no telemetry" in process.stderr
    assert "does not recognise" in process.stderr
    assert describe_assessed_fraction(load_inspection(tmp_path).assessed_fraction) in process.stdout
    assert all(
        feature["geometry"] is None for feature in json.loads((tmp_path / "defects.geojson").read_text())["features"]
    )


@pytest.mark.parametrize(
    ("source", "options", "code", "value"),
    [
        ("absent.mp4", {}, "source_not_found", "absent.mp4"),
        ("empty.mp4", {}, "source_unknown_format", "empty.mp4"),
        ("empty", {}, "source_no_images", "empty"),
        ("a.mp4", {"log": "absent.srt"}, "log_not_found", "absent.srt"),
        ("a.mp4", {"offset_s": 3}, "video_no_telemetry", "a.mp4"),
        ("a.mp4", {"regions": "area.geojson"}, "inspect_regions_no_position", "area.geojson"),
        ("a.mp4", {"tile_m": 0}, "option_out_of_range", "--tile-m"),
        ("a.mp4", {"rule": RatioRule.parse(["rof=5%"])}, "threshold_unknown_object", "'rof'"),
        ("a.mp4", {"grid": (99, 1)}, "option_out_of_range", "--grid"),
        ("a.mp4", {"live": Live(duration_s=3)}, "inspect_stream_option_with_file", "--duration"),
        ("camera:99", {"annotate": True}, "inspect_video_option_with_stream", "--annotate"),
        ("camera:99", {}, "camera_not_found", "/dev/video99"),
        ("file://a.mp4", {}, "stream_scheme_unsupported", "a.mp4"),
    ],
)
def test_inspect_rejects_invalid_input_and_writes_nothing(
    town_model, video, tmp_path, monkeypatch, source, options, code, value
):
    monkeypatch.chdir(tmp_path)
    shutil.copy(video, tmp_path)
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "empty").mkdir()
    (tmp_path / "area.geojson").write_text('{"type": "Polygon", "coordinates": [[[9, 48], [9, 49], [8, 48], [9, 48]]]}')
    with raises_error(code, value, error_type=InputError):
        inspect(town_model, source, "out", **options)
    assert not (tmp_path / "out").exists()


def test_rig_rejects_invalid_focal_length():
    with raises_error("option_out_of_range", "--focal-length", 4.5, error_type=InputError):
        Rig(focal_35mm=4.5)
