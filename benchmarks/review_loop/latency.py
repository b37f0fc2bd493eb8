"""The time from a click to the frame that shows its result, in headless Chromium, on photos of `survey`."""

import random
import time
from collections.abc import Iterator

import numpy as np
from playwright.sync_api import Page

from benchmarks.measure import DATA_DIRECTORY
from benchmarks.review_loop.client import copy_photos, open_review
from benchmarks.scenes.scoring import BenchmarkOptions, Figure
from skymend.api.review import review
from tests.support.browser import launch_chromium, open_monitored_page

CLICK_COUNT = 20
_TIMER_SCRIPT = """
window.latencies = [];
let startMs = null;
addEventListener("pointerup", (event) => (startMs = event.timeStamp), true);
new MutationObserver(() => {
  if (document.body.hasAttribute("aria-busy") || startMs === null) return;
  const clickMs = startMs;
  startMs = null;
  requestAnimationFrame(() => setTimeout(() => latencies.push(performance.now() - clickMs)));
}).observe(document.body, { attributeFilter: ["aria-busy"] });
"""


def measure_clicks(options: BenchmarkOptions) -> Iterator[Figure]:
    """The first clicks on surfaces overlap with the embedding of the other frames in the background."""
    paths = sorted(DATA_DIRECTORY.glob("survey/photos/*.JPG"))[::3]
    source = copy_photos(paths, options.directory / "photos")
    with (
        review(source, options.directory / "labels", model=options.model_path) as served_page,
        launch_chromium() as browser,
        open_monitored_page(browser) as page,
    ):
        while served_page.session.loading_job.stage:
            time.sleep(0.2)
        page.goto(served_page.address)
        page.evaluate(f"() => {{{_TIMER_SCRIPT}}}")
        for tab, title in (("Surfaces", "a surface"), ("Damage", "damage")):
            page.get_by_role("button", name=tab, exact=True).click()
            page.locator("#frame-name").wait_for()
            latencies = _click_randomly(page, random.Random(options.seed), is_surface=tab == "Surfaces")
            median, upper = np.percentile(latencies, [50, 95])
            yield Figure(f"Click on {title}: median, 95th percentile", f"{median:.0f} ms, {upper:.0f} ms", "200 ms")
            while served_page.session.embedding_job.stage:
                time.sleep(0.2)
        page.keyboard.press("Escape")
        page.close()


def measure_responses(options: BenchmarkOptions) -> Iterator[Figure]:
    """The server's part of that time, once two photos are embedded."""
    source = copy_photos(sorted(DATA_DIRECTORY.glob("survey/photos/*.JPG"))[:6:3], options.directory / "photos")
    rng = random.Random(options.seed)
    with open_review(source, options.directory / "labels", options.model_path) as client:
        size = [client.fetch_json(f"/api/surfaces/{index}") for index in (1, 0)][1]["size"]
        client.fetch_json("/api/outlines", {"frame": 0, "point": [0, 0]})
        for title, path in (("a surface", "/api/surfaces/0"), ("damage", "/api/outlines")):
            latencies = []
            for _ in range(CLICK_COUNT):
                point = list(map(rng.randrange, size))
                body = (
                    {"frame": 0, "point": point}
                    if title == "damage"
                    else {"add": [[rng.choice(["road", "lawn"]), *point]]}
                )
                start_s = time.perf_counter()
                client.fetch_json(path, body)
                latencies.append(1000 * (time.perf_counter() - start_s))
            median, upper = np.percentile(latencies, [50, 95])
            yield Figure(f"Response to a click on {title}: median, 95th percentile", f"{median:.0f} ms, {upper:.0f} ms")


def _click_randomly(page: Page, rng: random.Random, is_surface: bool) -> list[float]:
    page.wait_for_timeout(1000)
    page.evaluate("latencies.length = 0")
    for _ in range(CLICK_COUNT):
        if is_surface:
            page.keyboard.press(rng.choice("234"))
        box = page.locator(".layers").bounding_box()
        page.mouse.click(
            box["x"] + rng.uniform(0.05, 0.95) * box["width"], box["y"] + rng.uniform(0.05, 0.95) * box["height"]
        )
        page.wait_for_timeout(700)
    return page.evaluate("latencies")
