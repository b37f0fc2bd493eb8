import csv
import json
import signal

import numpy as np
import pytest
from playwright.sync_api import expect

from skymend_client.imaging.mask_files import read_mask
from skymend_client.inspection.results.storage import load_inspection, save_inspection
from skymend_client.training.dataset import scan
from skymend_common.model.model import Model
from tests.support.browser import LAPTOP_VIEWPORT, TABLET_VIEWPORT, has_horizontal_overflow


def get_displayed_id(page):
    return page.locator("#defect-id").inner_text()


def load_defect(inspection_directory, defect_id):
    return next(defect for defect in load_inspection(inspection_directory).defects if defect.id == defect_id)


def read_labels(label_directory):
    """Return the label of each defect, and whether it has a mask, by defect defect_id."""
    examples = scan([label_directory]) if any(label_directory.glob("[!.]*")) else []
    return {example.path.name.split("-")[1]: (str(example.label), bool(example.mask)) for example in examples}


def download_text(page, name):
    with page.expect_download() as download:
        page.get_by_role("link", name=name, exact=True).click()
    return download.value.path().read_text("utf-8-sig")


def test_review_stores_only_explicit_labels_and_updates_exports(
    page, open_review, press_keys, inspection_directory, label_directory
):
    open_review(inspection_directory)
    confirmed_id = get_displayed_id(page)
    press_keys(page, "ArrowRight", "ArrowLeft")
    assert get_displayed_id(page) == confirmed_id
    assert not read_labels(label_directory)
    press_keys(page, "c")
    rejected_id = get_displayed_id(page)
    press_keys(page, "x")
    dismissed_id = get_displayed_id(page)
    press_keys(page, "d")
    changed_id = get_displayed_id(page)
    press_keys(page, "o", "n")
    page.keyboard.type("bridge\n")
    expect(page.get_by_text("unreviewed, saved as bridge")).to_be_visible()
    press_keys(page, "4")
    assert read_labels(label_directory) == {
        confirmed_id: (f"{load_defect(inspection_directory, confirmed_id).object}/damaged", False),
        rejected_id: (f"{load_defect(inspection_directory, rejected_id).object}/intact", False),
        changed_id: ("bridge/damaged", False),
    }

    rows = {row["id"]: row for row in csv.DictReader(download_text(page, "CSV").splitlines())}
    assert not {rejected_id, dismissed_id} & rows.keys()
    assert [rows[changed_id][column] for column in ("object", "grade", "review")] == ["bridge", "4", "confirmed"]
    assert "bridge" in download_text(page, "Report")

    page.locator("h1").click()
    press_keys(page, *"zzzzz")
    assert get_displayed_id(page) == confirmed_id
    assert not read_labels(label_directory)
    assert (
        load_inspection(inspection_directory).defects == load_inspection(inspection_directory, reviewed=False).defects
    )


def test_brush_edits_mask_and_adds_defect(page, open_review, press_keys, inspection_directory, label_directory):
    open_review(inspection_directory)
    before = load_defect(inspection_directory, get_displayed_id(page))
    press_keys(page, "b", "+", "+", "+", "Space", *["ArrowRight"] * 8, "Space", "e", "Space", "ArrowUp", "z", "Enter")
    after = load_defect(inspection_directory, before.id)
    [example] = scan([label_directory])
    old_mask = read_mask(inspection_directory / before.mask)
    new_mask = read_mask(example.mask)
    assert new_mask[new_mask.shape[0] // 2, -2]
    assert np.array_equal(new_mask | old_mask, new_mask)
    assert after.area_m2 > before.area_m2

    press_keys(page, "a")
    box = page.locator(".layers").bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 0.55, box["y"] + box["height"] / 2)
    page.mouse.up()
    page.keyboard.press("Enter")
    page.keyboard.press("2")
    expect(page.get_by_role("status")).to_contain_text("a missed road defect")
    [added] = [defect for defect in load_inspection(inspection_directory).defects if defect.review == "added"]
    assert added.area_m2 == pytest.approx(3.5, abs=1)  # The stroke is 2.9 m long and 1 m wide.
    assert read_labels(label_directory)[added.id] == ("road/damaged", True)
    press_keys(page, "z")
    assert list(read_labels(label_directory)) == [before.id]


