"""From clicks and verdicts in a browser to a new model and a new inspection."""

from dataclasses import replace

import cv2
import numpy as np
from playwright.sync_api import expect

from skymend_client.imaging.images import read_image
from skymend_client.imaging.mask_files import read_mask
from skymend_client.inference.detector import Detector
from skymend_client.inspection.results.storage import load_inspection
from skymend_client.training.dataset import scan
from skymend_common.model.model import Model
from tests.support.stub_backbone import SCENE_COLOURS, build_stub_cell_network


def click_image(page, x, y):
    expect(page.locator("body")).not_to_have_attribute("aria-busy", "true")
    box = page.locator(".layers").bounding_box()
    page.mouse.click(box["x"] + x * box["width"], box["y"] + y * box["height"])


def read_overlay(page, x):
    script = "(canvas, x) => canvas.getContext('2d').getImageData(x * canvas.width, 9, 1, 1).data.join()"
    return page.locator(".surface-overlay").evaluate(script, x)


def test_clicks_change_overlay_and_model_and_are_labels(
    page, open_review, press_keys, town_model, label_directory, tmp_path
):
    model = Model.load(town_model)
    backbone = replace(model.backbone, cell_network=build_stub_cell_network())
    replace(model, backbone=backbone, surface_head=None, transformer=None).save(tmp_path / "stub.model")
    image = np.array([list(SCENE_COLOURS.values())]).repeat(200, axis=1).repeat(300, axis=0)
    image = (image + np.random.default_rng(0).integers(-9, 10, (300, 600, 1))).astype(np.uint8)
    cv2.line(image, (230, 40), (360, 250), (60, 60, 60), 2)
    cv2.imwrite(str(photo := tmp_path / "photo.jpg"), image[..., ::-1])
    open_review(photo, model=tmp_path / "stub.model")
    page.get_by_role("button", name="Surfaces").click()
    page.locator(".question-marker").wait_for()
    for key, x in (("3", 0.15), ("2", 0.5)):
        press_keys(page, key)
        click_image(page, x, 0.9)
    press_keys(page, "n")
    page.keyboard.type("Solar\n")
    expect(page.get_by_label("Click as solar")).to_have_attribute("aria-pressed", "true")
    assert float(page.locator(".question-marker").evaluate("marker => parseFloat(marker.style.left)")) > 66
    press_keys(page, "t")
    assert len({read_overlay(page, x) for x in (0.1, 0.5, 0.9)}) == 3
    press_keys(page, "w", "z")
    assert sorted(example.object for example in scan([label_directory])) == ["lawn", "road", "solar"]

    press_keys(page, "]")
    click_image(page, 295 / 600, 145 / 300)
    press_keys(page, "Enter", "2")
    expect(page.get_by_role("status")).to_contain_text("1 outline on road")
    [mask] = [read_mask(example.mask) for example in scan([label_directory]) if example.mask]
    assert mask[60, 242] and mask[230, 348] and mask.mean() < 0.02

    press_keys(page, "m")
    detector = Detector(Model.load(page.locator("#model").inner_text()))
    expect(page.get_by_text("too few outlines of road")).to_be_visible()
    indices = detector.segment_image(read_image(photo))[280, [100, 300, 500]]
    assert [detector.surface_objects[index - 1] for index in indices] == ["lawn", "road", "solar"]


def test_learned_model_is_applied_and_decisions_last(page, open_review, press_keys, inspection_directory):
    open_review(inspection_directory)
    page.locator("#defect-id").wait_for()
    press_keys(page, "x", "4", "m")
    expect(page.locator("#outcome")).to_contain_text("Learning made nothing better")
    expect(page.locator("#command")).to_contain_text("--previous")
    press_keys(page, "a")
    expect(page.get_by_role("heading", name="Review flight-2")).to_be_visible()
    expect(page.get_by_role("button", name="Suppressed 1")).to_be_visible()

    before, after = map(load_inspection, (inspection_directory, inspection_directory.with_name("flight-2")))
    assert [(d.review, d.grade, d.object) for d in after.repair_list()] == [
        (d.review, d.grade, d.object) for d in before.repair_list()
    ]
    assert after.model.endswith("labels-1.model")
