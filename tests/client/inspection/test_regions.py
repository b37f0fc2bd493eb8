import json

import numpy as np
import pytest
import shapely
from hypothesis import example, given
from hypothesis import strategies as st

from skymend.town import Town
from skymend_client.geometry.geodesy import LocalFrame
from skymend_client.imaging.grades import compute_greening_rate
from skymend_client.inspection.results.coverage import Coverage
from skymend_client.inspection.results.record import Region
from skymend_client.inspection.results.regions import (
    check_region_positions,
    compute_region_statistics,
    estimate_ratio,
    read_regions,
)
from skymend_client.inspection.results.storage import load_inspection
from skymend_common.utils.errors import InputError
from tests.support.errors import raises_error
from tests.support.painted_scenes import build_small_town, inspect_painted_scene

SQUARE = {"type": "Polygon", "coordinates": [[[9, 48, 0], [9.1, 48, 0], [9.1, 48.1, 0], [9, 48, 0]]]}


def compute_statistics(directory, *boxes):
    regions = [Region(name="a", outline=shapely.transform(shapely.box(*box), Town.to_lonlat)) for box in boxes]
    inspection = load_inspection(directory).model_copy(update={"regions": regions})
    return compute_region_statistics(inspection, Coverage.load(directory, inspection))


def test_region_statistics_match_ground_truth(painted_flight):
    _, town, west, elsewhere = compute_statistics(painted_flight, (0, 0, 64, 48), (0, 0, 32, 48), (900, 0, 950, 48))
    assert town.observed_area == pytest.approx(64 * 48, rel=0.04)
    assert town.greening_rate.value == pytest.approx(compute_greening_rate(build_small_town().image), abs=0.03)
    assert town.objects[0].damage_ratio.value == pytest.approx((build_small_town().damage_mask > 0).mean(), rel=0.1)
    assert west.objects[0].damage_ratio.value == pytest.approx(
        (build_small_town().damage_mask[:, :640] > 0).mean(), rel=0.1
    )
    assert (sum(town.grade_counts), sum(town.grade_fractions)) == (6, pytest.approx(1))
    assert (elsewhere.observed_area, elsewhere.greening_rate) == (0, None)


def test_interval_width_is_independent_of_frame_count(painted_flight, painted_video, tmp_path):
    inspect_painted_scene(painted_video, tmp_path, every_frame=True)
    default_width, every_frame_width = (
        np.ptp(compute_statistics(directory)[0].greening_rate.interval) for directory in (painted_flight, tmp_path)
    )
    assert every_frame_width == pytest.approx(default_width, rel=0.2)


def test_interval_has_nominal_coverage_for_correlated_patches():
    rng = np.random.default_rng(0)
    blocks = np.arange(12).repeat(25)
    draws = (rng.normal(0.4, 0.1, 12)[blocks] + rng.normal(0, 0.02, 300) for _ in range(600))
    intervals = np.array([estimate_ratio(draw, np.ones(300), blocks, 0.5).interval for draw in draws])
    assert ((intervals[:, 0] < 0.4) & (intervals[:, 1] > 0.4)).mean() == pytest.approx(0.95, abs=0.025)
    assert estimate_ratio(np.full(50, 0.4), np.ones(50), blocks[:50], 0.5).interval is None


@pytest.mark.parametrize(
    ("document", "encoding", "name"),
    [
        (SQUARE, "utf-8", "Area 1"),
        ({"type": "Feature", "properties": {"NAME": "Süd"}, "geometry": SQUARE}, "utf-8-sig", "Süd"),
        ({"features": [{"geometry": None}, {"id": 7, "properties": None, "geometry": SQUARE}]}, "utf-16", "7"),
    ],
)
def test_read_regions_accepts_encodings_and_layouts(tmp_path, document, encoding, name):
    (tmp_path / "a.geojson").write_text(json.dumps(document, ensure_ascii=False), encoding)
    assert [region.name for region in read_regions(tmp_path / "a.geojson")] == [name]


@pytest.mark.parametrize(
    ("text", "code", "detail"),
    [
        ("", "regions_invalid_geojson", "GeoJSON"),
        ('{"type": "Point", "coordinates": [9, 48]}', "regions_count_out_of_range", "0 polygons"),
        (json.dumps(SQUARE).replace("48", "5316000"), "regions_not_wgs84", "WGS 84"),
        (json.dumps(SQUARE).replace("48.1", "Infinity"), "regions_not_wgs84", "WGS 84"),
    ],
)
def test_read_regions_rejects_invalid_file(tmp_path, text, code, detail):
    (tmp_path / "a.geojson").write_text(text)
    with raises_error(code, "a.geojson", detail, error_type=InputError):
        read_regions(tmp_path / "a.geojson")


