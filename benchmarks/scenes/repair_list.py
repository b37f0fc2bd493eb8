"""Score the types, quantities, severities and assets of an inspection that another scene benchmark left in WORK.

python -m benchmarks.scenes.repair_list NAME WORK

NAME is `road-distress`, `road-cracks` or `houses`, after that benchmark has run, or `village` for WORK/village.
`widths` and `roofs` need no inspection. Every defect is measured again, so no network runs.
"""

import argparse
import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
import shapely
from skimage.morphology import skeletonize

from benchmarks.measure import DATA_DIRECTORY
from benchmarks.scenes.contact_sheets import FALSE_COLOUR, TRUE_COLOUR, TRUTH_COLOUR, ContactSheets, tint_mask
from benchmarks.scenes.roads import MIN_CRACK_AREA_PX, MIN_TRUE_PIXEL_FRACTION, TOLERANCE_PX
from benchmarks.scenes.scoring import Figure, Listing, format_fraction
from skymend_client.geometry import homography
from skymend_client.inspection.results.assets.detection import detect_assets
from skymend_client.inspection.results.coverage import Coverage
from skymend_client.inspection.results.quantities.crack_width import measure_crack_width
from skymend_client.inspection.results.quantities.roof_damage import RUBBLE_CONFIG, compute_rubble_fraction
from skymend_client.inspection.results.record import SEVERITIES, Defect
from skymend_client.inspection.results.repair_plan import RepairPlan, build_repair_plan
from skymend_client.inspection.results.storage import load_inspection
from tests.support.drawn_cracks import render_crack

_KIND_COLOURS = {"building": (0, 255, 255), "road section": (255, 0, 255), "lawn": (0, 255, 0)}


def score_types(directory: Path) -> Iterator[Figure]:
    """A listing is true if a quarter of it is in boxes. Its box is the one that holds most of it."""
    data_directory = DATA_DIRECTORY / "whole-scenes" / "road-distress"
    plan = _measure_again(directory / "inspection")
    defects = _group_by_frame(plan)
    sheets = ContactSheets(_create_sheet_directory(directory), 5, 1)
    pairs = []
    for name, boxes in sorted(json.loads((data_directory / "boxes.json").read_text()).items()):
        image = cv2.imread(str(data_directory / "images" / name))
        windows = [np.s_[top : bottom + 1, left : right + 1] for _, left, top, right, bottom in boxes]
        truth = np.zeros(image.shape[:2], bool)
        for window, (_, *corners) in zip(windows, boxes, strict=True):
            truth[window] = True
            cv2.rectangle(image, corners[:2], corners[2:], TRUTH_COLOUR, 2)
        for defect in defects[name]:
            mask = _render_mask(directory / "inspection", defect, truth.shape)
            if mask.any() and truth[mask].mean() >= MIN_TRUE_PIXEL_FRACTION:
                pairs.append((boxes[np.argmax([mask[window].sum() for window in windows])][0], defect.damage_type))
                tint_mask(image, mask, TRUE_COLOUR if pairs[-1][0] == pairs[-1][1] else FALSE_COLOUR, 0.8)
        sheets.add_image(image, " ".join(defect.damage_type[:4] for defect in defects[name]))
    sheets.write_files()
    correct_count = sum(expected == actual for expected, actual in pairs)
    yield Figure("True listings that have the box's type", format_fraction(correct_count, len(pairs)), "70%")
    for (expected, actual), count in Counter(pair for pair in pairs if pair[0] != pair[1]).most_common():
        yield Figure(f"  {expected} listed as {actual}", str(count))
    yield _count_severities(plan)


