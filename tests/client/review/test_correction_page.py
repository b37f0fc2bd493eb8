"""Corrections in a browser, on generated and on real photos."""

import shutil

import pytest
from playwright.sync_api import expect

from skymend_client.imaging.images import read_image_size
from skymend_client.inspection.corrections import compute_footprint
from skymend_client.inspection.results.storage import load_inspection
from skymend_client.training.dataset import scan
from tests.support.browser import has_horizontal_overflow

PHONE_VIEWPORT = {"width": 390, "height": 800}


def get_displayed_defect(page, flight):
    defect_id = page.locator("#defect-id").inner_text()
    return next(defect for defect in load_inspection(flight).defects if defect.id == defect_id)


def list_reviewed(flight, status):
    return [defect for defect in load_inspection(flight).defects if defect.review == status]


def get_screen_point(page, x, y):
    """Convert fractions of the displayed image to a position in the window."""
    box = page.locator(".layers").bounding_box()
    return box["x"] + x * box["width"], box["y"] + y * box["height"]


def test_mask_edit_sets_area_keeps_decisions_and_splits_spots(page, open_review, press_keys, flight, label_directory):
    served_page = open_review(flight)
    review = served_page.session.defects
    for defect in review.list_defects():
        shown_area = compute_footprint(review.get_editing_image(defect).image).intersection(defect.outline).area
        assert shown_area == pytest.approx(defect.outline.area, rel=0.021)

    image = review.get_editing_image(get_displayed_defect(page, flight)).image
    press_keys(page, "4", "b", "Delete", "Space", "Space", "Enter")
    defect = get_displayed_defect(page, flight)
    brush_area_m2 = 3.14 * (image.size[0] / 40) ** 2 * compute_footprint(image).area / image.size[0] / image.size[1]
    assert (defect.area_m2, defect.grade) == (pytest.approx(brush_area_m2, rel=0.25), 4)

    press_keys(page, "y")
    page.get_by_label("A new type").fill("<b>Rut")
    page.get_by_role("button", name="Save", exact=True).click()
    expect(page.get_by_role("heading", name="road: <b>rut")).to_be_visible()
    press_keys(page, "s", "2")
    expect(page.locator("#severity")).to_have_text("moderate")
    press_keys(page, "b", "Delete", *"++++++", "Space", "Space", "]")
    expect(page.get_by_role("heading", name="The mask is not saved")).to_be_visible()
    press_keys(page, "k", "Enter")
    larger = get_displayed_defect(page, flight)
    assert larger.area_m2 > defect.area_m2
    assert (larger.damage_type, larger.severity, larger.grade) == ("<b>rut", "moderate", 4)

    press_keys(page, "a", "b")
    for position in (0.15, 0.85):
        page.mouse.click(*get_screen_point(page, position, position))
    press_keys(page, "Enter", "2")
    expect(page.get_by_role("status")).to_contain_text("1 separate defect")
    view_width_px = load_inspection(flight).views[0].size[0]
    added_labels = [example for example in scan([label_directory]) if "-A" in example.path.name]
    assert len(list_reviewed(flight, "added")) == len(added_labels) == 2
    assert all(read_image_size(example.path)[0] < view_width_px / 3 for example in added_labels)
    press_keys(page, "z")
    assert not list_reviewed(flight, "added")


def test_double_click_decides_once_and_route_names_its_defects(page, open_review, press_keys, flight):
    open_review(flight)
    listed_count = len(load_inspection(flight).defects)
    page.get_by_role("button", name="Reject: intact").dblclick(delay=120)
    press_keys(page, "[", "p")
    assert len(list_reviewed(flight, "rejected")) == 1
    expect(page.get_by_role("heading", name=f"of {listed_count - 1} listed defects")).to_be_visible()

    other_tab = page.context.new_page()
    other_tab.goto(page.url.partition("#")[0])
    rejected_id = other_tab.locator("#defect-id").inner_text()
    press_keys(other_tab, "x")
    other_tab.close()
    expect(page.locator("#needless")).to_contain_text(rejected_id)
    expect(page.locator("#visited")).not_to_contain_text(rejected_id)

    plan = (flight / "revisit" / "summary.json").read_text()
    press_keys(page, "p", "k")
    assert (flight / "revisit" / "summary.json").read_text() == plan
    press_keys(page, "p", "r")
    expect(page.locator("#needless")).to_have_count(0)
    expect(page.locator("#visited")).to_be_visible()


def test_touch_pans_undoes_and_names(page, open_review, press_keys, flight):
    page.set_viewport_size(PHONE_VIEWPORT)
    devtools = page.context.new_cdp_session(page)
    devtools.send("Emulation.setTouchEmulationEnabled", {"enabled": True, "maxTouchPoints": 2})

    def send_touches(*frames):
        """Each of `frames` lists the position of every finger."""
        for index, points in enumerate([*frames, []]):
            event_type = "touchEnd" if not points else "touchMove" if index else "touchStart"
            touch_points = [{"x": x, "y": y, "id": finger} for finger, (x, y) in enumerate(points)]
            devtools.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": touch_points})

    def tap_button(name, count=1):
        button = page.get_by_role("button", name=name).first
        button.scroll_into_view_if_needed()
        box = button.bounding_box()
        for _ in range(count):
            send_touches([(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)])

    open_review(flight)
    page.locator("#defect-id").wait_for()
    assert not has_horizontal_overflow(page)
    press_keys(page, "b")
    x, y = get_screen_point(page, 0.5, 0.5)
    send_touches(*([(x - offset, y), (x + offset, y)] for offset in (20, 40, 80)))
    viewport = page.locator(".viewport.zoomed")
    scroll_left = viewport.evaluate("element => element.scrollLeft")
    send_touches(*([(x + offset, y - 30), (x + offset, y + 30)] for offset in (0, -20, -40, -60)))
    page.wait_for_function(
        "([element, left]) => element.scrollLeft > left + 30", arg=[viewport.element_handle(), scroll_left]
    )
    expect(page.locator("#undo")).to_be_disabled()

    send_touches([(x, y)], [(x + 30, y)], [(x + 60, y)])
    expect(page.locator("#undo")).to_be_enabled()
    tap_button("Undo")
    expect(page.locator("#undo")).to_be_disabled()

    press_keys(page, "Escape", "o")
    page.get_by_label("A new object").fill("bridge")
    tap_button("Save")
    expect(page.get_by_text("saved as bridge")).to_be_visible()
    tap_button("Reject: intact", count=2)
    expect(page.get_by_role("status")).to_contain_text("rejected")
    press_keys(page, "h")
    assert [defect.object for defect in list_reviewed(flight, "rejected")] == ["bridge"]


def test_second_inspection_shares_labels_and_decisions(page, open_review, press_keys, flight, label_directory):
    second_flight = shutil.copytree(flight, flight.with_name("second"))
    open_review(flight)
    rejected_id = get_displayed_defect(page, flight).id
    press_keys(page, "x")

    open_review(second_flight)
    expect(page.get_by_text("Decisions carried over from your earlier reviews: 1.")).to_be_visible()
    page.get_by_role("button", name="Rejected").click()
    expect(page.locator("#defect-id")).to_have_text(rejected_id)
    press_keys(page, "c")
    assert [str(example.label) for example in scan([label_directory])] == ["road/damaged"]
    press_keys(page, "z")
    assert [str(example.label) for example in scan([label_directory])] == ["road/intact"]
