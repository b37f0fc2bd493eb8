"""Every output says which ground got a damage verdict."""

import base64
import io
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import shapely
from PIL import Image
from playwright.sync_api import expect

from skymend.api.inspection import compare
from skymend_client.inspection.analysis.frame_analyzer import FrameAnalyzer
from skymend_client.inspection.outputs.coverage_layers import build_coverage_layers
from skymend_client.inspection.outputs.publish import write_outputs
from skymend_client.inspection.results.assessment import (
    UnassessedReason,
    format_assessed_fraction,
    get_unassessed_reason,
)
from skymend_client.inspection.results.coverage import Coverage
from skymend_client.inspection.results.regions import compute_region_statistics
from skymend_client.inspection.results.storage import load_inspection, save_inspection
from tests.support.painted_scenes import PaintDetector, inspect_painted_scene, read_csv_rows

SAMPLE = Path(__file__).with_name("format-1")


def load_coverage(directory):
    return Coverage.load(directory, load_inspection(directory))


def copy_without_defects(source_directory, directory, edit_coverage=lambda coverage: coverage):
    """Copy an inspection with an empty repair list, and with `edit_coverage` applied to its coverage."""
    shutil.copytree(source_directory, directory)
    inspection = load_inspection(directory)
    coverage = edit_coverage(load_coverage(directory))
    coverage.save(directory, inspection.media)
    save_inspection(directory, inspection.model_copy(update={"defects": (), "assessed_fraction": None}))
    write_outputs(directory)
    return directory


def remove_verdicts(coverage, cell_mask):
    return replace(coverage, finest_resolution=np.where(cell_mask, np.inf, coverage.finest_resolution))


def remove_northern_verdicts(coverage):
    north_m = coverage.cell_centres[:, 1]
    return remove_verdicts(coverage, north_m > np.median(north_m))


@pytest.mark.parametrize(
    ("fraction", "expected"),
    [(0, "0%"), (1e-6, "under 0.1%"), (0.009, "0.9%"), (0.29, "29%"), (0.9999, "99%"), (1, "100%")],
)
def test_format_assessed_fraction_never_rounds_to_an_extreme(fraction, expected):
    assert format_assessed_fraction(fraction) == expected


@pytest.mark.parametrize(
    ("object_name", "assessable_objects", "expected"),
    [
        ("unknown", None, UnassessedReason.UNKNOWN_OBJECT),
        ("other", None, UnassessedReason.NOT_INSPECTED),
        ("lawn", ("road",), UnassessedReason.NO_DAMAGE_LABELS),
        ("road", ("road",), UnassessedReason.UNSUPPORTED_VIEW),
        ("road", None, UnassessedReason.UNSUPPORTED_VIEW),
    ],
)
def test_unassessed_reason(object_name, assessable_objects, expected):
    assert get_unassessed_reason(object_name, assessable_objects) is expected


