import shutil
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest
import shapely.affinity
from playwright.sync_api import expect

from skymend.api.inspection import inspect
from skymend.api.review import review
from skymend.town import Town, survey, write_photos, write_video
from skymend_client.inspection.results.storage import load_inspection, save_inspection
from tests.support.painted_scenes import (
    CAMERA,
    PaintDetector,
    build_small_town,
    inspect_painted_scene,
    plan_straight_flight,
)


class BarDetector(PaintDetector):
    """Finds three bars in any image, which gives real photos an inspection without a trained model."""

    def compute_damage_logits(self, image, object_name):
        logits = np.full(image.shape[:2], -2.0)
        height, width = logits.shape
        for row in (2, 5, 8):
            logits[row * height // 10 :][:8, row * width // 10 :][:, :40] = 2
        return logits


@pytest.fixture(scope="session")
def video(create_once):
    def write_flight_video(directory):
        town = Town.generate(5, blocks=(1, 1))
        write_video(town, survey(town, rate_hz=3), directory / "flight.mp4")

    return create_once("review-video", write_flight_video) / "flight.mp4"


@pytest.fixture
def inspection_directory(create_once, town_model, video, tmp_path):
    """A private copy of an inspection directory."""
    return shutil.copytree(
        create_once("review-flight", lambda directory: inspect(town_model, video, directory)), tmp_path / "flight"
    )


@pytest.fixture
def painted_flight(create_once, tmp_path):
    """A private copy of an inspection of generated photos by a stub detector. Its model file does not exist."""

    def write_inspection(directory):
        (photos := directory / "photos").mkdir(parents=True)
        write_photos(build_small_town(12), plan_straight_flight(rate_hz=1), photos, CAMERA)
        inspect_painted_scene(photos, directory / "flight")

    return shutil.copytree(create_once("review-painted", write_inspection) / "flight", tmp_path / "flight")


@pytest.fixture
def survey_flight(create_once, real_data, tmp_path):
    """The same for real photos. As in release 0.2.0, each outline also has a part outside its thumbnail."""

    def write_inspection(directory):
        (photos := directory / "photos").mkdir(parents=True)
        for path in sorted(real_data.glob("survey/photos/*.JPG"))[:6:4]:
            shutil.copy(path, photos)
        inspect_painted_scene(photos, directory / "flight", detector=BarDetector())
        inspection = load_inspection(directory / "flight")
        defects = [
            defect.model_copy(update={"outline": defect.outline.union(shapely.affinity.translate(defect.outline, 9))})
            for defect in inspection.defects
        ]
        save_inspection(directory / "flight", inspection.model_copy(update={"defects": tuple(defects)}))

    return shutil.copytree(create_once("review-survey", write_inspection) / "flight", tmp_path / "flight")


@pytest.fixture(params=["painted_flight", "survey_flight"])
def flight(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def label_directory(tmp_path):
    return tmp_path / "labels"


@pytest.fixture
def open_review(page, label_directory):
    """Return a function that serves a source and opens its page. Tabs close first, or they would log failed polls."""
    with ExitStack() as stack:

        def open_page(source, **options):
            served_page = stack.enter_context(review(source, label_directory, **options))
            stack.callback(lambda: [tab.close() for tab in page.context.pages])
            page.goto(served_page.address)
            return served_page

        yield open_page


@pytest.fixture(scope="session")
def press_keys():
    """Return a function that presses keys in order, waiting until the page is idle before and after each."""

    def press_in_order(page, *keys):
        for key in keys:
            expect(page.locator("body")).not_to_have_attribute("aria-busy", "true")
            page.keyboard.press(key)
        expect(page.locator("body")).not_to_have_attribute("aria-busy", "true")

    return press_in_order


@pytest.fixture
def start_command(label_directory):
    """Return a function that starts `skymend review`, and returns its process and the printed address."""
    with ExitStack() as stack:

        def start_process(source):
            command = [sys.executable, "-m", "skymend", "review", source, "--labels", label_directory, "--no-browser"]
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
            stack.callback(process.kill)
            return process, process.stdout.readline().strip()

        yield start_process