def score_lengths(directory: Path) -> Iterator[Figure]:
    """The reference is the skeleton of the true mask, with diagonal steps counted as the square root of 2."""
    plan = _measure_again(directory / "inspection")
    defects = _group_by_frame(plan)
    photo_ratios = []
    listing_ratios = []
    own_ratios = []
    for path in sorted((directory / "photos").glob("*.jpg")):
        mask_path = next(DATA_DIRECTORY.glob(f"pictures/road-cracks/*/road/{path.stem}.mask.png"))
        truth = cv2.imread(str(mask_path), cv2.IMREAD_GRAYSCALE) > 0
        if truth.sum() < MIN_CRACK_AREA_PX:
            continue
        skeleton = skeletonize(truth)
        components = cv2.connectedComponents(truth.astype(np.uint8))[1]
        total_length_px = 0.0
        for defect in filter(lambda defect: defect.centre_line, defects[path.name]):
            length_px = _convert_to_frame(defect, defect.centre_line).length
            total_length_px += length_px
            mask = _render_mask(directory / "inspection", defect, truth.shape)
            own_ratios.append(length_px / max(1, _measure_skeleton(skeletonize(mask))))
            is_near = cv2.distanceTransform((~mask).astype(np.uint8), cv2.DIST_L2, 5) <= TOLERANCE_PX
            if truth[is_near].any() and truth[mask].mean() >= MIN_TRUE_PIXEL_FRACTION:
                is_touched = np.isin(components, components[is_near & truth])
                listing_ratios.append(length_px / max(1, _measure_skeleton(skeleton & is_touched)))
        photo_ratios.append(total_length_px / _measure_skeleton(skeleton))
    for name, ratios, target in (
        ("per photo", photo_ratios, "15%"),
        ("per true listing, against the cracks it touches", listing_ratios, ""),
        ("per listing, against its own mask", own_ratios, ""),
    ):
        error = np.median(np.abs(np.subtract(ratios, 1)))
        yield Figure(f"Median length error {name}", f"{error:.1%}, ratio {np.median(ratios):.2f}", target)
    resolved_count = sum(defect.width_px is not None for defect in plan.defects)
    yield Figure("Listings whose width is resolved", format_fraction(resolved_count, len(plan.defects)))
    yield _count_severities(plan)


def score_collapses(directory: Path) -> Iterator[Figure]:
    """Every listing counts, so run it where the `houses` benchmark finds all listings true."""
    plan = _measure_again(directory / "inspection")
    roofs = [defect for defect in plan.defects if defect.object == "roof"]
    high_count = sum(defect.severity == "high" for defect in roofs)
    yield Figure("Listed houses that are high", format_fraction(high_count, len(roofs)), "85%")
    yield Figure("Rows of buildings", str(sum(row.asset.kind == "building" for row in plan.assets)))


def score_roof_crops(_: Path) -> Iterator[Figure]:
    """Whether the rubble measure tells a collapse from rust, on the test splits' damaged roofs."""
    for name in "roof-collapse", "roof-collapse-town2", "roof-rust":
        paths = sorted(DATA_DIRECTORY.glob(f"pictures/{name}/test/roof/damaged/*.jpg"))
        images = (cv2.imread(str(path), cv2.IMREAD_GRAYSCALE) for path in paths)
        fractions = np.array([compute_rubble_fraction(image, np.ones(image.shape, bool)) for image in images])
        count = int((fractions >= RUBBLE_CONFIG.min_collapse_fraction).sum())
        yield Figure(f"Damaged roofs of {name} called a collapse", format_fraction(count, len(paths)))


def score_widths(_: Path) -> Iterator[Figure]:
    """Generated cracks of known width, under a mask that is 8 px wider."""
    for width_px in 0.5, 1, 2, 3, 4, 8, 16:
        results = [
            measure_crack_width(*render_crack(width_px, angle_deg), width_px + 8) for angle_deg in range(0, 180, 15)
        ]
        widths_px = [width for width, _ in results if width]
        measured = f"{np.median(widths_px):.1f} px in {len(widths_px)}" if widths_px else "empty"
        yield Figure(
            f"A crack of {width_px} px, 12 angles", f"{measured}; bound {np.median([b for _, b in results]):.1f}"
        )


