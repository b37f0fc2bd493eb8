"""Score a defects.geojson against the ground-truth defects of a generated town."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely

from skymend.town import TILE_M, KnownDefect, Town, write_labelled


@dataclass(frozen=True)
class DetectionScore:
    known_count: int
    """The number of ground-truth defects."""
    detected_count: int
    """Those within 1 m of a listed defect."""
    exact_count: int
    """Those listed once, as the right object, within 1 m of the position and 15% of the area."""
    duplicate_count: int
    false_positive_count: int
    distances_m: list[float]
    area_errors: list[float]

    def __str__(self) -> str:
        return (
            f"{self.exact_count}/{self.known_count} once, within 1 m and 15% | {self.detected_count} found, "
            f"{self.duplicate_count} more than once, {self.false_positive_count} spurious | "
            f"median error {np.median(self.distances_m):.2f} m, {np.median(np.abs(self.area_errors)):.1%} of area"
        )


def read_exported_defects(directory: Path) -> list[tuple[shapely.Geometry, dict]]:
    """Return each georeferenced defect's outline in town coordinates, and its GeoJSON properties."""
    features = json.loads((directory / "defects.geojson").read_text())["features"]
    return [
        (shapely.transform(shapely.geometry.shape(feature["geometry"]), Town.to_metres), feature["properties"])
        for feature in features
        if feature["geometry"]
    ]


def score_inspection(directory: Path, true_defects: Sequence[KnownDefect]) -> DetectionScore:
    exported = read_exported_defects(directory)
    exact_count = 0
    match_counts = []
    distances_m = []
    area_errors = []
    matched_indices = set()
    for defect in true_defects:
        true_outline = shapely.Polygon(defect.outline_m)
        matches = [index for index, (outline, _) in enumerate(exported) if outline.distance(true_outline) < 1]
        match_counts.append(len(matches))
        matched_indices.update(matches)
        if matches:
            properties = max((exported[index][1] for index in matches), key=lambda row: row["area_m2"] or 0)
            position_m = Town.to_metres((properties["longitude"], properties["latitude"]))
            distances_m.append(shapely.Point(position_m).distance(true_outline.centroid))
            area_errors.append((properties["area_m2"] or 0) / defect.area_m2 - 1)
            is_correct = len(matches) == 1 and properties["object"] == defect.object
            exact_count += is_correct and distances_m[-1] <= 1 and abs(area_errors[-1]) <= 0.15
    return DetectionScore(
        known_count=len(true_defects),
        detected_count=sum(count > 0 for count in match_counts),
        exact_count=exact_count,
        duplicate_count=sum(count > 1 for count in match_counts),
        false_positive_count=len(exported) - len(matched_indices),
        distances_m=distances_m,
        area_errors=area_errors,
    )


def get_town_model(work_directory: Path) -> Path:
    """Return the path of a default model, trained once on three towns that no benchmark inspects."""
    from skymend.api.learning import train
    from skymend_common.model.recipe import Recipe

    model_path = work_directory / "generated.model"
    if not model_path.exists():
        for seed in (1, 2, 3):
            write_labelled(Town.generate(seed), work_directory / "labelled", per_class=50, seed=seed)
        train(work_directory / "labelled", model_path, recipe=Recipe.preset("fast", tile_m=TILE_M))
    return model_path