def test_assessed_fraction_follows_frame_results(painted_flight, painted_video, tmp_path, monkeypatch):
    analyze_frame = FrameAnalyzer.analyze_frame

    def analyze_southern_half(*arguments):
        result = analyze_frame(*arguments)
        is_assessed = result.is_assessed.repeat(2, axis=1)
        is_assessed[:, : is_assessed.shape[1] // 2] = False  # The flight heads east, so the left half is the north.
        return replace(result, is_assessed=is_assessed)

    monkeypatch.setattr(FrameAnalyzer, "analyze_frame", analyze_southern_half)
    inspection = inspect_painted_scene(painted_video, tmp_path)
    assert load_inspection(painted_flight).assessed_fraction == 1
    assert inspection.assessed_fraction == pytest.approx(0.5, abs=0.04)
    assert load_coverage(tmp_path).assessed_fraction == inspection.assessed_fraction
    assert any("cannot judge it at this scale" in note and "% of road" in note for note in inspection.notes)
    [row] = (row for row in read_csv_rows(tmp_path / "regions.csv") if row["measure"] == "assessed_fraction")
    assert float(row["value"]) == pytest.approx(inspection.assessed_fraction, abs=1e-5)


@pytest.mark.parametrize("object_name", ["unknown", "other"])
def test_flight_without_known_object_is_not_assessed(painted_video, tmp_path, object_name):
    inspection = inspect_painted_scene(painted_video, tmp_path, detector=PaintDetector(object_name))
    report = (tmp_path / "report.html").read_text()
    assert (inspection.assessed_fraction, inspection.defects) == (0, ())
    assert "Not assessed: none of the ground" in report
    assert "No damage was found" not in report
    assert "damage_ratio" not in {row["measure"] for row in read_csv_rows(tmp_path / "regions.csv")}


@pytest.mark.parametrize(("judged", "expected"), [(None, 1), (["road"], 1), (["roof"], 0)])
def test_format_1_assessment_follows_judged_objects(tmp_path, judged, expected):
    directory = shutil.copytree(SAMPLE, tmp_path / "old")
    document = json.loads((directory / "inspection.json").read_text())
    (directory / "inspection.json").write_text(json.dumps(document | {"judged": judged}))
    assert "assessed_fraction" not in document
    assert load_inspection(directory).assessed_fraction == expected


def test_format_1_without_coverage_opens(tmp_path):
    directory = shutil.copytree(SAMPLE, tmp_path / "old", ignore=shutil.ignore_patterns("*.npz"))
    inspection = load_inspection(directory)
    assert (inspection.assessed_fraction, len(inspection.defects)) == (None, 1)


def test_damage_ratio_counts_assessed_ground_only(painted_flight):
    inspection = load_inspection(painted_flight)
    coverage = load_coverage(painted_flight)
    defect_outlines = shapely.union_all([defect.outline for defect in inspection.defects])
    is_far = shapely.distance(defect_outlines, shapely.points(coverage.cell_centres)) > 8
    [whole], [partial] = (
        compute_region_statistics(inspection, variant)[0].objects
        for variant in (coverage, remove_verdicts(coverage, is_far))
    )
    assert partial.observed_area == whole.observed_area
    assert partial.assessed_area == pytest.approx(whole.assessed_area * (1 - is_far.mean()))
    assert partial.damage_ratio.value == pytest.approx(whole.damage_ratio.value / (1 - is_far.mean()))
    assert (whole.unassessed_reason, partial.unassessed_reason) == (None, UnassessedReason.UNSUPPORTED_VIEW)


def test_compare_needs_a_verdict_under_each_defect(painted_flight, repaired_flight, tmp_path):
    outlines = shapely.union_all([defect.outline for defect in load_inspection(painted_flight).defects[:2]])

    def remove_verdicts_under_two(coverage):
        return remove_verdicts(coverage, shapely.dwithin(outlines, shapely.points(coverage.cell_centres), 1))

    other_flight = copy_without_defects(repaired_flight, tmp_path / "other", remove_verdicts_under_two)
    forward_counts = compare(painted_flight, other_flight).counts
    reverse_counts = compare(other_flight, painted_flight).counts
    assert (forward_counts["repaired"], forward_counts["not seen"]) == (4, 2)
    assert (reverse_counts["new"], reverse_counts["first seen"]) == (4, 2)


def test_compare_ignores_verdict_on_another_object(painted_flight, repaired_flight, tmp_path):
    later = copy_without_defects(
        repaired_flight,
        tmp_path / "later",
        lambda coverage: replace(coverage, object_names=np.array(["lawn", "unknown"])),
    )
    assert load_inspection(later).assessed_fraction == 1
    assert compare(painted_flight, later).counts["not seen"] == 6


@pytest.mark.parametrize("is_georeferenced", [True, False])
@pytest.mark.parametrize("row_count", [4, 40_000])
def test_unassessed_layer_is_bounded_and_upright(is_georeferenced, row_count):
    cell_indices = np.column_stack([np.zeros(row_count, int), np.arange(row_count)])
    resolutions = np.where(np.arange(row_count) < row_count / 2, 0.1, np.inf)
    zeros = np.zeros(row_count, int)
    coverage = Coverage(is_georeferenced, 2.0, 8.0, 40.0, np.array(["road"]), cell_indices, zeros, zeros, resolutions)
    _, layer = build_coverage_layers(coverage)
    image = Image.open(io.BytesIO(base64.b64decode(layer["src"].partition(",")[2])))
    upper, lower = np.split(np.asarray(image.convert("RGBA"))[..., 3] > 0, 2)
    assert max(image.size) <= 1600
    assert layer["bounds"][1::2] == [0, 2 * row_count]
    assert (upper.mean(), lower.mean()) == ((1, 0) if is_georeferenced else (0, 1))


def test_report_qualifies_empty_list_and_toggles_layers(painted_flight, tmp_path, page):
    directory = copy_without_defects(painted_flight, tmp_path / "flight", remove_northern_verdicts)
    percentage = format_assessed_fraction(load_inspection(directory).assessed_fraction)
    page.goto((directory / "report.html").as_uri())
    for selector in (".headline", "#list-section .empty"):
        expect(page.locator(selector)).to_contain_text(f"No damage was found in the {percentage} of the ground")
    expect(page.locator(".object-table")).to_contain_text(UnassessedReason.UNSUPPORTED_VIEW.value)
    expect(page.locator("#map .layer-unassessed")).to_be_visible()
    expect(page.locator("#map .layer-surfaces")).to_be_hidden()
    page.get_by_label("Surfaces").check()
    page.get_by_role("checkbox", name="Not assessed").uncheck()
    expect(page.locator("#map .layer-surfaces")).to_be_visible()
    expect(page.locator(".layer-key")).to_have_text(["road"])
    expect(page.locator("#map .layer-unassessed")).to_be_hidden()
