"""Every total that is unmasked covers whole batches, whatever the drones and the server go through.

Each stub image's feature is a one-hot vector, so a total lists its images, and the span of all totals is exactly what
subtracting them can reveal. SKYMEND_HISTORY_COUNT sets the number of random histories.
"""

import errno
import os
import random
import shutil
from contextlib import suppress
from itertools import combinations

import numpy as np
import pytest

from skymend_common.stubs.sums_pb2 import RunConfig
from skymend_common.training.exchange import Request
from skymend_common.transport import queries
from skymend_server.rounds.aggregation import AggregationJob, AggregationRunner, BatchUnavailableError
from skymend_server.rounds.cohort import Cohort
from skymend_server.rounds.sealer import Sealer
from skymend_server.rounds.sealing import SEALING_PHASES
from skymend_server.rounds.status import TrainingStatus
from tests.support.errors import raises_error
from tests.support.memory_grid import MemoryGrid
from tests.support.stub_dataset import FEATURE_COUNT, write_stub_images
from tests.support.stub_fleet import build_sealing_config

LABELS = ("roof", "road", "road/damaged")


class ServerKilled(BaseException):
    pass


class ObservedFleet:
    """A stub fleet, with every vector that its server has unmasked. Each call uses a newly started server."""

    def __init__(self, fleet, unmasked_vectors):
        self.home = fleet.home
        self.names = fleet.names
        self.drones = fleet.drones
        self.grid = MemoryGrid(fleet.drones)
        self.unmasked_vectors = unmasked_vectors
        self.owners = [name for name in fleet.names for _ in range(10)]
        """The drone of each image ID. Each drone starts with ten images of roofs."""

    def add_images(self, name, label, image_count):
        write_stub_images(self.drones[name], label, range(len(self.owners), len(self.owners) + image_count))
        self.owners += [name] * image_count
        assert len(self.owners) <= FEATURE_COUNT

    def list_image_paths(self, name):
        return sorted(self.drones[name].settings.pictures[0].rglob("*.jpg"))

    def create_cohort(self):
        return Cohort(self.grid, self.home, TrainingStatus())

    def advance_sealings(self):
        sealer = Sealer(self.create_cohort(), build_sealing_config(), None)
        sealer.advance_sealings()
        return sealer

    def aggregate_batch(self, batch):
        query, _ = queries.encode_query(Request("round", {"labels": list(LABELS)}), RunConfig())
        return AggregationRunner(self.create_cohort()).run_job(AggregationJob(batch, query))

    def run_round(self):
        for batch in self.home.batches.list_batches():
            with suppress(BatchUnavailableError):
                self.aggregate_batch(batch)

    def assert_no_drone_is_exposed(self):
        """No combination of totals is nonzero only on the images of one or two drones, let alone on one image."""
        totals = np.unique(np.array([np.zeros(FEATURE_COUNT), *self.unmasked_vectors]), axis=0)[:, : len(self.owners)]
        rank = np.linalg.matrix_rank(totals)
        for pair in combinations(self.names, 2):
            assert np.linalg.matrix_rank(totals[:, ~np.isin(self.owners, pair)]) == rank, pair

    def assert_each_image_counts_once(self):
        """The server's totals hold exactly the images that the drones have sealed, and no image stays reserved."""
        counts = np.zeros(FEATURE_COUNT)
        for batch in self.home.batches.list_batches():
            features = self.home.batches.load_totals(batch.batch_id)["pooled"].arrays["features"]
            np.testing.assert_array_equal(self.aggregate_batch(batch)["pooled"].arrays["features"], features)
            counts += features
        assert counts.max() == 1
        for name, drone in self.drones.items():
            batches = drone.ledger.batches.list_batches()
            assert all(batch.drones for batch in batches)
            assert (
                sum(batch.sample_count for batch in batches)
                == counts[: len(self.owners)][np.equal(self.owners, name)].sum()
            )


