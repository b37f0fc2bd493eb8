"""The statuses that `compare` gives: `python -m benchmarks.inspection.comparison WORK [--survey MODEL]`.

With `--survey`, the real survey is compared with altered copies of itself, so every status should be "unchanged".
Otherwise a generated town is flown again, on other lanes and darker, after half of its defects were repaired.
"""

import argparse
import logging
import os
import shutil
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import shapely
from PIL import Image, ImageEnhance, ImageFilter

from skymend.api.inspection import compare, inspect
from skymend.town import Town, survey, write_video
from skymend_client.geometry.lonlat import to_lonlat
from skymend_client.inspection.results.storage import load_inspection, save_inspection
from tests.support.ground_truth import get_town_model

_GPS_OFFSET_DEG = 3e-5
_BLUR_RADIUS_PX = 3


def inspect_once(model: Path, output_directory: Path, create_source: Callable[[Path], Path]) -> Path:
    if not (output_directory / "report.html").exists():
        inspect(model, create_source(output_directory.with_suffix(".source")), output_directory)
    return output_directory


def copy_photos(paths: list[Path], directory: Path, alter: Callable[[Image.Image], Image.Image] | None = None) -> Path:
    directory.mkdir(parents=True, exist_ok=True)
    for path in paths:
        if alter:
            with Image.open(path) as image:
                alter(image).save(directory / path.name, quality=92, exif=image.info["exif"], xmp=image.info["xmp"])
        else:
            shutil.copy(path, directory)
    return directory


def shift_north(directory: Path) -> Path:
    """Return a copy of the inspection in `directory` whose positions all lie 3.3 m further north."""
    copy = shutil.copytree(directory, directory.with_name(f"{directory.name}-offset"), dirs_exist_ok=True)
    inspection = load_inspection(copy)
    assert inspection.origin
    origin = inspection.origin[0], inspection.origin[1] + _GPS_OFFSET_DEG
    save_inspection(copy, inspection.model_copy(update={"origin": origin}))
    return copy


def compare_survey(work_directory: Path, model: Path) -> None:
    photos = sorted((Path(os.environ["SKYMEND_DATA"]) / "survey/photos").iterdir())
    sources: dict[str, Callable[[Path], Path]] = {
        "original": lambda path: photos[0].parent,
        "darker": lambda path: copy_photos(photos, path, lambda image: ImageEnhance.Brightness(image).enhance(0.6)),
        "blurred": lambda path: copy_photos(
            photos, path, lambda image: image.filter(ImageFilter.GaussianBlur(_BLUR_RADIUS_PX))
        ),
        "even": lambda path: copy_photos(photos[::2], path),
        "odd": lambda path: copy_photos(photos[1::2], path),
    }
    flights = {name: inspect_once(model, work_directory / name, create) for name, create in sources.items()}
    flights["darker, offset"] = shift_north(flights["darker"])
    for before, after in (
        ("original", "darker"),
        ("original", "darker, offset"),
        ("original", "blurred"),
        ("even", "odd"),
    ):
        changes = compare(flights[before], flights[after], work_directory / f"changes-{after}").changes
        print(f"{before} against {after}:")
        for (status, reason), count in Counter((change.status, change.reason) for change in changes).items():
            print(f"  {count:3} {status}: {reason}")


def compare_town(work_directory: Path, seed: int) -> None:
    model = get_town_model(work_directory)
    town = Town.generate(seed, blocks=(2, 1), defects_per_block=10)
    repaired = town.repaired(town.defects[::2])
    repaired = replace(repaired, image=(0.75 * repaired.image).astype("uint8"))
    before, after = (
        inspect_once(
            model,
            work_directory / f"town-{seed}-{lane_spacing_m}",
            lambda path, state=state, spacing=lane_spacing_m: write_video(  # type: ignore[misc]
                state, survey(state, lane_spacing_m=spacing, rate_hz=3), path / "flight.mp4"
            ),
        )
        for state, lane_spacing_m in ((town, 32), (repaired, 21))
    )
    known_outlines = shapely.STRtree([defect.outline_lonlat for defect in town.defects])
    for title, flights in (("repaired", (before, after)), ("appeared", (after, before))):
        comparison = compare(*flights, work_directory / f"changes-{seed}-{title}")
        assert comparison.after.frame
        counts: Counter[tuple[str, str]] = Counter()
        for change in comparison.changes:
            indices = known_outlines.query_nearest(to_lonlat(comparison.after.frame, change.outline), 1e-5)
            truth = "no defect" if not len(indices) else "still there" if indices[0] % 2 else title
            counts[truth, change.status] += 1
        for (truth, status), count in sorted(counts.items()):
            print(f"{count:3} {truth}: {status}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("--survey", type=Path, metavar="MODEL")
    parser.add_argument("--seed", type=int, default=42)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    arguments.work_directory.mkdir(parents=True, exist_ok=True)
    if arguments.survey:
        compare_survey(arguments.work_directory, arguments.survey)
    else:
        compare_town(arguments.work_directory, arguments.seed)


if __name__ == "__main__":
    main()
