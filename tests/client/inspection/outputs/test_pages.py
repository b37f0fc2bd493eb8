import base64
import io
import json
import re
import shutil

import numpy as np
import openpyxl
import pyogrio.raw
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from playwright.sync_api import expect

from skymend.api.inspection import compare
from skymend.town import Town
from skymend_client.inspection.outputs.contact_sheets import ContactSheets, Figure
from skymend_client.inspection.outputs.publish import write_outputs
from skymend_client.inspection.outputs.svg_paths import format_svg_paths
from skymend_client.inspection.results.record import Region, UnitPrice
from skymend_client.inspection.results.storage import load_inspection, save_inspection
from tests.support.browser import has_horizontal_overflow
from tests.support.errors import raises_error
from tests.support.large_inspection import write_large_inspection
from tests.support.painted_scenes import read_csv_rows

MARKUP_NAME = '=1+1"</script><img src=x onerror="throw 1">é'
ASSET_IDS = "007", "1-2", "1E5", "=1+1", "<r><t>x</t></r>", "https://example.org", MARKUP_NAME
PHONE_VIEWPORT = {"width": 390, "height": 844}


@pytest.fixture(scope="module")
def markup_flight(painted_flight, tmp_path_factory):
    directory = shutil.copytree(painted_flight, tmp_path_factory.mktemp("pages") / "flight")
    inspection = load_inspection(directory)
    first, *rest = inspection.defects
    image = first.picture.model_copy(update={"frame": MARKUP_NAME})
    first = first.model_copy(update={"object": MARKUP_NAME, "picture": image, "suspected": True})
    road = inspection.assets[0]
    assets = [road.model_copy(update={"id": asset_id, "assessed_fraction": 0.0}) for asset_id in ASSET_IDS]
    for index, asset in enumerate(assets):
        assets[index] = asset.model_copy(update={"outline": shapely.box(-60, 3 * index, -58, 3 * index + 2)})
    region = Region(name=MARKUP_NAME, outline=shapely.transform(shapely.box(0, 0, 64, 48), Town.to_lonlat))
    changes = {
        "source": MARKUP_NAME.replace("/", ""),
        "notes": (MARKUP_NAME,),
        "regions": (region,),
        "defects": (first, *rest),
        "assets": (*inspection.assets, *assets),
        "prices": tuple(UnitPrice(name=name, unit="each", price=12.5) for name in ("road", "repair")),
    }
    save_inspection(directory, inspection.model_copy(update=changes))
    write_outputs(directory)
    return directory


def test_exports_escape_names(markup_flight):
    assert f"'{MARKUP_NAME}" in {row["object"] for row in read_csv_rows(markup_flight / "defects.csv")}
    assert f"'{MARKUP_NAME}" in {row["region"] for row in read_csv_rows(markup_flight / "regions.csv")}
    features = json.loads((markup_flight / "defects.geojson").read_text())["features"]
    assert MARKUP_NAME in {feature["properties"]["object"] for feature in features}
    for feature in features:
        outline = shapely.geometry.shape(feature["geometry"])
        assert (outline.geom_type, outline.is_valid, outline.geoms[0].exterior.is_ccw) == ("MultiPolygon", True, True)


def test_workbook_keeps_ids_as_text_and_totals_agree(markup_flight):
    workbook = openpyxl.load_workbook(markup_flight / "inspection.xlsx")
    id_cells = workbook["Assets"]["A"][1:]
    assert {cell.data_type for cell in id_cells} == {"s"}
    assert {cell.value.strip() for cell in id_cells} >= set(ASSET_IDS)
    assert dict(workbook["Summary"].values)["Total cost"] == 5 * 12.5
    for name in ("Quantities", "Assets", "Defects"):
        header, *rows = workbook[name].values
        assert sum(row[header.index("cost")] or 0 for row in rows) == pytest.approx(5 * 12.5, abs=0.02)