@pytest.fixture
def make_observed_fleet(make_fleet, monkeypatch):
    unmasked_vectors = []
    unflatten_blocks = queries.unflatten_blocks

    def record_blocks(segments, layout):
        blocks = unflatten_blocks(segments, layout)
        unmasked_vectors.extend(block.arrays["features"] for block in blocks.values() if "features" in block.arrays)
        return blocks

    monkeypatch.setattr(queries, "unflatten_blocks", record_blocks)

    def create_fleet(drone_count, **settings):
        fleet = ObservedFleet(make_fleet(drone_count, start=False, settle_s=0, **settings), unmasked_vectors)
        fleet.grid.start_drones(*fleet.names)
        return fleet

    return create_fleet


@pytest.mark.parametrize("seed", range(int(os.environ.get("SKYMEND_HISTORY_COUNT", 4))))
def test_random_history_exposes_no_drone_and_counts_each_image_once(make_observed_fleet, seed):
    rng = random.Random(seed)
    fleet = make_observed_fleet(6, batch_drones=rng.choice([3, 16]))
    grid = fleet.grid
    grid.stop_drones(*fleet.names[4:])  # They join later.

    def inject_fault(name, phase):
        if rng.random() < 0.012:
            grid.stop_drones(name)
        elif rng.random() < 0.01:
            grid.start_drones(name)
        elif rng.random() < 0.004:
            raise ServerKilled
        elif rng.random() < 0.01 and (paths := fleet.list_image_paths(name)):
            rng.choice(paths).unlink()

    grid.before_message = grid.after_reply = inject_fault
    for _ in range(12):
        label = rng.choice(LABELS)
        for name in rng.sample(fleet.names, rng.randint(1, 5)):
            fleet.add_images(name, label, rng.randint(1, 9))
        relabelled_path = rng.choice(fleet.list_image_paths(name := rng.choice(fleet.names)))
        relabelled_path.unlink()
        write_stub_images(fleet.drones[name], rng.choice(LABELS), [int(relabelled_path.stem)])
        grid.start_drones(*rng.sample(fleet.names, 3))
        with suppress(ServerKilled):
            fleet.advance_sealings()
            if rng.random() < 0.4:
                fleet.run_round()
        fleet.assert_no_drone_is_exposed()

    grid.before_message = grid.after_reply = lambda name, phase: None
    grid.start_drones(*fleet.names)
    fleet.advance_sealings()
    assert not fleet.home.sealings.list_sealings()
    assert len(fleet.home.batches.list_batches()) >= 3
    fleet.assert_each_image_counts_once()
    fleet.assert_no_drone_is_exposed()


def test_lost_or_absent_drone_is_not_exposed(make_observed_fleet):
    fleet = make_observed_fleet(4)
    fleet.advance_sealings()
    [first] = fleet.home.batches.list_batches()
    fleet.grid.before_message = lambda name, phase: (name, phase) == ("d003", "upload") and fleet.grid.stop_drones(name)
    with raises_error("batch_not_whole", "batch 1", "d003", error_type=BatchUnavailableError):
        fleet.aggregate_batch(first)
    for name in fleet.names[:3]:
        fleet.add_images(name, "roof", 4)
    fleet.advance_sealings()
    fleet.run_round()
    assert [(len(batch.drones), batch.sample_counts) for batch in fleet.home.batches.list_batches()] == [
        (4, {"roof": 40}),
        (3, {"roof": 12}),
    ]
    fleet.assert_no_drone_is_exposed()


def test_labels_of_single_drones_wait_for_holders_or_consent(make_observed_fleet):
    fleet = make_observed_fleet(3)
    fleet.advance_sealings()
    for name, label in zip(fleet.names, LABELS, strict=True):
        fleet.add_images(name, label, 20)
    assert fleet.advance_sealings().get_idle_error().code == "batch_no_label_admitted"
    message_count = len(fleet.drones["d000"].ledger.list_messages())
    fleet.advance_sealings()  # The same offers are not tried again.
    assert {message["kind"] for message in fleet.drones["d000"].ledger.list_messages()[message_count:]} == {"offer"}

    for name in ("d000", "d002"):
        fleet.add_images(name, "road", 1)
    fleet.advance_sealings()
    fleet.assert_no_drone_is_exposed()

    fleet.drones["d002"].update_settings(share_rare_labels=True)
    fleet.add_images("d001", "roof", 1)
    fleet.advance_sealings()
    sample_counts = [batch.sample_counts for batch in fleet.home.batches.list_batches()]
    assert sample_counts == [{"roof": 30}, {"road": 22}, {"road/damaged": 20}]


