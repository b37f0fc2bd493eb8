"""Real houses of `roof-collapse`, a quarter of them collapsed, pasted at random positions on real backgrounds.

A listing belongs to the house that contains its centroid, and is true if it is of a collapsed house's roof. In the
contact sheets a collapsed house has a cyan box, a true listing is yellow and a false one is red.
"""

import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import pyproj
import rasterio
import shapely

from benchmarks.measure import DATA_DIRECTORY
from benchmarks.scenes.contact_sheets import FALSE_COLOUR, TRUE_COLOUR, TRUTH_COLOUR, ContactSheets
from benchmarks.scenes.scoring import BenchmarkOptions, Figure, format_fraction, inspect_photos, run_inspection

HOUSE_COUNT = 240
HOUSE_PX = 88
MIN_GAP_PX = 12
ORTHOPHOTO_PX_PER_HOUSE = 180
"""The side of a square with the orthophoto's area per house."""
METRES_PER_PIXEL = 0.125
PHOTO_SIZE = 1920, 1080
HOUSES_PER_PHOTO = 20
_GRASS_WINDOW = np.s_[800:1540, 2500:2880]
_CRS = "EPSG:32615"


@dataclass(frozen=True)
class House:
    box: shapely.Polygon
    is_collapsed: bool

    @property
    def scale(self) -> float:
        return math.sqrt(self.box.area) / HOUSE_PX


