"""Run every part of Skymend on generated towns, through the same functions as the commands."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from skymend.api.inspection import inspect
from skymend.api.learning import adapt, evaluate
from skymend.api.simulation import Simulation, simulate
from skymend.api.waypoints import waypoints
from skymend.town import TILE_M, KnownDefect, Town, survey, write_labelled, write_video
from skymend.town.flights import FlightProfile, write_flights
from skymend_client.geometry.geodesy import LocalFrame
from skymend_client.inspection.outputs.publish import write_outputs
from skymend_client.inspection.results.record import Defect, Inspection
from skymend_client.inspection.results.storage import save_inspection
from skymend_common.model.offline import select_available_recipe
from skymend_common.model.recipe import MaskRecipe, Recipe
from skymend_common.utils.progress import ProgressCallback

GENERATED_DATA_NOTICE = (
    "All of this data is generated. Its figures show that the parts work together, not how they do on real ground."
)
DRONE_OBJECTS = {
    "north": ("roof", "road"),
    "east": ("road", "lawn"),
    "south": ("lawn", "other"),
    "west": ("other", "roof"),
}
"""The objects that each drone has images of. No drone could train the whole model alone."""
NEW_OBJECT = "solar"
SHOT_COUNT = 5
REVISIT_COUNT = 5
OUTPUT_NAMES = (
    "report.html",
    "drones",
    "lesson",
    "test",
    "logs",
    "flight",
    "route",
    "flight.mp4",
    "flight.srt",
    "fleet.model",
    "town.model",
)
_TILES_PER_LABEL = 40


@dataclass(frozen=True)
class DefectMatch:
    """A detected defect, and the generated defect that it overlaps."""

    defect: Defect
    outline_m: shapely.Geometry
    """In the town's frame."""
    ground_truth: KnownDefect | None
    """None for a false positive, or for a duplicate detection."""


@dataclass(frozen=True)
class DemoResult:
    """The outputs and scores of one demo run in the directory `folder`."""

    folder: Path
    town: Town
    fleet: Simulation
    before: dict[str, Any]
    after: dict[str, Any]
    """Scores on tiles of the inspected town, before and after adaptation."""
    inspection: Inspection
    findings: list[DefectMatch]
    """Most urgent first."""
    route: dict[str, Any]
    revisit: dict[str, Any]
    seconds: float

    @property
    def report(self) -> Path:
        """The path of the report page."""
        return self.folder / "report.html"

    @property
    def found(self) -> int:
        """The number of generated defects that were detected."""
        return sum(match.ground_truth is not None for match in self.findings)

    @property
    def false_alarms(self) -> int:
        """The number of detections that match no generated defect, or duplicate another."""
        return len(self.findings) - self.found


def run_pipeline(output_directory: Path, progress: ProgressCallback) -> DemoResult:
    start_time = time.perf_counter()
    # Generated damage has high contrast, so the mask decoder needs less training than on real images.
    recipe = Recipe.preset("fast", tile_m=TILE_M, masks=MaskRecipe(passes=8, rounds=8))
    with ThreadPoolExecutor(1) as pool:
        download = pool.submit(select_available_recipe, recipe)
        town = _generate_data(output_directory, progress)
        progress("Preparing the backbone", 0, 1)
        recipe = download.result()
    simulation = simulate(
        [output_directory / "drones" / name for name in DRONE_OBJECTS],
        output_directory / "fleet.model",
        recipe=recipe,
        progress=progress,
    )

    progress(f"Adapting to '{NEW_OBJECT}' from {SHOT_COUNT} images", 0, 1)
    scores_before = evaluate(simulation.model, output_directory / "test" / "known")
    scores_after = evaluate(
        adapt(simulation.model, output_directory / "lesson", output_directory / "town.model"),
        [output_directory / "test" / "known", output_directory / "test" / "new"],
    )
    progress(f"Adapting to '{NEW_OBJECT}' from {SHOT_COUNT} images", 1, 1)

    inspection = inspect(
        output_directory / "town.model", output_directory / "flight.mp4", output_directory / "flight", progress=progress
    )
    inspection = inspection.model_copy(update={"notes": (GENERATED_DATA_NOTICE, *inspection.notes)})
    save_inspection(output_directory / "flight", inspection)
    write_outputs(output_directory / "flight", inspection)
    matches = _match_defects(town, inspection)

    route = waypoints(output_directory / "logs", output_directory / "route", progress=progress)
    urgent_ids = [match.defect.id for match in matches[:REVISIT_COUNT]]
    revisit = waypoints(
        output_directory / "logs",
        output_directory / "flight" / "revisit",
        revisit=output_directory / "flight",
        defects=urgent_ids,
        progress=progress,
    )
    return DemoResult(
        output_directory,
        town,
        simulation,
        scores_before,
        scores_after,
        inspection,
        matches,
        route,
        revisit,
        time.perf_counter() - start_time,
    )


def _generate_data(output_directory: Path, progress: ProgressCallback) -> Town:
    """Generate one training town per drone, and return a fifth, held-out town with a flight over it."""
    stage = "Generating towns, images and flights"
    step_count = len(DRONE_OBJECTS) + 1
    progress(stage, 0, step_count)
    for seed, (name, objects) in enumerate(DRONE_OBJECTS.items(), 1):
        training_town = Town.generate(seed, solar=True)
        write_labelled(training_town, output_directory / "drones" / name, _TILES_PER_LABEL, objects=objects, seed=seed)
        progress(stage, seed, step_count)
    write_labelled(training_town, output_directory / "lesson", SHOT_COUNT, objects=[NEW_OBJECT])

    town = Town.generate(0, solar=True)
    write_labelled(town, output_directory / "test" / "known", masks=False)
    write_labelled(town, output_directory / "test" / "new", objects=[NEW_OBJECT])
    poses = survey(town, rate_hz=4)
    write_video(town, poses, output_directory / "flight.mp4")
    path_m = np.array([(pose.east_m, pose.north_m) for pose in poses])
    lon, lat = Town.to_lonlat(path_m[0])
    profile = FlightProfile(fix_count=600, height_m=poses[0].height_m, excursion_count=1, excursion_range_m=(12, 20))
    write_flights(output_directory / "logs", path_m - path_m[0], (lat, lon), profile=profile)
    progress(stage, step_count, step_count)
    return town


def _match_defects(town: Town, inspection: Inspection) -> list[DefectMatch]:
    """Pair each detected defect with the generated defect of the same object that it overlaps."""
    assert inspection.origin
    frame = LocalFrame(*inspection.origin[::-1])
    unmatched_defects = list(town.defects)
    matches = []
    for defect in inspection.repair_list():
        outline_m = shapely.transform(
            defect.outline, lambda xy: Town.to_metres(np.column_stack(frame.to_degrees(xy)[::-1]))
        )
        ground_truth = next(
            (
                candidate
                for candidate in unmatched_defects
                if candidate.object == defect.object and candidate.outline_m.intersects(outline_m)
            ),
            None,
        )
        if ground_truth:
            unmatched_defects.remove(ground_truth)
        matches.append(DefectMatch(defect, outline_m, ground_truth))
    return matches
