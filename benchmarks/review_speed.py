"""Time the review page in Chromium, on generated defects and tiles.

python -m benchmarks.review_speed [defects|tiles] [COUNT]
"""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
import psutil
import shapely.affinity
from playwright.sync_api import Page, expect

from benchmarks.measure import SKYMEND_COMMAND, get_cpu_seconds, get_peak_memory_mb, start_command
from skymend.api.inspection import inspect
from skymend.api.learning import train
from skymend.town import TILE_M, Town, survey, write_labelled, write_video
from skymend_client.inspection.results.storage import save_inspection
from skymend_common.model.recipe import MaskRecipe, Recipe
from tests.support.browser import LAPTOP_VIEWPORT, launch_chromium

PRESS_COUNT = 30
KEY_DELAY_MS = 150
"""The delay between showing an item and the next key press, which is shorter than any user's."""
_FIRST_VIEW_SCRIPT = """new MutationObserver((_, observer) => {
  if (!document.querySelector(".tile, #defect-id") || document.body.ariaBusy) return;
  observer.disconnect();
  requestAnimationFrame(() => (window.firstViewMs = performance.now()));
}).observe(document, { subtree: true, childList: true, attributes: true })"""
_PRESS_SCRIPT = """(key) => new Promise((resolve) => {
  const startMs = performance.now();
  new MutationObserver((_, observer) => {
    if (document.body.ariaBusy) return;
    observer.disconnect();
    requestAnimationFrame(() => resolve(performance.now() - startMs));
  }).observe(document.body, { attributes: true });
  document.body.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
})"""


def make_defects(work_directory: Path, count: int) -> Path:
    """Inspect a generated flight, and replicate its defects over a grid of towns until there are `count`."""
    town = Town.generate()
    recipe = Recipe.preset("fast", tile_m=TILE_M, meta_rounds=0, masks=MaskRecipe(steps=0))
    train(write_labelled(town, work_directory / "data"), work_directory / "town.model", recipe=recipe)
    inspection = inspect(
        work_directory / "town.model",
        write_video(town, survey(town, rate_hz=1), work_directory / "flight.mp4"),
        work_directory / "flight",
    )
    grid_side = np.ceil(np.sqrt(count / len(inspection.defects)))
    defects = []
    for number in range(count):
        copy_index, index = divmod(number, len(inspection.defects))
        shift = np.multiply(divmod(copy_index, grid_side), town.size_m)
        outline = shapely.affinity.translate(inspection.defects[index].outline, *shift)
        defects.append(inspection.defects[index].model_copy(update={"id": f"D{number}", "outline": outline}))
    save_inspection(work_directory / "flight", inspection.model_copy(update={"defects": tuple(defects)}))
    return work_directory / "flight"


def make_tiles(work_directory: Path, count: int) -> Path:
    (directory := work_directory / "tiles").mkdir()
    image = Town.generate().image[..., ::-1]
    for number, (top, left) in enumerate(
        np.random.default_rng(0).integers(np.subtract(image.shape[:2], 160), size=(count, 2))
    ):
        cv2.imwrite(str(directory / f"{number}.jpg"), image[top : top + 160, left : left + 160])
    return directory


@contextmanager
def open_review(page: Page, source: Path, labels: Path) -> Iterator[None]:
    with start_command(
        *SKYMEND_COMMAND, "review", source, "--labels", labels, "--no-browser", ready_pattern="^http"
    ) as cost:
        print(f"  command to address: {cost}")
        measure_first_view(page, cost.stdout, "address to first view")
        yield
        [server] = (child for child in psutil.Process().children() if "review" in child.cmdline())
        print(f"  server's peak memory: {get_peak_memory_mb(server):.0f} MB; load {os.getloadavg()[0]:.1f}")
        page.goto("about:blank")


def get_total_cpu_s() -> float:
    """Return the CPU time of the server and the browser together."""
    return get_cpu_seconds(*psutil.Process().children(recursive=True))


def measure_first_view(page: Page, address: str, title: str) -> None:
    page.goto("about:blank")
    start_cpu_s = get_total_cpu_s()
    page.goto(address)
    while not (first_ms := page.evaluate("window.firstViewMs")):
        page.wait_for_timeout(200)
    print(f"  {title}: {first_ms / 1000:.2f} s ({get_total_cpu_s() - start_cpu_s:.2f} CPU s)")


def measure_next_items(page: Page, keys: str, title: str) -> None:
    """Print the latency from a key press, through the save, to the frame that shows the next item."""
    times_ms = []
    start_cpu_s = get_total_cpu_s()
    for number in range(PRESS_COUNT):
        page.wait_for_timeout(KEY_DELAY_MS)
        times_ms.append(page.evaluate(_PRESS_SCRIPT, keys[number % len(keys)]))
    median, p95 = np.percentile(times_ms, [50, 95])
    cpu_ms = 1000 * (get_total_cpu_s() - start_cpu_s) / PRESS_COUNT
    print(f"  {title}: median {median:.0f} ms, 95th percentile {p95:.0f} ms ({cpu_ms:.0f} CPU ms each)")


def main(item_types: list[str], count: int) -> None:
    with launch_chromium() as browser, browser.new_page(viewport=LAPTOP_VIEWPORT) as page:
        page.add_init_script(_FIRST_VIEW_SCRIPT)
        for item_type in item_types:
            with tempfile.TemporaryDirectory() as work_directory:
                source = (make_defects if item_type == "defects" else make_tiles)(Path(work_directory), count)
                print(f"{count:,} {item_type}")
                with open_review(page, source, Path(work_directory) / "labels"):
                    if item_type == "tiles":
                        measure_next_items(page, "qsd", "next group, while the tiles are being read")
                        expect(page.get_by_text("Reading tiles")).to_have_count(0, timeout=3_600_000)
                    measure_next_items(page, "qsd" if item_type == "tiles" else "cx", "next item")
                    measure_first_view(page, page.url, "first view of a second visit")


if __name__ == "__main__":
    main(sys.argv[1:2] or ["defects", "tiles"], int(sys.argv[2]) if sys.argv[2:] else 10_000)
