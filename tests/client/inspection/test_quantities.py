"""The type, the length, the width and the severity of one defect."""

import math

import cv2
import numpy as np
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st

from skymend_client.geometry.homography import trace_outline
from skymend_client.inspection.results.quantities.centre_lines import trace_centre_line
from skymend_client.inspection.results.quantities.crack_width import measure_crack_width
from skymend_client.inspection.results.storage import load_inspection, save_review
from tests.support.drawn_cracks import render_crack
from tests.support.drawn_site import HOUSES, DrawnSite

GRID = [[(x, 0), (x, 1.2)] for x in (0, 0.4, 0.8, 1.2)] + [[(0, y), (1.2, y)] for y in (0, 0.4, 0.8, 1.2)]


@settings(max_examples=25)
@given(st.floats(0, 180), st.floats(3, 12), st.floats(150, 400))
def test_centre_line_length_is_independent_of_direction_and_stroke(angle_deg, width_px, length_px):
    end = length_px * np.array([math.cos(math.radians(angle_deg)), math.sin(math.radians(angle_deg))])
    centre_line, _ = trace_centre_line(shapely.LineString([(0, 0), end]).buffer(width_px / 2))
    assert centre_line.length == pytest.approx(length_px, rel=0.05)


@settings(max_examples=25)
@given(st.integers(0, 1000), st.floats(0.02, 0.9))
def test_centre_line_of_any_mask_lies_near_it(seed, density):
    mask = np.random.default_rng(seed).random((20, 30)) < density
    mask[5, 5] = True
    outline = trace_outline(mask)
    centre_line, radius_px = trace_centre_line(outline)
    assert radius_px < 12
    assert centre_line.is_empty or outline.buffer(3).covers(centre_line)


def test_thin_branch_counts_only_if_painted():
    outline = shapely.box(0, 0, 300, 10).union(shapely.box(150, 5, 152, 50))
    lengths_px = [trace_centre_line(outline, is_predicted)[0].length for is_predicted in (True, False)]
    assert lengths_px == pytest.approx([292, 335], abs=5)


@pytest.mark.parametrize("angle_deg", [0, 30, 90])
@pytest.mark.parametrize(
    ("width_px", "blur_px", "expected_px"),
    [(0.5, 0.6, None), (2, 0.6, None), (1.5, 2, None), (5, 0.6, 5), (14, 0.6, 14)],
)
def test_width_is_measured_only_where_resolved(angle_deg, width_px, blur_px, expected_px):
    measured_px, bound_px = measure_crack_width(*render_crack(width_px, angle_deg, blur_px=blur_px), width_px + 8)
    assert measured_px == (expected_px and pytest.approx(expected_px, rel=0.1))
    assert bound_px < width_px + 0.2  # The grain of the asphalt absorbs some light too.


def test_shadow_edge_has_no_width():
    gray, centre_line = render_crack(0, 0)
    gray[80:] //= 2
    assert measure_crack_width(gray, centre_line, 8)[0] is None


@pytest.mark.parametrize(("angle_deg", "is_located"), [(0, True), (35, True), (90, False), (130, False)])
def test_types_follow_road_direction(tmp_path, angle_deg, is_located):
    site = DrawnSite(tmp_path, angle_deg, is_located)
    site.add_crack([(-30, 1), (-28, 1.2)])
    site.add_crack([(-20, -1), (-20.2, 1)])
    site.add_crack([(-10, -1), (-8.5, 0.5)])
    site.add_crack(GRID)
    site.add_defect("road", shapely.Point(10, 0).buffer(0.3), metres_per_pixel=0.01)
    site.add_defect("road", shapely.box(20, -1, 22, 0.5))
    defects = site.save_inspection().defects
    assert [defect.damage_type for defect in defects] == [
        *("longitudinal crack", "transverse crack", "oblique crack", "alligator crack", "pothole", "repair")
    ]
    if is_located:
        assert [defect.length_m for defect in defects[:3]] == pytest.approx([2.01, 2.01, 2.12], rel=0.04)
        assert [defect.repair_area_m2 for defect in defects[:3]] == [None] * 3
        assert [defect.repair_area_m2 for defect in defects[3:]] == pytest.approx([1.6, 0.28, 3], rel=0.08)
        assert [defect.severity for defect in defects] == ["low"] * 3 + ["moderate", "high", "low"]
    else:
        assert defects[0].length_px == pytest.approx(201, rel=0.04)
        assert {(defect.length_m, defect.width_m, defect.repair_area_m2) for defect in defects} == {(None,) * 3}


@pytest.mark.parametrize(
    ("width_m", "metres_per_pixel", "is_resolved", "expected"),
    [
        (0.005, 0.001, True, "low"),
        (0.012, 0.002, True, "moderate"),
        (0.025, 0.005, True, "high"),
        (0.003, 0.01, False, "low"),
        (0.012, 0.01, False, "moderate"),
    ],
)
def test_crack_severity_follows_manual_widths(tmp_path, width_m, metres_per_pixel, is_resolved, expected):
    site = DrawnSite(tmp_path)
    site.add_crack([(0, 0), (150 * metres_per_pixel, 20 * metres_per_pixel)], width_m, metres_per_pixel)
    (defect,) = site.save_inspection().defects
    assert defect.width_m == (pytest.approx(width_m, rel=0.15) if is_resolved else None)
    assert defect.severity == expected


def test_rubble_is_collapse_and_standing_roof_is_not(tmp_path):
    rubble = cv2.GaussianBlur(np.random.default_rng(0).random((100, 100)), (0, 0), 1) ** 3
    sheets = np.random.default_rng(0).uniform(0.1, 0.4, (5, 10)).repeat(20, axis=0).repeat(10, axis=1)
    site = DrawnSite(tmp_path)
    for house, texture in zip(HOUSES, (rubble, sheets), strict=True):
        site.add_defect("roof", house, texture=texture, whole_building=True)
    collapsed, rusty = site.save_inspection().defects
    assert (collapsed.damage_type, collapsed.severity, collapsed.repair_area_m2) == ("collapse", "high", 80)
    assert (rusty.damage_type, rusty.severity, rusty.repair_area_m2) == ("roof damage", "low", 4)


def test_reviewed_values_override_measured_ones(tmp_path):
    site = DrawnSite(tmp_path)
    for x in 0, 5, 10:
        site.add_crack([(x, 0), (x + 1, 0)])
    changes = {"reviewed_type": "edge {crack"}, {"reviewed_severity": "high"}, {"grade": 2, "review": "confirmed"}
    for defect, change in zip(site.save_inspection().defects, changes, strict=True):
        save_review(tmp_path, defect.id, defect.model_copy(update=change))
    with (tmp_path / "review.jsonl").open("a") as log:
        log.write('{"id":"D0001","defect":{"reviewed_type":"}}')  # A write that a crash truncated.
    assert [(defect.damage_type, defect.severity) for defect in load_inspection(tmp_path).repair_list()] == [
        ("longitudinal crack", "high"),
        ("longitudinal crack", "moderate"),
        ("edge {crack", "low"),
    ]


def test_missing_images_leave_only_width_unknown(tmp_path):
    site = DrawnSite(tmp_path)
    site.add_crack([(0, 0), (1, 0)], 0.05)
    (tmp_path / site.defects[0].picture.path).unlink()
    (defect,) = site.save_inspection().defects
    assert (defect.damage_type, defect.width_m) == ("longitudinal crack", None)