KEYS = st.sampled_from(["type", "features", "geometry", "coordinates", "properties"])
LEAVES = st.none() | st.integers(-99, 99) | st.sampled_from(["Polygon", "MultiPolygon", "Feature"]) | st.just(SQUARE)
JSON_VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=4) | st.dictionaries(KEYS, inner))


@st.composite
def draw_features(draw):
    """Draw (feature, name, outline). `outline` is None for a feature that has no area."""
    west = draw(st.integers(-180, 170))
    south = draw(st.integers(-90, 80))
    box = shapely.box(west, south, west + draw(st.integers(1, 10)), south + draw(st.integers(1, 10)))
    geometry = draw(st.sampled_from([box, box.reverse(), shapely.MultiPolygon([box]), box.centroid, None]))
    name = draw(st.none() | st.text(min_size=1))
    properties = {draw(st.sampled_from(["name", "NAME", "id"])): name, "unrelated": draw(JSON_VALUES)}
    feature = {"type": "Feature", "properties": properties, "geometry": geometry and shapely.geometry.mapping(geometry)}
    return feature, name, box if geometry and geometry.area else None


def write_document(tmp_path_factory, document):
    path = tmp_path_factory.mktemp("regions") / "a.geojson"
    path.write_text(json.dumps(document))
    return path


@given(st.lists(draw_features(), max_size=4), st.integers(0, 4))
def test_read_regions_returns_every_valid_polygon(tmp_path_factory, cases, insert_index):
    cases = [*cases[:insert_index], ({"geometry": SQUARE}, None, shapely.geometry.shape(SQUARE)), *cases[insert_index:]]
    document = {"type": "FeatureCollection", "features": [feature for feature, _, _ in cases]}
    regions = read_regions(write_document(tmp_path_factory, document))
    expected = [(name, outline) for _, name, outline in cases if outline]
    for number, (region, (name, outline)) in enumerate(zip(regions, expected, strict=True), 1):
        assert region.name == (name or f"Area {number}")
        assert region.outline.equals(outline)


@given(
    st.lists(draw_features(), max_size=3),
    st.sampled_from(
        [
            (7, "regions_invalid_geojson"),
            ({"geometry": {"type": "Polygon"}}, "regions_invalid_geojson"),
            ({"geometry": {"type": "Circle", "coordinates": [9, 48]}}, "regions_invalid_geojson"),
            ({"geometry": SQUARE, "properties": ["name"]}, "regions_invalid_geojson"),
            ({"geometry": shapely.geometry.mapping(shapely.box(0, 0, 181, 1))}, "regions_not_wgs84"),
            ({"geometry": shapely.geometry.mapping(shapely.box(0, -91, 1, 1))}, "regions_not_wgs84"),
        ]
    ),
)
def test_read_regions_rejects_collection_with_invalid_feature(tmp_path_factory, cases, invalid_case):
    invalid_feature, code = invalid_case
    path = write_document(tmp_path_factory, {"features": [*(feature for feature, _, _ in cases), invalid_feature]})
    with raises_error(code, path, error_type=InputError):
        read_regions(path)


@given(JSON_VALUES)
@example(SQUARE)
def test_read_regions_returns_polygons_or_coded_error(tmp_path_factory, document):
    path = write_document(tmp_path_factory, document)
    try:
        regions = read_regions(path)
    except InputError as error:
        code = error.code
    else:
        code = None
        assert regions
        assert all(region.outline.area > 0 for region in regions)
    error_codes = {
        "regions_invalid_geojson",
        "regions_not_wgs84",
        "regions_count_out_of_range",
        "regions_latitude_first",
    }
    assert code is None or (code in error_codes and document != SQUARE)


@pytest.mark.parametrize(("judged", "expected_ratio"), [(("road",), 0), (("roof",), None)])
def test_unassessed_object_has_no_damage_ratio(painted_flight, judged, expected_ratio):
    inspection = load_inspection(painted_flight).model_copy(update={"defects": (), "judged": judged})
    [flight] = compute_region_statistics(inspection, Coverage.load(painted_flight, inspection))
    [road] = flight.objects
    assert (road.damage_ratio and road.damage_ratio.value) == expected_ratio


@pytest.mark.parametrize(
    ("latitude", "longitude"), [(48.1, 9.0), (46.8, -92.0), (27.1, 112.8), (30.0, 31.2), (-33.9, 18.4)]
)
def test_regions_with_latitude_first_are_named(tmp_path_factory, latitude, longitude):
    def read_and_check(x, y):
        path = write_document(tmp_path_factory, shapely.geometry.mapping(shapely.Point(x, y).buffer(0.001)))
        check_region_positions(path, read_regions(path), LocalFrame(latitude, longitude))

    read_and_check(longitude, latitude)
    read_and_check(longitude + 0.1, latitude)
    with raises_error("regions_latitude_first", "a.geojson", error_type=InputError):
        read_and_check(latitude, longitude)
    with raises_error("regions_outside_flight", "a.geojson", error_type=InputError):
        read_and_check(longitude, latitude + 5)
