"""The cost of a long report: `python -m benchmarks.inspection.report WORK [--inspection DIR] [--defects N]`.

The defects are copies of those in the inspection DIR, by default one of a generated town.
"""

import argparse
import time
from pathlib import Path

from skymend.api.inspection import report
from skymend.town import write_video
from tests.support.browser import LAPTOP_VIEWPORT, launch_chromium
from tests.support.large_inspection import write_large_inspection
from tests.support.painted_scenes import CAMERA, build_small_town, inspect_painted_scene, plan_straight_flight

_REPEAT_COUNT = 3
_NEXT_PAINT = "new Promise(resolve => requestAnimationFrame(() => setTimeout(() => resolve(performance.now()))))"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("--inspection", type=Path)
    parser.add_argument("--defects", type=int, default=10_000)
    arguments = parser.parse_args()
    directory = arguments.work_directory / "large"
    if not directory.exists():
        source_directory = arguments.inspection or arguments.work_directory / "small"
        if not arguments.inspection:
            video = write_video(build_small_town(), plan_straight_flight(), arguments.work_directory / "a.mp4", CAMERA)
            inspect_painted_scene(video, source_directory)
        write_large_inspection(source_directory, directory, arguments.defects, 4)
    start_s = time.perf_counter()
    path = report(directory)
    duration_s = time.perf_counter() - start_s
    print(f"every output written in {duration_s:.1f} s; the page has {path.stat().st_size / 1e6:.1f} MB")
    with launch_chromium() as browser:
        for _ in range(_REPEAT_COUNT):
            with browser.new_context(viewport=LAPTOP_VIEWPORT) as context:
                page = context.new_page()
                page.goto(path.resolve().as_uri())
                print(f"loaded and painted in {page.evaluate(_NEXT_PAINT) / 1000:.2f} s")


if __name__ == "__main__":
    main()
