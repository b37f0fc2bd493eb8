"""The ServerApp and real drones with images, on a grid in memory: docking, dropping, deleting and resuming."""

import itertools
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from skymend.simulation.enrolment import create_server_home, enrol_drones
from skymend_client.federation.dataset_index import write_examples
from skymend_client.federation.local_dataset import LocalDataset
from skymend_client.imaging.images import read_image
from skymend_client.inference.cell_embedder import CellEmbedder
from skymend_client.training.client import LocalClient
from skymend_client.training.dataset import scan
from skymend_client.training.local_federation import LocalFederation
from skymend_common.model.backbone import load_backbone
from skymend_common.model.limits import MIN_SAMPLE_COUNT
from skymend_common.model.model import Model
from skymend_common.training.schedule import train_model
from skymend_common.training.steps import Step
from skymend_common.transport.flower import create_context
from skymend_server.rounds import delivery
from skymend_server.rounds.app import make_server_app
from skymend_server.rounds.status import ShutdownRequested, TrainingStatus, WaitingError
from skymend_server.service import Server
from tests.support.errors import raises_error
from tests.support.memory_grid import MemoryGrid
from tests.support.stub_backbone import write_scenes


class TrainingFleet:
    """Drones without consent to rare labels, one per partition. Each `run_server` is a newly started server."""

    def __init__(self, directory, partitions, recipe, **settings):
        self.home = create_server_home(directory, partitions, recipe, **settings)
        with Server(self.home):
            homes = list(enrol_drones(self.home, partitions, load_backbone(recipe), seed=0))
        self.drones = {home.settings.name: home for home in homes}
        self.names = list(self.drones)
        self.grid = MemoryGrid(self.drones, LocalDataset)
        self.update_drones(share_rare_labels=False)

    def update_drones(self, **settings):
        for home in self.drones.values():
            home.update_settings(**settings)

    def set_partitions(self, partitions):
        for home, examples in zip(self.drones.values(), partitions, strict=True):
            write_examples(home.directory / "pictures.json", examples)

    def run_server(self, requested=False):
        context = create_context(home=str(self.home.directory), requested=requested)
        make_server_app(TrainingStatus())(self.grid, context)

    def load_model(self, version):
        return self.home.registry.load_model(version)

    def count_uploads(self, name):
        return sum(message["kind"] == "upload" for message in self.drones[name].ledger.list_messages())


@pytest.fixture
def examples(town_data):
    return sorted(scan([town_data]), key=lambda example: (str(example.label), example.path))


@pytest.fixture
def make_training_fleet(tmp_path, surface_recipe):
    def create_fleet(examples, recipe=surface_recipe, **settings):
        settings = {"patience_s": 0, "settle_s": 0} | settings
        fleet = TrainingFleet(tmp_path / "fleet", split_evenly(examples), recipe, **settings)
        fleet.grid.start_drones(*fleet.names)
        return fleet

    return create_fleet


def split_evenly(examples):
    return [examples[index::3] for index in range(3)]


def assert_same_heads(actual, expected):
    np.testing.assert_equal(actual.head.get_state(), expected.head.get_state())
    np.testing.assert_equal(vars(actual.surface_head.network), vars(expected.surface_head.network))


def test_drones_that_are_never_online_together_get_model(examples, surface_recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "hardlink_to", lambda path, target: None)  # The drones start without the backbone.
    fleet = TrainingFleet(tmp_path / "fleet", split_evenly(examples), surface_recipe, settle_s=0)
    for name in itertools.islice(itertools.cycle(fleet.names), 13):
        assert not fleet.home.registry.list_records()
        fleet.grid.stop_drones(*fleet.names)
        fleet.grid.start_drones(name)
        with suppress(WaitingError):
            fleet.run_server()
    assert Model.load(fleet.drones[name].model_file).surface_head.objects == ("lawn", "other", "road", "roof")
    with raises_error("batch_not_whole", "batch 1", "drone-2, drone-3", error_type=WaitingError):
        fleet.run_server()

    fleet.grid.start_drones(*fleet.names)
    fleet.run_server()
    assert [record.cohort for record in fleet.home.registry.list_records()] == [fleet.names, []]
    with raises_error("batch_too_few_drones", "0 of the 3", error_type=WaitingError):
        fleet.run_server()


def test_dropping_batch_or_deleting_images_gives_same_model(make_training_fleet, town_data, tmp_path):
    directory = shutil.copytree(town_data, tmp_path / "data")
    examples = sorted(scan([directory]), key=lambda example: (str(example.label), example.path))
    first_examples = [example for index, example in enumerate(examples) if index % 40 < 20]
    fleet = make_training_fleet(first_examples)
    fleet.run_server()

    for example in first_examples:
        example.path.unlink()
    fleet.set_partitions(split_evenly(examples))
    fleet.grid.start_drones(*fleet.names)
    fleet.run_server()
    assert fleet.home.registry.get_record(2).batches == [1, 2]
    assert sum(fleet.load_model(2).metrics["pictures"].values()) > sum(fleet.load_model(1).metrics["pictures"].values())

    fleet.home.batches.set_state(2, "dropped")
    fleet.run_server()
    assert_same_heads(fleet.load_model(3), fleet.load_model(1))
    assert len(list((fleet.drones["drone-1"].directory / "batches").iterdir())) == 1