def test_stale_tab_cannot_edit_or_undo(page, open_review, press_keys, inspection_directory, label_directory):
    served_page = open_review(inspection_directory)
    expect(page.locator(".leaflet-image-layer")).to_be_visible()
    other_tab = page.context.new_page()
    other_tab.goto(served_page.address)
    while get_displayed_id(other_tab) != get_displayed_id(page):
        press_keys(other_tab, "ArrowRight")
    defect_id = get_displayed_id(page)
    press_keys(page, "3")
    press_keys(other_tab, "x")
    expect(other_tab.get_by_role("status")).to_contain_text("Not saved: another tab")
    assert load_defect(inspection_directory, defect_id).review == "confirmed"
    press_keys(other_tab, "2")
    press_keys(page, "z")
    expect(page.get_by_role("status")).to_contain_text("Not undone")
    assert load_defect(inspection_directory, defect_id).grade == 2


def test_training_on_corrections_shows_before_and_after(
    page, open_review, press_keys, inspection_directory, town_model
):
    open_review(inspection_directory)
    for _ in range(4):
        get_displayed_id(page)
        press_keys(page, "o", "n")
        page.keyboard.type("slate\n")
        expect(page.get_by_text("unreviewed, saved as slate")).to_be_visible()
        press_keys(page, "c")
    press_keys(page, "m")
    expect(page.locator("#scores .score").first).to_have_text("0%")
    expect(page.get_by_text("With 1 held-out label these figures are rough")).to_be_visible()
    adapted_model = Model.load(page.locator("#model").inner_text())
    assert adapted_model.objects == (*Model.load(town_model).objects, "slate")
    assert len(adapted_model.lessons.labels) == 4


def test_route_view_plans_revisit_and_all_views_fit(page, open_review, press_keys, inspection_directory):
    open_review(inspection_directory)
    get_displayed_id(page)
    press_keys(page, "[")
    expect(page.get_by_text("No route yet")).to_be_visible()
    press_keys(page, "p")
    expect(page.locator(".line-route")).to_have_count(1)
    assert page.locator(".line-flight").count()
    expect(page.locator(".tall .leaflet-image-layer")).to_be_visible()
    expect(page.get_by_text("The log starts in the air")).to_be_visible()
    assert json.loads(download_text(page, "mission.plan"))["mission"]["items"]
    for viewport in (TABLET_VIEWPORT, LAPTOP_VIEWPORT):
        page.set_viewport_size(viewport)
        for _ in range(5):
            press_keys(page, "]")
            assert not has_horizontal_overflow(page)


def test_page_escapes_names_and_serves_only_media_files(page, open_review, inspection_directory, tmp_path):
    inspection = load_inspection(inspection_directory)
    defect = inspection.defects[0].model_copy(update={"object": "<img src=x>"})
    save_inspection(inspection_directory, inspection.model_copy(update={"defects": (defect,)}))
    (private_path := tmp_path / "private.jpg").write_text("private")
    (inspection_directory / inspection.media / "link.jpg").symlink_to(private_path)
    served_page = open_review(inspection_directory)
    expect(page.get_by_role("button", name="Confirm: damaged <img src=x>")).to_be_visible()
    for path in (
        f"media/{inspection.media}/link.jpg",
        "media/..%2Fprivate.jpg",
        f"media/{private_path}",
        "exports/inspection.json",
    ):
        assert page.request.get(f"{served_page.origin}/{path}?token={served_page.guard.token}").status == 400
    assert page.request.get(f"{served_page.origin}/media/{defect.picture.path}").status == 401


def test_page_opens_without_defects_or_model(page, open_review, inspection_directory):
    save_inspection(
        inspection_directory,
        load_inspection(inspection_directory).model_copy(update={"defects": (), "model": "gone.model"}),
    )
    open_review(inspection_directory)
    expect(page.get_by_text("The model found no defects")).to_be_visible()


@pytest.mark.parametrize("is_killed", [False, True])
def test_report_is_updated_after_interrupt_or_kill(
    page, press_keys, start_command, inspection_directory, label_directory, is_killed
):
    process, address = start_command(inspection_directory)
    page.goto(address)
    defect_id = get_displayed_id(page)
    press_keys(page, "x")
    page.close()
    if is_killed:
        process.kill()
        process.wait()
        process, _ = start_command(inspection_directory)
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 0
    assert defect_id not in (inspection_directory / "defects.geojson").read_text()
    assert list(read_labels(label_directory)) == [defect_id]
