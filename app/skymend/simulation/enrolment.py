"""Create the home directories of a server and its enrolled drones on one computer."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from skymend_client.drone.enrolment import join_fleet
from skymend_client.federation.dataset_index import write_examples
from skymend_client.state.home import DroneHome
from skymend_client.training.dataset import Example
from skymend_client.utils.parallel import get_cpu_count
from skymend_common.model.backbone import Backbone
from skymend_common.model.recipe import Recipe
from skymend_common.secure_aggregation.cohort_sizes import MAX_COHORT_SIZE
from skymend_common.utils.atomic import write_atomic
from skymend_server.operator.enrolment import create_invitation
from skymend_server.state.home import ServerHome, get_default_enrolment_key_path
from skymend_server.state.settings import validate_settings

Partitions = Sequence[Sequence[Example]]


def create_server_home(directory: Path, partitions: Partitions, recipe: Recipe, /, **settings: Any) -> ServerHome:
    """Create `directory/server`. `settings` are those of `server.toml`; the default is a free port on loopback."""
    address = settings.get("address", "127.0.0.1:0")
    defaults = {
        "address": address,
        "listen": address,
        "metrics_listen": "",
        "batch_drones": MAX_COHORT_SIZE,
        "objects": sorted({example.object for partition in partitions for example in partition}),
        "preset": recipe.name,
        "recipe": recipe.model_dump(mode="json", exclude={"name"}, exclude_none=True),
    }
    server_settings = validate_settings(defaults | settings, "the simulation")
    return ServerHome.create(
        directory / "server", server_settings, get_default_enrolment_key_path(directory / "server")
    )


def enrol_drones(server: ServerHome, partitions: Partitions, backbone: Backbone, seed: int) -> Iterator[DroneHome]:
    """Enrol one drone per partition with the listening `server`.

    A drone gets twice its proportion of the CPUs, and two at least, so that none idles once other drones have finished.
    Each consents to labels that few drones hold, since one person has all of the images.
    """
    cpu_count = get_cpu_count()
    directory = server.directory.resolve().parent / "drones"
    image_count = sum(map(len, partitions))
    write_atomic(backbone_path := directory / "backbone.zip", backbone.to_bytes())
    for drone_number, partition in enumerate(partitions, 1):
        drone = DroneHome(directory / f"drone-{drone_number:0{len(str(len(partitions)))}}")
        join_fleet(
            drone,
            create_invitation(
                server, get_default_enrolment_key_path(server.directory), drone.directory.name, 1, backbone.digest
            ),
        )
        write_examples(index_path := drone.directory / "pictures.json", partition)
        drone.backbone_file.hardlink_to(backbone_path)
        thread_count = min(cpu_count, max(2, round(2 * cpu_count * len(partition) / image_count)))
        drone.update_settings(
            pictures=[index_path],
            threads=thread_count,
            memory_mb=1 << 20,
            allow_cnn=True,
            share_rare_labels=True,
            seed=seed,
        )
        yield drone
    backbone_path.unlink()