def test_interrupted_run_resumes_without_repeating_aggregations(make_training_fleet, examples):
    fleet = make_training_fleet(examples)

    def stop_server(name, phase):
        if phase == "keys" and fleet.count_uploads(name) == 4:
            raise ShutdownRequested

    fleet.grid.before_message = stop_server
    with pytest.raises(ShutdownRequested):
        fleet.run_server()
    fleet.grid.before_message = lambda name, phase: None
    fleet.grid.start_drones(*fleet.names)
    fleet.run_server()
    assert fleet.count_uploads("drone-1") == fleet.home.registry.get_record(1).rounds

    def stop_drone(name, phase):
        if (name, phase) == ("drone-3", "upload") and fleet.count_uploads(name) == upload_count + 3:
            fleet.grid.stop_drones(name)

    upload_count = fleet.count_uploads("drone-1")
    fleet.grid.before_message = stop_drone
    with raises_error("batch_not_whole", "drone-3", error_type=WaitingError):
        fleet.run_server(requested=True)
    fleet.grid.before_message = lambda name, phase: None
    fleet.grid.start_drones("drone-3")
    fleet.run_server()
    assert fleet.count_uploads("drone-3") == 2 * upload_count - 1
    assert_same_heads(fleet.load_model(2), fleet.load_model(1))


def test_drone_lost_in_first_run_leaves_model_of_sealed_totals(make_training_fleet, examples):
    fleet = make_training_fleet(examples)
    fleet.grid.before_message = lambda *event: event == ("drone-3", "keys") and fleet.grid.stop_drones("drone-3")
    with raises_error("batch_not_whole", "drone-3", error_type=WaitingError):
        fleet.run_server()
    assert [home.settings.model for home in fleet.drones.values()] == [1, 1, 0]


def test_batch_renews_totals_after_private_run_and_new_recipe(make_training_fleet, examples):
    fleet = make_training_fleet(examples, epsilon_per_run=100, epsilon_budget=300)
    with raises_error("privacy_run_not_requested", error_type=WaitingError):
        fleet.run_server()
    for _ in range(2):  # The second run also scores its parent.
        fleet.run_server(requested=True)
    assert (fleet.home.batches.get_batch(1).sample_counts, fleet.home.batches.load_totals(1)) == ({}, None)

    settings_path = fleet.home.directory / "server.toml"
    for version, (old, new) in enumerate(
        [("per_run = 100.0", "per_run = 0"), ("components = 8", "components = 16")], 3
    ):
        settings_path.write_text(settings_path.read_text().replace(old, new, 1))
        fleet.run_server(requested=True)
        assert fleet.load_model(version).metrics["pictures"] == fleet.home.batches.get_batch(1).sample_counts
    actions = [event["action"] for event in fleet.home.audit.list_latest_events(99)]
    assert (actions.count("sealed batch"), actions.count("renewed the totals of batch")) == (1, 2)


def test_fleet_with_scenes_matches_local_federation(
    make_training_fleet, examples, surface_recipe, tmp_path, monkeypatch
):
    backbone = load_backbone(surface_recipe)
    monkeypatch.setattr(delivery, "_MAX_BACKBONE_BYTES_IN_FLIGHT", 2 * len(backbone.to_bytes()))
    monkeypatch.setattr(Path, "hardlink_to", lambda path, target: None)
    scenes = scan([write_scenes(tmp_path / "scenes", 36)])
    paths = sorted({example.path for example in scenes})
    partitions = [
        [*(replace(image, mask=None) for image in images), *(region for region in scenes if region.path in own_paths)]
        for images, own_paths in zip(split_evenly(examples), split_evenly(paths), strict=True)
    ]
    fleet = make_training_fleet(examples)
    fleet.set_partitions(partitions)
    fleet.run_server()
    actual = fleet.load_model(1)
    assert Step.CELL_GRADIENT in {message["step"] for message in fleet.drones["drone-1"].ledger.list_messages()}

    federation = LocalFederation([LocalClient(examples, backbone, 1) for examples in partitions], MIN_SAMPLE_COUNT)
    expected = train_model(federation, backbone, surface_recipe, fleet.home.settings.objects)
    assert actual.metrics["pictures"] == expected.metrics["pictures"]
    features = CellEmbedder(backbone).embed_image(read_image(paths[0]))
    np.testing.assert_allclose(
        actual.surface_head.classify_cells(features), expected.surface_head.classify_cells(features), atol=0.02
    )