@pytest.mark.parametrize("layer", ["defects", "assets"])
def test_geopackage_equals_geojson(markup_flight, layer):
    metadata, _, geometries, columns = pyogrio.raw.read(markup_flight / "inspection.gpkg", layer=layer)
    features = json.loads((markup_flight / f"{layer}.geojson").read_text())["features"]
    assert metadata["crs"] == "EPSG:4326"
    for feature, geometry, *values in zip(features, geometries, *columns, strict=True):
        values = [None if value != value else value for value in values]  # A null number is read as NaN.
        assert dict(zip(metadata["fields"], values, strict=True)) == feature["properties"]
        assert shapely.from_wkb(geometry).hausdorff_distance(shapely.geometry.shape(feature["geometry"])) < 1e-9


def test_unwritable_workbook_does_not_stop_report(painted_flight, tmp_path):
    directory = shutil.copytree(painted_flight, tmp_path / "flight", ignore=shutil.ignore_patterns("*.html", "*.xlsx"))
    (directory / "inspection.xlsx").mkdir()
    with raises_error("output_is_directory", "inspection.xlsx"):
        write_outputs(directory)
    assert (directory / "report.html").is_file()


def test_report_sorts_filters_and_prints_offline(markup_flight, page, tmp_path):
    shutil.copy(markup_flight / "report.html", tmp_path)
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator("#list tbody tr").first).to_be_in_viewport()
    expect(page.locator(".pin")).to_have_count(6)
    expect(page.locator(".region")).to_have_count(2)
    expect(page.locator("#total-cost")).to_have_text("62.50")
    expect(page.locator(".caveats")).to_contain_text("Only suspected: 1 of 6 defects")
    expect(page.locator(".caveats")).to_contain_text("leaves out 1 defect")
    expect(page.locator("#list tr", has_text=MARKUP_NAME)).to_contain_text("suspected")
    assert set(page.locator("#assets .name b").all_inner_texts()) >= set(ASSET_IDS)
    for rating in {row["rating"].replace(" ", "-") for row in read_csv_rows(markup_flight / "assets.csv")}:
        expect(page.locator(f"#map .shapes-assets .rating-{rating}")).to_have_count(1)
    for _ in range(2):
        page.locator("#list").get_by_role("button", name="Area").click()
    areas = [float(text.split()[0]) for text in page.locator("#list td:nth-child(6)").all_inner_texts() if text]
    assert len(areas) > 2 and areas == sorted(areas)

    for object_name, row_count in ((MARKUP_NAME, 1), ("road", 5)):
        page.get_by_label("object", exact=True).select_option(object_name)
        expect(page.locator("#list tbody tr")).to_have_count(row_count)
        expect(page.locator("#detail h2")).to_contain_text(f"· {object_name}")
    page.emulate_media(media="print")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert "filter: object road" in page.locator("#list-section h2").inner_text()
    assert "filter: object road" in page.locator(".sheet figcaption").inner_text()
    expect(page.locator(".label-list")).to_have_count(5)
    page.emulate_media(media="screen")
    page.set_viewport_size(PHONE_VIEWPORT)
    assert not has_horizontal_overflow(page)


@pytest.fixture(scope="module")
def crowded_flight(painted_flight, tmp_path_factory):
    directory = tmp_path_factory.mktemp("crowded")
    write_large_inspection(painted_flight, directory, 400)
    write_outputs(directory)
    return directory


def test_report_reads_without_javascript_on_phone(crowded_flight, chromium):
    rows = read_csv_rows(crowded_flight / "defects.csv")
    with chromium.new_context(viewport=PHONE_VIEWPORT, java_script_enabled=False) as context:
        page = context.new_page()
        page.goto((crowded_flight / "report.html").as_uri())
        assert re.findall(r"D\d{4}", page.locator("#list-section").inner_text()) == [row["id"] for row in rows]
        link = page.locator("#list-section .position a").last.get_attribute("href")
        expected = float(rows[-1]["latitude"]), float(rows[-1]["longitude"])
        assert tuple(map(float, link.partition("query=")[2].split(","))) == pytest.approx(expected, abs=1e-6)
        expect(page.locator("#static-map .scale-bar")).to_have_count(1)
        expect(page.locator("#static-map")).to_be_visible()
        assert not has_horizontal_overflow(page)


