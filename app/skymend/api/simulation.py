"""Simulate a fleet on this computer."""

import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from skymend.api.learning import PathsLike, as_paths, fill_tile_size
from skymend.simulation.dealing import partition_dirichlet
from skymend.simulation.loopback import LoopbackFleet
from skymend_client.training.damage_types import learn_damage_types
from skymend_client.training.dataset import Example, check_conditions, scan
from skymend_common.model.backbone import load_backbone
from skymend_common.model.limits import MIN_SAMPLE_COUNT
from skymend_common.model.model import Model
from skymend_common.model.offline import select_available_recipe
from skymend_common.model.recipe import Recipe
from skymend_common.secure_aggregation.cohort_sizes import MAX_COHORT_SIZE, MIN_COHORT_SIZE
from skymend_common.utils.atomic import atomic_path
from skymend_common.utils.errors import FleetError, InputError
from skymend_common.utils.progress import ProgressCallback, no_op_progress

if TYPE_CHECKING:
    from skymend_common.transport.flower import Strategy

DEFAULT_SKEW = 0.5


@dataclass(frozen=True)
class Simulation:
    """The model that a simulated fleet trained, and the cost of training it."""

    model: Model
    drones: int
    rounds: int
    """The number of secure aggregations, most of which are FedAvg rounds."""
    seconds: float
    bytes_per_drone: int
    """The busiest drone's traffic in both directions, with the finished model but without the one-off backbone."""


def simulate(
    data: PathsLike,
    out: str | Path,
    *,
    drones: int | None = None,
    skew: float | None = None,
    seed: int = 0,
    preset: str = "fast",
    recipe: Recipe | None = None,
    shares: Sequence[Sequence[Example]] | None = None,
    epsilon: float = 0,
    strategy: "Strategy | Mapping[str, Strategy] | None" = None,
    progress: ProgressCallback = no_op_progress,
) -> Simulation:
    """Train a model by federated learning, with a real server and one process per drone, and save it to the file `out`.

    Each labelled directory in `data` is one drone. With `drones` or `skew`, the directories are pooled and given a
    non-IID partition with the Dirichlet concentration `skew`. `shares` gives each drone's examples explicitly.

    - `seed` seeds the partition, and also training unless `recipe` is given. `preset` and `recipe` are as in `train`.
    - A positive `epsilon` adds differential privacy.
    - `strategy` is a Flower strategy for every stage that runs in rounds, or a mapping from stage names to strategies:
      `"meta-learner"`, `"FBLS"`, `"surfaces"`, `"masks"`, `"CNN"` or `"private"`. One that needs more
      than the mean is rejected.
    """
    start_time = time.perf_counter()
    recipe = recipe or Recipe.preset(preset, seed=seed)
    partitions = _partition_data(as_paths(data), drones, skew, seed) if shares is None else shares
    _validate_drone_count(len(partitions))
    recipe = fill_tile_size(recipe, [*chain(*partitions)])
    if Path(out).is_dir():
        raise InputError(
            f"{out} is a directory: give the model's file name, such as {Path(out) / 'fleet.model'}",
            code="model_output_is_directory",
        )
    strategies = None
    if strategy is not None:  # Otherwise Flower is imported later, in parallel with the drones' imports.
        from skymend_server.rounds.strategies import resolve_strategies

        strategies = resolve_strategies(strategy, len(partitions))
    settings = {
        "patience_s": 0,
        "give_up_s": 5,
        "answer_timeout_s": 86400,
        "epsilon_per_run": epsilon,
        "epsilon_budget": 2 * epsilon + 1,
    }
    with (
        atomic_path(Path(out)) as temporary_path,
        tempfile.TemporaryDirectory(prefix="skymend-") as directory,
        LoopbackFleet(Path(directory), partitions, recipe, progress, **settings) as fleet,
    ):
        try:
            fleet.server.run_training(strategies=strategies)
        except FleetError as error:
            if error.code != "batch_no_label_admitted":
                raise
            raise InputError(
                f"too few images to train on: give {MIN_SAMPLE_COUNT} or more per label", code="training_too_few_images"
            ) from error
        registry = fleet.server.home.registry
        record = registry.get_record(0)
        model_bytes = registry.get_model_path(record.version).read_bytes()
        model = Model.from_bytes(model_bytes)
        if not epsilon:  # Types are learned from the pooled labels, which no privacy guarantee would cover.
            model = learn_damage_types(model, chain(*partitions), progress)
        temporary_path.write_bytes(model.to_bytes() if model.damage_types else model_bytes)
        grid = fleet.server.grid
        bytes_per_drone = max((grid.received_bytes + grid.sent_bytes).values())
    duration_s = time.perf_counter() - start_time
    return Simulation(model, len(partitions), record.rounds, duration_s, bytes_per_drone)


def prepare_fleet(
    data: PathsLike,
    out: str | Path,
    *,
    drones: int | None = None,
    skew: float | None = None,
    seed: int = 0,
    recipe: Recipe | None = None,
    address: str = "127.0.0.1:7443",
) -> list[Path]:
    """Create `out/server` and its enrolled drones without training, and return the drones' directories.

    They can be run by hand or on Flower's runtimes, with the server at `address`. The other parameters are as in
    `simulate`.
    """
    from skymend.simulation.enrolment import create_server_home, enrol_drones
    from skymend_server.service import Server

    recipe = recipe or Recipe.preset("fast", seed=seed)
    partitions = _partition_data(as_paths(data), drones, skew, seed)
    recipe = fill_tile_size(recipe, [*chain(*partitions)])
    if (Path(out) / "server").exists() or (Path(out) / "drones").exists():
        raise InputError(
            f"{out} already holds a fleet: give another directory with --out", code="simulation_fleet_exists"
        )
    recipe = select_available_recipe(recipe)
    backbone = load_backbone(recipe)
    home = create_server_home(Path(out), partitions, recipe, address=address, settle_s=120)
    with Server(home):
        return [drone.directory for drone in enrol_drones(home, partitions, backbone, seed)]


def _validate_drone_count(drone_count: int) -> None:
    if not MIN_COHORT_SIZE <= drone_count <= MAX_COHORT_SIZE:
        raise InputError(
            f"secure aggregation needs {MIN_COHORT_SIZE} to {MAX_COHORT_SIZE} drones, got {drone_count}: "
            "give one directory per drone, or pool the images with --drones 4",
            code="simulation_invalid_drone_count",
        )


def _partition_data(
    directories: list[Path], drone_count: int | None, skew: float | None, seed: int
) -> list[list[Example]]:
    """Return each drone's examples: one directory per drone, unless `drone_count` or `skew` is given."""
    _validate_drone_count(len(directories) if drone_count is None else drone_count)
    if drone_count is not None or skew is not None:
        partitions = partition_dirichlet(
            scan(directories), drone_count or len(directories), DEFAULT_SKEW if skew is None else skew, seed
        )
    else:
        partitions = [scan([directory]) for directory in directories]
        for directory, partition in zip(directories, partitions, strict=True):
            if len(partition) < MIN_SAMPLE_COUNT:
                raise InputError(
                    f"a drone needs at least {MIN_SAMPLE_COUNT} images, got {len(partition)} in {directory}: "
                    "add images, or pool the directories with --drones",
                    code="simulation_drone_too_few_images",
                )
    check_conditions([*chain(*partitions)])
    return partitions
