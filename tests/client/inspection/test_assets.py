"""Assets, detected and imported, with their conditions and costs, before and after review."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyogrio.raw
import pyproj
import pytest
import shapely

from skymend.api.inspection import load_repair_plan, report
from skymend_client.geometry.geodesy import LocalFrame
from skymend_client.geometry.lonlat import to_lonlat
from skymend_client.inspection.corrections import create_manual_defect, replace_defect_mask
from skymend_client.inspection.options import list_option_arguments, restore_options
from skymend_client.inspection.results.assets.asset_file import read_asset_file
from skymend_client.inspection.results.assets.cell_regions import split_into_sections
from skymend_client.inspection.results.assets.detection import merge_duplicate_buildings
from skymend_client.inspection.results.prices import read_prices
from skymend_client.inspection.results.record import Building, InspectionOptions, UnitPrice
from skymend_client.inspection.results.storage import load_inspection, save_review
from tests.support.drawn_site import HOUSES, LAWNS, ORIGIN, DrawnSite
from tests.support.errors import raises_error
from tests.support.painted_scenes import read_csv_rows

FRAME = LocalFrame(*ORIGIN[::-1])
CENTRE_LINE = shapely.LineString([(-100, 1), (0, 1), (100, 1)])
FEATURES = {"A 12": CENTRE_LINE, "007": HOUSES[0], "=1+1": HOUSES[1], "2024-01-02": LAWNS[0]}
PRICES = "damage_type,severity,unit,price\ncrack,,m,10\nlawn,,m2,2\nlawn,high,m2,5\n"


@pytest.fixture(scope="module")
def stored_site(tmp_path_factory):
    """D0001 and D0002 are cracks, D0003 and D0004 are 20% and 8% of a lawn, and D0005 is 5% of a roof."""
    site = DrawnSite(tmp_path_factory.mktemp("site"))
    site.add_crack([(-50, -1), (-50, 1)])
    site.add_crack([(15, 0), (35, 0)], metres_per_pixel=0.03)
    site.add_defect("lawn", shapely.box(-58, 8, -50, 13))
    site.add_defect("lawn", shapely.box(-46, 8, -42, 12))
    site.add_defect("roof", shapely.box(12, 10, 14, 12))
    site.save_inspection()
    return site.directory


@pytest.fixture
def flight(stored_site, tmp_path):
    return shutil.copytree(stored_site, tmp_path / "flight")


def write_assets(path, features=FEATURES, crs="EPSG:4326", id_field="id", **columns):
    to_crs = pyproj.Transformer.from_crs(4326, crs or 32632, always_xy=True).transform
    geometries = to_lonlat(FRAME, np.array(list(features.values()), object))
    geometries = shapely.transform(geometries, to_crs, interleaved=False)
    columns = {id_field: np.array(list(features), object), **columns}
    geometry_type = geometries[0].geom_type if path.suffix == ".shp" else "Unknown"
    pyogrio.raw.write(
        path, shapely.to_wkb(geometries), list(columns.values()), list(columns), crs=crs, geometry_type=geometry_type
    )
    return path


def write_geojson(path, geometry, **members):
    feature = {"type": "Feature", "properties": {}, "geometry": shapely.geometry.mapping(geometry), **members}
    path.write_text(json.dumps({"type": "FeatureCollection", "features": [feature]}), "utf-8-sig")
    return path


def get_rows(directory):
    return {row.asset.id: row for row in load_repair_plan(directory).assets}


def get_defect(directory, defect_id):
    return next(defect for defect in load_inspection(directory).defects if defect.id == defect_id)


def test_each_asset_has_one_ranked_row(stored_site):
    rows = load_repair_plan(stored_site).assets
    areas = {kind: [row.asset.area_m2 for row in rows if row.asset.kind == kind] for kind in ("building", "lawn")}
    assert areas == {"building": pytest.approx([80, 80], rel=0.02), "lawn": pytest.approx([200, 200], rel=0.02)}
    sections = [row for row in rows if row.asset.kind == "road section"]
    assert [row.asset.length_m for row in sections] == pytest.approx([50] * 3, abs=2)
    assert [row.condition for row in rows] == sorted(row.condition for row in rows)
    assert (rows[0].asset.kind, rows[0].condition, rows[0].severity) == ("lawn", 47, "high")
    assert (rows[1].asset.kind, rows[1].condition, rows[1].severity) == ("building", 78, "low")
    assert [row.condition for row in rows if not row.defects] == [100, 100]
    # The long crack crosses a boundary, and each section gets its part.
    assert sorted(row.crack_length_m for row in sections) == pytest.approx([2, 10, 10], abs=1.5)


def test_review_updates_severity_condition_and_cost(flight, tmp_path):
    (tmp_path / "prices.csv").write_text(PRICES)
    report(flight, prices=tmp_path / "prices.csv")
    plan = load_repair_plan(flight)
    lawn_id = plan.assets[0].asset.id
    assert plan.assets[0].cost == 56 * 5
    assert (plan.total_cost, plan.unpriced_count) == (pytest.approx(280 + 220, abs=2), 1)
    assert sum(row.cost or 0 for row in plan.assets) == pytest.approx(plan.total_cost, abs=0.02)

    save_review(flight, "D0003", get_defect(flight, "D0003").model_copy(update={"review": "rejected"}))
    row = get_rows(flight)[lawn_id]
    assert (row.severity, row.condition, row.cost) == ("low", 72, 16 * 2)

    crack = get_defect(flight, "D0001")
    mask = np.zeros(crack.picture.size[::-1], bool)
    mask[20:120, 20:26] = True
    save_review(flight, crack.id, replace_defect_mask(flight, crack, mask))
    assert get_defect(flight, crack.id).cost == pytest.approx(10, abs=0.7)

    view = plan.inspection.views[0]
    mask = np.zeros(view.size[::-1], bool)
    mask[352:384, 240:264] = True  # 60% of the intact house.
    added = create_manual_defect(flight, view, mask, "roof")
    save_review(flight, added.id, added)
    added = get_defect(flight, added.id)
    assert (added.severity, get_rows(flight)[added.asset_id].condition) == ("high", 23)


@pytest.mark.parametrize(
    ("name", "crs"), [("a.geojson", "EPSG:4326"), ("a.geojson", "EPSG:3857"), ("a.gpkg", "EPSG:31467")]
)
def test_imported_assets_keep_ids_in_any_crs(flight, tmp_path, name, crs):
    report(flight, assets=write_assets(tmp_path / name, crs=crs))
    rows = get_rows(flight)
    assert {asset_id: row.asset.kind for asset_id, row in rows.items()} == {
        "A 12": "road section",
        "007": "building",
        "=1+1": "building",
        "2024-01-02": "lawn",
    }
    assert (rows["007"].condition, rows["=1+1"].condition) == (100, 78)
    road = rows["A 12"].asset
    assert (road.length_m, road.assessed_fraction, road.area_m2) == pytest.approx((200, 0.75, 1600), rel=0.05)
    defects = {row["id"]: row for row in read_csv_rows(flight / "defects.csv")}
    assert [(defects[name]["asset_id"], defects[name]["chainage_m"]) for name in ("D0001", "D0002")] == [
        ("A 12", "50.0"),
        ("A 12", "125.0"),
    ]


def test_shapefile_is_cut_into_sections_from_its_start(flight, tmp_path):
    path = write_assets(tmp_path / "a.shp", {"K7": CENTRE_LINE}, "EPSG:25832", "strasse", start_m=np.array([1030.0]))
    report(flight, assets=path, asset_id_field="Strasse", section_length_m=100)
    assert {name for name, row in get_rows(flight).items() if row.asset.imported} == {
        *("K7 1030-1100", "K7 1100-1200", "K7 1200-1230")
    }
    crack = get_defect(flight, "D0001")
    assert (crack.asset_id, crack.chainage_m) == ("K7 1030-1100", pytest.approx(1080, abs=0.1))
    assert sum(row.asset.kind == "building" for row in get_rows(flight).values()) == 2


def test_centre_line_decides_crack_type(flight, tmp_path):
    report(flight, assets=write_assets(tmp_path / "a.gpkg", {"side": shapely.LineString([(-50, -20), (-50, 20)])}))
    assert get_defect(flight, "D0001").damage_type == "longitudinal crack"
    assert get_defect(flight, "D0002").asset_id.startswith("R")


def test_unseen_asset_has_no_condition(flight, tmp_path):
    features = {"near": shapely.box(200, 0, 210, 10), "far": shapely.box(5000, 0, 5010, 10), "seen": HOUSES[0]}
    report(flight, assets=write_assets(tmp_path / "a.gpkg", features))
    plan = load_repair_plan(flight)
    assert (plan.assets[-1].asset.id, plan.assets[-1].condition, plan.assets[-1].rating) == (
        "near",
        None,
        "not assessed",
    )
    assert "far" not in get_rows(flight)
    assert len(plan.inspection.notes) == 1


@pytest.mark.parametrize("feature_id", ["007", 0, 12, "a/b"])
def test_geojson_feature_id_is_used(tmp_path, feature_id):
    path = write_geojson(tmp_path / "a.geojson", to_lonlat(FRAME, HOUSES[0]), id=feature_id)
    assert [feature.id for feature in read_asset_file(path).features] == [str(feature_id)]


@pytest.mark.filterwarnings("ignore:'crs' was not provided")
def test_invalid_asset_file_is_named_and_changes_nothing(flight, tmp_path):
    house = to_lonlat(FRAME, HOUSES[0])
    (tmp_path / "broken.geojson").write_text('{"type": "FeatureCollection", "features": [')
    (tmp_path / "text.gpkg").write_text("id,x,y")
    cases = [
        (write_assets(tmp_path / "a.shp", {"a": HOUSES[0]}, None), "assets_no_crs"),
        (write_assets(tmp_path / "a.gpkg", crs=None), "assets_no_crs"),
        (write_geojson(tmp_path / "metres.geojson", shapely.box(5e5, 5e6, 5e5 + 9, 5e6 + 9)), "assets_no_crs"),
        (write_assets(tmp_path / "far.gpkg", {"a": shapely.box(3000, 0, 3010, 10)}), "assets_outside_flight"),
        (write_geojson(tmp_path / "swapped.geojson", shapely.transform(house, np.fliplr)), "assets_latitude_first"),
        (write_geojson(tmp_path / "point.geojson", house.centroid), "assets_empty"),
        (tmp_path / "broken.geojson", "assets_unreadable"),
        (tmp_path / "text.gpkg", "assets_unreadable"),
        (tmp_path / "missing.gpkg", "assets_not_found"),
    ]
    content = (flight / "inspection.json").read_bytes()
    for path, code in cases:
        with raises_error(code, path.name):
            report(flight, assets=path)
    with raises_error("assets_id_field_unknown", "number"):
        report(flight, assets=write_assets(tmp_path / "b.gpkg"), asset_id_field="number")
    assert (flight / "inspection.json").read_bytes() == content


def test_assets_need_positions(tmp_path):
    DrawnSite(tmp_path / "flight", is_located=False).save_inspection()
    with raises_error("assets_no_position", "a.gpkg"):
        report(tmp_path / "flight", assets=write_assets(tmp_path / "a.gpkg"))


@pytest.mark.parametrize(
    ("text", "currency"),
    [
        ("damage_type,unit,price\nAlligator crack,m2,1234.5\n", None),
        ("Prices 2026\r\n\r\nUnit;Damage Type;Unit price (net)\r\nm²;alligator_cracking;1.234,50 €\r\n;;\r\n", "€"),
        ('type,price,unit,currency\nalligator cracks,"1,234.50",per sqm,USD', "USD"),
    ],
)
def test_price_list_dialects_agree(tmp_path, text, currency):
    (tmp_path / "prices.csv").write_text(text, "utf-16")
    assert read_prices(tmp_path / "prices.csv") == (
        (UnitPrice(name="alligator crack", unit="m2", price=1234.5),),
        currency,
    )


@pytest.mark.parametrize(
    ("rows", "code"),
    [
        ("crack;m;1.250", "prices_ambiguous_number"),
        ("crack;m;-4", "prices_number_invalid"),
        ("crack;m;nan", "prices_number_invalid"),
        ("crack;ft;4", "prices_unit_invalid"),
        ("crack;m;4;50", "prices_row_invalid"),
        ("crack;m;4\nCracks;m;5", "prices_duplicate"),
        ("crack;m;$4\npothole;each;5 €", "prices_mixed_currencies"),
        ("", "prices_empty"),
    ],
)
def test_invalid_price_list_is_rejected(tmp_path, rows, code):
    (tmp_path / "prices.csv").write_text(f"type;unit;price\n{rows}", "utf-8")
    with raises_error(code, "prices.csv"):
        read_prices(tmp_path / "prices.csv")


def test_sections_follow_a_ring_road():
    cells = np.argwhere(np.ones((200, 200))) - 100
    cells = cells[abs(np.hypot(*cells.T) - 64) < 4]
    sections, _ = split_into_sections(cells, 50)
    sizes = np.unique(sections, return_counts=True)[1]
    assert sizes.sum() == len(cells)
    assert 6 <= len(sizes) <= 8
    assert sizes.min() > 300


def test_tracks_of_one_building_merge():
    boxes = shapely.box(0, 0, 10, 10), shapely.box(4, 1, 14, 11), shapely.box(14.5, 0, 24, 10)
    outlines = merge_duplicate_buildings([Building(object="roof", outline=box, located=True) for box in boxes])
    assert sorted(outline.area for outline in outlines) == [95, 146]


def test_release_0_2_inspection_gets_plan_without_being_rewritten(tmp_path):
    directory = shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "old")
    content = (directory / "inspection.json").read_bytes()
    plan = load_repair_plan(directory)
    (defect,) = plan.defects
    assert defect.damage_type
    assert plan.assets[0].asset.id == defect.asset_id
    assert (directory / "inspection.json").read_bytes() == content
    assert list_option_arguments(plan.inspection) == []


def test_stored_options_are_restored(stored_site):
    options = InspectionOptions(offset_s=0, grid=(4, 3), thresholds={"roof": 0.1}, log_options={"units": "ft"})
    inspection = load_inspection(stored_site).model_copy(update={"options": options})
    assert (
        " ".join(list_option_arguments(inspection))
        == "--offset 0.0 --units ft --grid 4x3 --paper-rule --threshold roof=0.1"
    )
    keywords = restore_options(inspection)
    assert (keywords["grid"], keywords["rule"].threshold("roof"), keywords["log_options"].units) == ((4, 3), 0.1, "ft")
