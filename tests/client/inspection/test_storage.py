import json
import shutil
import signal
from contextlib import nullcontext
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from skymend_client.imaging.mask_files import read_mask
from skymend_client.inspection import run
from skymend_client.inspection.corrections import create_manual_defect, replace_defect_mask
from skymend_client.inspection.outputs.publish import write_outputs
from skymend_client.inspection.results.storage import load_inspection, save_review
from skymend_common.utils.errors import InputError
from tests.support.errors import raises_error
from tests.support.painted_scenes import PaintDetector, inspect_painted_scene, read_csv_rows

SAMPLE = Path(__file__).with_name("format-1")


@pytest.fixture
def flight(painted_flight, tmp_path):
    return shutil.copytree(painted_flight, tmp_path / "flight")


def read_file_tree(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_exports_apply_review_log(flight):
    inspection = load_inspection(flight)
    first, second, third = inspection.defects[:3]
    mask = np.zeros(inspection.views[0].size[::-1], bool)
    mask[100:130, 200:240] = True
    added = create_manual_defect(flight, inspection.views[0], mask, "lawn")
    save_review(flight, added.id, added)
    save_review(flight, first.id, first.model_copy(update={"review": "rejected"}))
    save_review(flight, second.id, second.model_copy(update={"review": "confirmed", "grade": 4}))
    save_review(flight, third.id, third.model_copy(update={"review": "rejected"}))
    with (flight / "review.jsonl").open("a") as log:
        log.write('{"id": "D00')  # A write that a crash truncated.
    save_review(flight, third.id, third)  # An undo.
    write_outputs(flight)
    rows = {row["id"]: row for row in read_csv_rows(flight / "defects.csv")}
    assert rows.keys() == {defect.id for defect in (*inspection.defects[1:], added)}
    assert next(iter(rows)) == second.id
    assert float(rows[added.id]["area_m2"]) == pytest.approx(1200 * (42 / 443.7) ** 2, rel=0.02)
    assert any(row["object"] == "lawn" for row in read_csv_rows(flight / "regions.csv"))


def test_replace_mask_round_trips_outline(flight):
    for defect in load_inspection(flight).defects:
        updated = replace_defect_mask(flight, defect, read_mask(flight / defect.mask))
        assert updated.outline.symmetric_difference(defect.outline).area < 0.2 * defect.area_m2
        assert updated.damage_ratio == pytest.approx(defect.damage_ratio, rel=0.15)


def test_run_rejects_reviewed_directory(flight, painted_video):
    defect = load_inspection(flight).defects[0]
    save_review(flight, defect.id, defect.model_copy(update={"review": "confirmed"}))
    before = read_file_tree(flight)
    with raises_error("output_has_review", flight, error_type=InputError):
        inspect_painted_scene(painted_video, flight)
    assert read_file_tree(flight) == before


def test_run_replaces_only_own_files_on_success(flight, painted_video):
    (flight / "notes.txt").write_text("mine")
    before = read_file_tree(flight)
    with raises_error("source_unknown_format", "notes.txt", error_type=InputError):
        inspect_painted_scene(flight / "notes.txt", flight)
    assert read_file_tree(flight) == before
    inspect_painted_scene(painted_video, flight)
    assert len(read_file_tree(flight)) == len(before)
    assert (flight / "notes.txt").read_text() == "mine"


def test_run_rejects_locked_directory(tmp_path, painted_video):
    with run.lock_output_directory(tmp_path), raises_error("output_locked", tmp_path, error_type=InputError):
        inspect_painted_scene(painted_video, tmp_path)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_interrupted_run_saves_findings(painted_video, tmp_path, signal_number):
    calls = []

    def send_signal(*_):
        calls.append(1)
        if len(calls) == 8:
            signal.raise_signal(signal_number)

    inspection = inspect_painted_scene(painted_video, tmp_path, every_frame=True, progress=send_signal)
    assert inspection.interrupted
    assert inspection.frames_analysed < 30
    assert len(read_csv_rows(tmp_path / "defects.csv")) == len(inspection.defects) > 0
    assert "interrupted" in (tmp_path / "report.html").read_text()


def test_crashed_run_leaves_checkpoint(painted_video, tmp_path, monkeypatch):
    class FailingDetector(PaintDetector):
        remaining_call_count = 15

        def predict(self, tiles):
            self.remaining_call_count -= 1
            if self.remaining_call_count < 0:
                raise MemoryError
            return super().predict(tiles)

    monkeypatch.setattr(run, "_MIN_CHECKPOINT_INTERVAL_S", 0)
    monkeypatch.setattr(run, "_MAX_CHECKPOINT_TIME_FRACTION", 100)
    with pytest.raises(MemoryError):
        inspect_painted_scene(painted_video, tmp_path, every_frame=True, detector=FailingDetector())
    checkpoint = load_inspection(tmp_path)
    assert not checkpoint.complete
    assert checkpoint.defects
    assert all((tmp_path / defect.picture.path).exists() for defect in checkpoint.defects)


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"version": 2}, "inspection_version_unsupported"),
        ({"version": 2, "defects": "other"}, "inspection_version_unsupported"),
        ({"media": "../elsewhere"}, "inspection_corrupt"),
        ({"defects": [{"outline": "zz"}]}, "inspection_corrupt"),
    ],
)
def test_load_rejects_newer_or_corrupt_inspection(flight, change, code):
    path = flight / "inspection.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with raises_error(code, path, error_type=InputError):
        load_inspection(flight)