def test_print_labels_every_defect_without_overlap(crowded_flight, page):
    page.goto((crowded_flight / "report.html").as_uri())
    page.set_viewport_size({"width": 703, "height": 1000})  # A4 between the margins.
    page.emulate_media(media="print")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    expect(page.locator("#list tbody tr")).to_have_count(400)
    assert page.locator(".sheet .scale").count() == page.locator(".sheet").count() > 1
    labels = page.locator(".label-list text")
    assert sorted(labels.all_text_contents()) == [f"D{number:04}" for number in range(1, 401)]
    bounds = labels.evaluate_all(
        "all => all.map(e => e.getBoundingClientRect()).map(r => [r.left, r.top, r.right, r.bottom])"
    )
    boxes = shapely.box(*np.transpose(bounds))
    assert shapely.STRtree(boxes).query(boxes, "intersects").shape[1] == 400
    assert min(bottom - top for _, top, _, bottom in bounds) >= 11


@pytest.mark.parametrize("max_bytes", [150_000, 1_500_000])
def test_contact_sheets_hold_every_image_within_budget(max_bytes):
    rng = np.random.default_rng(0)
    colours = rng.integers(30, 200, (100, 3))
    images = (colours[:, None, None] + rng.integers(-30, 31, (100, 60, 80, 3))).astype(np.uint8)
    figures = [Figure(lambda _, image=image: image, (80, 60), shapely.box(0, 0, 40, 60), np.eye(3)) for image in images]
    sheets = ContactSheets(figures)
    text = sheets.format_sheets(max_bytes)
    assert len(text) <= max_bytes
    encoded_sheets = re.findall(r'width="(\d+)".*?base64,([^"]+)', text)
    for colour, element in zip(colours, sheets.format_figures(), strict=True):
        x, y, side, index = map(int, re.search(r'"(\d+) (\d+) (\d+) .*"#s(\d+)"', element).groups())
        sheet = Image.open(io.BytesIO(base64.b64decode(encoded_sheets[index][1])))
        box = (
            (np.array([x, y, x, y]) + side * np.array([0.3, 0.3, 0.7, 0.7]))
            * sheet.width
            / int(encoded_sheets[index][0])
        )
        assert np.asarray(sheet.crop(tuple(box))).mean(axis=(0, 1)) == pytest.approx(colour, abs=12)


@given(st.lists(st.tuples(st.integers(-9999, 9999), st.integers(-9999, 9999), st.integers(200, 900)), max_size=4))
def test_svg_paths_reproduce_outlines(circles):
    outlines = [shapely.Point(x, y).buffer(radius) for x, y, radius in circles]
    *paths, missing_path = format_svg_paths(np.array([*outlines, None], object), 2, 10_000)
    assert missing_path == ""
    for outline, path in zip(outlines, paths, strict=True):
        points = np.array(re.findall(r"-?\d+", path), int).reshape(-1, 2).cumsum(axis=0)
        assert shapely.Polygon(points).hausdorff_distance(outline) < 3


def test_changes_page_shows_both_flights(markup_flight, painted_flight, page, tmp_path):
    compare(painted_flight, markup_flight, tmp_path)
    page.goto((tmp_path / "changes.html").as_uri())
    expect(page.locator("#list tbody tr")).to_have_count(6)
    expect(page.locator("#detail figcaption")).to_have_text(["before", "after"])
    page.set_viewport_size(PHONE_VIEWPORT)
    assert not has_horizontal_overflow(page)