def test_deleted_image_changes_no_total_after_restart(make_observed_fleet):
    fleet = make_observed_fleet(3)
    fleet.advance_sealings()
    fleet.list_image_paths("d000")[0].unlink()
    fleet.list_image_paths("d001")[0].write_text("999")
    fleet.grid.start_drones(*fleet.names)
    fleet.assert_each_image_counts_once()
    fleet.assert_no_drone_is_exposed()


def test_drone_with_incomplete_copies_rejects_batch(make_observed_fleet):
    fleet = make_observed_fleet(3)
    fleet.advance_sealings()
    next((fleet.drones["d000"].directory / "batches").rglob("*.jpg")).unlink()
    fleet.grid.start_drones("d000")
    with raises_error("batch_not_whole", "d000: its copies", error_type=BatchUnavailableError):
        fleet.aggregate_batch(fleet.home.batches.get_batch(1))


def test_label_that_fails_among_survivors_is_not_unmasked(make_observed_fleet, monkeypatch):
    fleet = make_observed_fleet(4)
    for name in fleet.names[1:]:
        fleet.add_images(name, "road", 10)
    with monkeypatch.context() as patch:
        copy_file = shutil.copyfile

        def copy_unless_full(source, destination):
            if "d003" in destination.parts:
                raise OSError(errno.ENOSPC, "No space left on device")
            copy_file(source, destination)

        patch.setattr(shutil, "copyfile", copy_unless_full)
        assert fleet.advance_sealings().get_pending_error().awaited_names == ["d003"]
    assert [batch.sample_counts for batch in fleet.home.batches.list_batches()] == [{"roof": 30}]
    fleet.advance_sealings()
    assert fleet.home.batches.get_batch(2).sample_counts == {"road": 30}
    fleet.assert_no_drone_is_exposed()
    fleet.assert_each_image_counts_once()


@pytest.mark.parametrize("phase", ["offer", *SEALING_PHASES, "settle"])
def test_sealing_resumes_after_both_ends_lose_a_reply(make_observed_fleet, phase):
    fleet = make_observed_fleet(3, patience_s=60)

    def kill_server(name, current_phase):
        if (name, current_phase) == ("d001", phase):
            raise ServerKilled

    fleet.grid.after_reply = kill_server
    with pytest.raises(ServerKilled):
        fleet.advance_sealings()
    fleet.grid.after_reply = lambda name, phase: None
    fleet.grid.start_drones(*fleet.names)
    fleet.advance_sealings()
    assert [batch.sample_counts for batch in fleet.home.batches.list_batches()] == [{"roof": 30}]
    assert "sealed no batch" not in {event["action"] for event in fleet.home.audit.list_latest_events(99)}
    fleet.assert_each_image_counts_once()


@pytest.mark.parametrize("phase", ["shares", "upload", "confirm"])
def test_images_are_freed_when_a_lost_drone_is_replaced(make_observed_fleet, phase):
    fleet = make_observed_fleet(4)
    fleet.grid.stop_drones("d003")
    fleet.grid.after_reply = lambda *event: event == ("d002", phase) and fleet.grid.stop_drones("d002")
    error = fleet.advance_sealings().get_pending_error()
    assert (error.code, error.awaited_names) == ("sealing_awaits_drones", ["d002"])
    fleet.grid.start_drones("d003")
    fleet.advance_sealings()
    assert [batch.drones for batch in fleet.home.batches.list_batches()] == [["d000", "d001", "d003"]]
    fleet.grid.start_drones("d002")
    fleet.advance_sealings()
    fleet.assert_each_image_counts_once()