def draw_assets(directory: Path) -> Iterator[Figure]:
    """Draw the assets over each overview frame. Duplicate rows can only be judged by eye: the set has no labels."""
    plan = _measure_again(directory)
    sheets = ContactSheets(_create_sheet_directory(directory), 4, 16 / 9)
    for view in plan.inspection.views:
        image = cv2.imread(str(directory / view.path))
        footprint = shapely.Polygon(homography.transform_points(view.to_plane, homography.get_corners(view.size)))
        to_image = np.linalg.inv(np.reshape(view.to_plane, (3, 3)))
        for row in plan.assets:
            if (visible := row.asset.outline.intersection(footprint)).area:
                outline = homography.transform_geometry(to_image, homography.repair_polygons(visible))
                rings = [shapely.get_coordinates(part.exterior).astype(np.int32) for part in shapely.get_parts(outline)]
                colour = FALSE_COLOUR if row.defects else _KIND_COLOURS[row.asset.kind]
                cv2.polylines(image, rings, True, colour, 5)
                position = shapely.get_coordinates(outline.point_on_surface())[0].astype(int).tolist()
                cv2.putText(
                    image, row.asset.id.replace("00", "", 1), position, cv2.FONT_HERSHEY_SIMPLEX, 1.6, colour, 4
                )
        sheets.add_image(image, view.frame)
    sheets.write_files()
    for (kind, rating), count in sorted(Counter((row.asset.kind, row.rating) for row in plan.assets).items()):
        yield Figure(f"{kind}: {rating}", str(count))
    outlines = np.array([row.asset.outline for row in plan.assets if row.asset.kind == "building"], object)
    first, second = shapely.STRtree(outlines).query(outlines, "intersects")
    overlap_count = int(
        ((first < second) & (shapely.area(shapely.intersection(outlines[first], outlines[second])) > 1)).sum()
    )
    yield Figure("Pairs of buildings that overlap", str(overlap_count), "0")


def _measure_again(directory: Path) -> RepairPlan:
    inspection = load_inspection(directory, reviewed=False)
    defects = tuple(defect.model_copy(update={"measurement": None}) for defect in inspection.defects)
    assets = detect_assets(inspection, Coverage.load(directory, inspection))
    return build_repair_plan(directory, inspection.model_copy(update={"defects": defects, "assets": assets}))


def _group_by_frame(plan: RepairPlan) -> dict[str, list[Defect]]:
    defects = defaultdict(list)
    for defect in plan.defects:
        defects[defect.picture.frame].append(defect)
    return defects


def _convert_to_frame(defect: Defect, geometry: shapely.Geometry) -> shapely.Geometry:
    image = defect.picture
    scale = np.subtract(image.box_px[2:], image.box_px[:2]) / image.size
    in_thumbnail = homography.transform_geometry(np.linalg.inv(np.reshape(image.to_plane, (3, 3))), geometry)
    return shapely.transform(in_thumbnail, lambda points: points * scale + image.box_px[:2])


def _render_mask(directory: Path, defect: Defect, frame_shape: tuple[int, ...]) -> np.ndarray:
    left, top, right, bottom = defect.picture.box_px
    mask = cv2.imread(str(directory / defect.mask), cv2.IMREAD_GRAYSCALE)
    mask = cv2.resize(mask, (right - left, bottom - top), interpolation=cv2.INTER_AREA) > 127
    return Listing(defect.object, defect.picture.box_px, mask).render_mask(frame_shape)


def _measure_skeleton(skeleton: np.ndarray) -> float:
    straight_count = (skeleton[1:] & skeleton[:-1]).sum() + (skeleton[:, 1:] & skeleton[:, :-1]).sum()
    corners = skeleton[:-1, :-1], skeleton[1:, 1:], skeleton[1:, :-1], skeleton[:-1, 1:]
    is_diagonal = (corners[0] == corners[1]) & (corners[2] == corners[3]) & (corners[0] != corners[2])
    return float(straight_count + math.sqrt(2) * is_diagonal.sum())


def _count_severities(plan: RepairPlan) -> Figure:
    counts = Counter(defect.severity for defect in plan.defects)
    return Figure("Listings that are low, moderate and high", ", ".join(str(counts[name]) for name in SEVERITIES))


def _create_sheet_directory(directory: Path) -> Path:
    (directory / "repair-list").mkdir(exist_ok=True)
    return directory / "repair-list"


BENCHMARKS = {
    "road-distress": score_types,
    "road-cracks": score_lengths,
    "houses": score_collapses,
    "roofs": score_roof_crops,
    "widths": score_widths,
    "village": draw_assets,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.scenes.repair_list", description=__doc__.partition("\n")[0])
    parser.add_argument("name", choices=BENCHMARKS)
    parser.add_argument("work", type=Path, help="the directory that `python -m benchmarks.scenes` wrote to")
    arguments = parser.parse_args()
    for figure in BENCHMARKS[arguments.name](arguments.work / arguments.name):
        print(figure, flush=True)


if __name__ == "__main__":
    main()