def score_orthophoto(options: BenchmarkOptions) -> Iterator[Figure]:
    """The background is the survey's lawn, mirrored to fill a GeoTIFF."""
    generator = np.random.default_rng(options.seed)
    paths = _choose_houses(options, generator)
    side_px = round(ORTHOPHOTO_PX_PER_HOUSE * math.sqrt(len(paths)))
    grass = cv2.imread(str(DATA_DIRECTORY / "survey" / "photos" / "DJI_0027.JPG"))[_GRASS_WINDOW]
    grass = cv2.resize(grass, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    image = np.pad(grass, ((0, side_px), (0, side_px), (0, 0)), "symmetric")[:side_px, :side_px].copy()
    houses = _paste_houses(image, paths, [HOUSE_PX] * len(paths), generator)
    source = options.directory / "houses.tif"
    transform = rasterio.Affine(METRES_PER_PIXEL, 0, 576_000, 0, -METRES_PER_PIXEL, 5_188_000)
    with rasterio.open(source, "w", "GTiff", side_px, side_px, 3, _CRS, transform, "uint8", tiled=True) as dataset:
        dataset.write(image[..., ::-1].transpose(2, 0, 1))

    to_projected = pyproj.Transformer.from_crs(4326, _CRS, always_xy=True).transform

    def convert_to_pixels(lonlat: np.ndarray) -> np.ndarray:
        return (np.column_stack(to_projected(*lonlat.T)) - (transform.c, transform.f)) / (transform.a, transform.e)

    features = json.loads((run_inspection(options, source) / "defects.geojson").read_text())["features"]
    listings = [
        (
            feature["properties"]["object"],
            shapely.transform(shapely.geometry.shape(feature["geometry"]), convert_to_pixels),
        )
        for feature in features
    ]
    matches = _match_listings(image, houses, listings)
    sheets = ContactSheets(options.directory, 1, 1)
    sheets.add_image(image, source.name)
    sheets.write_files()
    yield from _summarize_matches(houses, matches, "91.7% (55/60)", "90%")


def score_photos(options: BenchmarkOptions) -> Iterator[Figure]:
    """The backgrounds are the survey's photos without their metadata. Sizes are log-uniform from half to double.

    Each photo is inspected alone: the backgrounds overlap, and show different houses on the same ground.
    """
    generator = np.random.default_rng(options.seed)
    paths = _choose_houses(options, generator)
    backgrounds = generator.permutation(sorted(DATA_DIRECTORY.glob("survey/photos/*.JPG")))
    source = options.create_empty_directory("photos")
    houses_by_name = {}
    for index, start in enumerate(range(0, len(paths), HOUSES_PER_PHOTO)):
        image = cv2.imread(str(backgrounds[index]), cv2.IMREAD_REDUCED_COLOR_2)
        image = cv2.resize(image, PHOTO_SIZE, interpolation=cv2.INTER_AREA)
        photo_paths = paths[start : start + HOUSES_PER_PHOTO]
        sides_px = (HOUSE_PX * 2 ** generator.uniform(-1, 1, len(photo_paths))).round().astype(int).tolist()
        name = f"{index:02}.jpg"
        houses_by_name[name] = _paste_houses(image, photo_paths, sides_px, generator)
        cv2.imwrite(str(source / name), image)

    sheets = ContactSheets(options.directory, 2, 16 / 9)
    matches = []
    for name, houses in houses_by_name.items():
        image = cv2.imread(str(source / name))
        listings = inspect_photos(options, source / name)[name]
        outlines = [(listing.object_name, _compute_hull(listing.render_mask(image.shape))) for listing in listings]
        matches += _match_listings(image, houses, outlines)
        sheets.add_image(image, name)
    sheets.write_files()
    houses = [house for photo_houses in houses_by_name.values() for house in photo_houses]
    yield from _summarize_matches(houses, matches, "80%", "")
    for low, high in (0.5, 0.8), (0.8, 1.25), (1.25, 2):
        is_found = [house in matches for house in houses if house.is_collapsed and low <= house.scale < high]
        yield Figure(f"  found at {low} to {high} times their size", format_fraction(sum(is_found), len(is_found)))


def _choose_houses(options: BenchmarkOptions, generator: np.random.Generator) -> list[Path]:
    directory = DATA_DIRECTORY / "pictures" / "roof-collapse" / options.split / "roof"
    count = min(options.limit or HOUSE_COUNT, HOUSE_COUNT)
    paths = [
        path
        for condition, condition_count in (("damaged", count // 4), ("intact", count - count // 4))
        for path in generator.permutation(sorted(directory.glob(f"{condition}/*.jpg")))[:condition_count]
    ]
    return list(generator.permutation(paths))


def _paste_houses(
    image: np.ndarray, paths: Sequence[Path], sides_px: Sequence[int], generator: np.random.Generator
) -> list[House]:
    """Paste the images at `paths` into `image`, at random positions at least `MIN_GAP_PX` apart."""
    houses: list[House] = []
    for path, side_px in zip(paths, sides_px, strict=True):
        while True:
            top, left = generator.integers(np.subtract(image.shape[:2], side_px - 1)).tolist()
            box = shapely.box(left, top, left + side_px, top + side_px)
            if not shapely.dwithin(box, [house.box for house in houses], MIN_GAP_PX).any():
                break
        interpolation = cv2.INTER_AREA if side_px < HOUSE_PX else cv2.INTER_CUBIC
        pixels = cv2.resize(cv2.imread(str(path)), (side_px, side_px), interpolation=interpolation)
        image[top : top + side_px, left : left + side_px] = pixels
        houses.append(House(box, path.parent.name == "damaged"))
    return houses


def _compute_hull(mask: np.ndarray) -> shapely.Geometry:
    return shapely.multipoints(np.argwhere(mask)[:, ::-1] + 0.5).convex_hull


def _match_listings(
    image: np.ndarray, houses: Sequence[House], listings: Sequence[tuple[str, shapely.Geometry]]
) -> list[House | None]:
    """Return the house of each (object name, outline in pixels) of `listings`, or None, and draw both on `image`."""
    for house in houses:
        if house.is_collapsed:
            cv2.polylines(image, [shapely.get_coordinates(house.box).astype(np.int32)], True, TRUTH_COLOUR, 3)
    matches = []
    for object_name, outline in listings:
        centroid = outline.centroid
        match = next((house for house in houses if object_name == "roof" and house.box.contains(centroid)), None)
        matches.append(match)
        colour = TRUE_COLOUR if match and match.is_collapsed else FALSE_COLOUR
        rings = [shapely.get_coordinates(part).astype(np.int32) for part in shapely.get_parts(outline)]
        cv2.polylines(image, rings, True, colour, 3)
    return matches


def _summarize_matches(
    houses: Sequence[House], matches: Sequence[House | None], recall_target: str, precision_target: str
) -> Iterator[Figure]:
    listing_counts = Counter(house for house in matches if house and house.is_collapsed)
    collapsed_count = sum(house.is_collapsed for house in houses)
    yield Figure("Collapsed houses found", format_fraction(len(listing_counts), collapsed_count), recall_target)
    yield Figure("Houses listed more than once", str(sum(count > 1 for count in listing_counts.values())), "0")
    yield Figure("Listings that are true", format_fraction(listing_counts.total(), len(matches)), precision_target)
    yield Figure("  false, on an intact house", str(sum(bool(house and not house.is_collapsed) for house in matches)))
    yield Figure("  false, on the background or of another object", str(matches.count(None)))