def test_format_1_opens(tmp_path):
    directory = shutil.copytree(SAMPLE, tmp_path / "old")
    write_outputs(directory)
    assert [(row["id"], row["review"], row["area_m2"][:3]) for row in read_csv_rows(directory / "defects.csv")] == [
        ("D0001", "confirmed", "2.9")
    ]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\n")])
def test_reencoded_review_log_is_read_or_rejected(tmp_path, encoding, newline):
    directory = shutil.copytree(SAMPLE, tmp_path / "old")
    (directory / "review.jsonl").write_text((SAMPLE / "review.jsonl").read_text().strip(), encoding, newline=newline)
    expected_error = raises_error("review_log_corrupt", "review.jsonl", "line 1", error_type=InputError)
    with expected_error if encoding == "utf-16" else nullcontext():
        assert load_inspection(directory).defects[0].review == "confirmed"


def list_key_paths(node, path=()):
    """Return the path of every value inside the JSON `node`, as a tuple of keys and indices."""
    children = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    return [subpath for key, child in children for subpath in [(*path, key), *list_key_paths(child, (*path, key))]]


KEY_PATHS = st.sampled_from(list_key_paths(json.loads((SAMPLE / "inspection.json").read_text())))


def copy_edited_sample(tmp_path_factory, edits):
    """Copy the sample without its review log, set each key path in `edits`, and return the directory and document."""
    directory = shutil.copytree(
        SAMPLE, tmp_path_factory.mktemp("edited") / "a", ignore=shutil.ignore_patterns("*.jsonl")
    )
    document = json.loads((directory / "inspection.json").read_text())
    for path, value in edits.items():
        reduce(getitem, path[:-1], document)[path[-1]] = value
    (directory / "inspection.json").write_text(json.dumps(document))
    return directory, document


@given(
    st.fixed_dictionaries(
        {
            "id": st.text("AD019_", min_size=1, max_size=8),
            "object": st.sampled_from(["road", "roof", 'Süd, "alt"']),
            "grade": st.integers(1, 4),
            "confidence": st.none() | st.floats(0, 1),
            "sightings": st.integers(1, 10**6),
            "slope_factor": st.floats(1, 3),
            "review": st.sampled_from(["unreviewed", "confirmed", "added"]),
        }
    )
)
def test_valid_edit_reaches_exports(tmp_path_factory, fields):
    edits = {("defects", 0, key): value for key, value in fields.items()}
    directory, document = copy_edited_sample(tmp_path_factory, edits)
    write_outputs(directory)
    [feature] = json.loads((directory / "defects.geojson").read_text())["features"]
    plan_area_m2 = shapely.from_wkb(document["defects"][0]["outline"]).area
    expected = {key: fields[key] for key in ("id", "object", "grade", "sightings", "review")}
    assert {key: feature["properties"][key] for key in expected} == expected
    assert feature["properties"]["confidence"] == pytest.approx(fields["confidence"], abs=1e-3)
    assert feature["properties"]["area_m2"] == pytest.approx(plan_area_m2 * fields["slope_factor"], abs=1e-4)
    [row] = read_csv_rows(directory / "defects.csv")
    assert {key: row[key] for key in expected} == {key: str(value) for key, value in expected.items()}
    assert json.dumps(fields["id"]) in (directory / "report.html").read_text()


@given(KEY_PATHS, st.sampled_from([float("nan"), float("-inf"), {}]))
def test_invalid_edit_is_rejected(tmp_path_factory, path, value):
    directory, _ = copy_edited_sample(tmp_path_factory, {path: value})
    with raises_error("inspection_corrupt", directory / "inspection.json", error_type=InputError):
        write_outputs(directory)


@given(KEY_PATHS, st.sampled_from([None, 0, -1, 1e300, float("nan"), "", "x", [], {}, True, "010300000000000000"]))
def test_arbitrary_edit_gives_report_or_coded_error(tmp_path_factory, path, value):
    directory, document = copy_edited_sample(tmp_path_factory, {path: value})
    try:
        write_outputs(directory)
    except InputError as error:
        code = error.code
    else:
        code = None
        assert len(read_csv_rows(directory / "defects.csv")) == len(document["defects"])
    assert code in (None, "inspection_corrupt", "inspection_version_unsupported")
