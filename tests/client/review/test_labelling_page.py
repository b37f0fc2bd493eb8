import shutil
import threading
from collections import Counter

from playwright.sync_api import expect

from skymend_client.review import session
from skymend_client.training.dataset import scan
from skymend_common.model.model import Model
from tests.support.browser import TABLET_VIEWPORT, has_horizontal_overflow


def count_saved_labels(label_directory):
    return Counter(str(path.parent.relative_to(label_directory)) for path in label_directory.rglob("*.jpg"))


def get_tile_names(page):
    return page.locator(".tile").evaluate_all("tiles => tiles.map(tile => tile.title)")


def test_page_labels_selected_tiles_and_undoes(page, open_review, press_keys, video, label_directory, monkeypatch):
    may_load = threading.Event()
    load_backbone = session.load_backbone
    monkeypatch.setattr(session, "load_backbone", lambda recipe: may_load.wait(60) and load_backbone(recipe))
    open_review(video)
    expect(page.get_by_role("heading", name="Loading the backbone")).to_be_visible()
    may_load.set()
    expect(page.locator(".tile").first).to_be_visible()
    press_keys(page, "v")
    first_group = get_tile_names(page)

    press_keys(page, "ArrowRight", "Space", "ArrowRight", "Space", "s")
    assert count_saved_labels(label_directory) == {"road/damaged": len(first_group) - 2}
    assert get_tile_names(page) == first_group[1:3]
    press_keys(page, "f")
    expect(page.locator(".magnifier")).to_have_attribute("src", page.locator(".tile img").first.get_attribute("src"))
    page.get_by_role("button", name="Find more damaged road").click()
    expect(page.get_by_text("0 of 12 selected")).to_be_visible()
    press_keys(page, "z")
    assert not list(label_directory.iterdir())
    assert get_tile_names(page) == first_group
    expect(page.get_by_text(f"{len(first_group) - 2} of {len(first_group)} selected")).to_be_visible()
    page.get_by_role("button", name="intact lawn").dblclick(delay=120)
    expect(page.locator(".tile")).to_have_count(2)
    assert count_saved_labels(label_directory) == {"lawn/intact": len(first_group) - 2}
    press_keys(page, "z")

    press_keys(page, "x")
    second_group = get_tile_names(page)
    assert not set(first_group) & set(second_group)
    press_keys(page, "n")
    page.keyboard.type("Solar Panel\n")
    expect(page.get_by_role("rowheader", name="solar panel")).to_be_visible()
    press_keys(page, "5", "v")
    expect(page.locator(".tile")).to_have_count(1)

    page.get_by_title("Look through solar panel").click()
    expect(page.get_by_role("heading", name="Labelled solar panel")).to_be_visible()
    press_keys(page, "Space", "q", "Space", "Delete")
    assert count_saved_labels(label_directory) == {"solar panel": len(second_group) - 2, "roof/intact": 1}
    page.set_viewport_size(TABLET_VIEWPORT)
    assert not has_horizontal_overflow(page)


def test_page_trains_first_model_and_escapes_names(page, open_review, press_keys, town_data, label_directory, tmp_path):
    (photos := tmp_path / "<i>photos").mkdir()
    for object_name in ("roof", "road"):
        for index, path in enumerate(sorted((town_data / object_name / "intact").iterdir())[:24]):
            shutil.copy(path, photos / f"{object_name} <img src=x onerror=alert(1)> {index}.JPG")
    (photos / "broken.jpg").write_text("not an image")
    (photos / "outside.jpg").symlink_to(next((town_data / "other").iterdir()))
    open_review(photos)
    expect(page.get_by_text("2 of the files could not be used")).to_be_visible()
    expect(page.get_by_text("0 of 48 tiles labelled")).to_be_visible()
    expect(page.get_by_role("heading", name="Review <i>photos")).to_be_visible()
    expect(page.get_by_text("A first model needs")).to_be_visible()

    expect(page.locator(".tile").first).to_be_visible()
    while object_names := [name.split()[0] for name in get_tile_names(page)]:
        for index in (index for index, object_name in enumerate(object_names) if object_name != object_names[0]):
            page.locator(".tile").nth(index).click()
        press_keys(page, {"roof": "1", "road": "2"}[object_names[0]])
    expect(page.get_by_text("Every tile is labelled")).to_be_visible()
    assert all(example.path.name.startswith(example.object) for example in scan([label_directory]))

    (existing_model := tmp_path / "labels-1.model").write_text("an earlier model")
    press_keys(page, "m")
    expect(page.locator("#scores .score")).to_have_text("100%")
    assert Model.load(page.locator("#model").inner_text()).objects == ("road", "roof")
    expect(page.get_by_text("cannot find damage yet")).to_be_visible()
    assert existing_model.read_text() == "an earlier model"


def test_labels_survive_stale_tab_and_killed_process(page, press_keys, start_command, video, label_directory):
    process, address = start_command(video)
    page.goto(address)
    expect(page.locator(".tile").first).to_be_visible()
    expect(page.get_by_text("Reading tiles")).to_have_count(0)
    other_tab = page.context.new_page()
    for tab in (page, other_tab):
        tab.goto(address)
        expect(tab.locator(".tile").first).to_be_visible()
    assert get_tile_names(page) == get_tile_names(other_tab)
    count = len(get_tile_names(page))
    press_keys(page, "1")
    press_keys(other_tab, "2")
    expect(other_tab.get_by_role("status")).to_contain_text(f"{count} kept the label from another tab")
    press_keys(other_tab, "z")
    other_tab.close()

    process.kill()
    expect(page.get_by_role("alert")).to_contain_text("Skymend does not answer")
    page.goto("about:blank")
    assert all("net::ERR_" in error for error in page.errors)
    page.errors.clear()
    assert count_saved_labels(label_directory) == {"roof": count}

    page.goto(start_command(video)[1])
    expect(page.get_by_role("heading", name=f"{count} of")).to_be_visible()
    page.close()


def test_page_reports_unreadable_footage(page, open_review, tmp_path):
    (video := tmp_path / "flight.mp4").write_text("no video")
    open_review(video)
    expect(page.get_by_text("cannot be opened as a video")).to_be_visible()
