"""Promotion and quarantine, on batches whose totals are computed from generated images in this process."""

from dataclasses import replace
from functools import cache

import pytest

from skymend_client.training.client import LocalClient
from skymend_client.training.dataset import scan
from skymend_client.training.local_federation import LocalFederation
from skymend_common.model.backbone import load_backbone
from skymend_common.model.mask_network import MaskDecoder
from skymend_common.model.recipe import MaskRecipe
from skymend_common.training.schedule import train_from_batches
from skymend_common.training.sealing import build_sealing_request
from skymend_server.rounds.promotion import RunSummary, register_model, restore_baseline
from skymend_server.rounds.quarantine import accept_batch, quarantine_contradicting_batches
from skymend_server.state.home import ServerHome
from skymend_server.state.settings import ServerSettings
from tests.support.errors import raises_error
from tests.support.service_fleet import RECIPE

DRONES = ["a", "b", "c"]
DECODER = MaskDecoder(b"network", {"format": 1, "objects": ["roof"]})


@cache
def compute_totals(town_data, name):
    examples = scan([town_data])
    roofs = [example for example in examples if example.object == "roof"]
    examples = {
        "first": roofs[::2],
        "second": roofs[1::2],
        "flipped": [replace(example, damaged=not example.damaged) for example in roofs[1::2]],
        "unassessed": [replace(example, damaged=None) for example in roofs[1::2]],
        "roads": [example for example in examples if example.object == "road"][::2],
    }[name]
    labels = sorted({example.label for example in examples}, key=str)
    federation = LocalFederation([LocalClient(examples, load_backbone(RECIPE))])
    return federation.aggregate_sums(build_sealing_request(RECIPE, labels, 1))


@cache
def train_on_totals(town_data, *names):
    return train_from_batches([compute_totals(town_data, name) for name in names], load_backbone(RECIPE), RECIPE)


class FleetState:
    """A server's home, to which a test adds batches and models by the names in `compute_totals`."""

    def __init__(self, directory, town_data):
        settings = ServerSettings(address="127.0.0.1:0", listen="127.0.0.1:0")
        self.home = ServerHome.create(directory / "server", settings, directory / "enrolment.key")
        self._town_data = town_data

    def seal_batches(self, *names):
        for name in names:
            self.home.batches.add_batch(
                name, DRONES, {}, RECIPE.held_out, False, "key", compute_totals(self._town_data, name)
            )

    def register_model(self, *names, cohort=DRONES, batch_ids=None, **changes):
        """Register the model of the batches `names` as that of `batch_ids`, by default all active batches."""
        batch_ids = batch_ids or [batch.batch_id for batch in self.home.batches.list_batches("active")]
        model = replace(train_on_totals(self._town_data, *names), **changes)
        return register_model(
            self.home, model, RunSummary(batch_ids, cohort, 1, 0), lambda _: {"balanced_accuracy": None}
        )


@pytest.fixture
def fleet(tmp_path, town_data):
    """A fleet whose model 1 was trained on batch 1."""
    fleet = FleetState(tmp_path, town_data)
    fleet.seal_batches("first")
    assert fleet.register_model("first").promoted
    return fleet


def assert_held_back(record, *phrases):
    assert not record.promoted
    assert all(phrase in record.note for phrase in phrases), record.note


def test_second_shift_without_conditions_keeps_verdict(fleet):
    fleet.seal_batches("unassessed")
    assert_held_back(fleet.register_model("unassessed"), "damage verdict of roof")
    assert_held_back(fleet.register_model("first", batch_ids=[2]), "lacks batch 1")
    record = fleet.register_model("first", "unassessed")
    assert (record.promoted, record.batches) == (True, [1, 2])


def test_model_without_object_is_held_back(fleet):
    fleet.seal_batches("roads")
    assert fleet.register_model("first", "roads").promoted
    assert_held_back(fleet.register_model("roads"), "object roof")


def test_decoder_is_inherited_or_model_is_held_back(fleet):
    recipe = RECIPE.model_copy(update={"masks": MaskRecipe()})
    assert fleet.register_model("first", recipe=recipe, masks=DECODER).promoted
    assert_held_back(fleet.register_model("first"), "mask decoder of roof")
    fleet.seal_batches("second")
    record = fleet.register_model("first", "second", recipe=recipe, cohort=[])
    assert record.promoted
    assert fleet.home.registry.load_model(record.version).masks == DECODER


def test_model_answers_to_offline_batch(fleet):
    fleet.seal_batches("flipped")
    assert_held_back(fleet.register_model("flipped", cohort=[]), "on batch 1")
    assert fleet.home.registry.get_current_version() == 1


def test_contradicting_batch_is_quarantined_until_accepted(fleet):
    fleet.seal_batches("flipped", "roads", "second")
    assert quarantine_contradicting_batches(fleet.home, [1, 2, 3, 4]) == [1, 3, 4]
    assert [batch.batch_id for batch in fleet.home.batches.list_batches("quarantined")] == [2]
    accept_batch(fleet.home, 2)
    assert quarantine_contradicting_batches(fleet.home, [1, 2]) == [1, 2]
    fleet.home.batches.set_state(2, "dropped")
    with raises_error("batch_dropped", 2):
        accept_batch(fleet.home, 2)


def test_rollback_holds_until_batches_change(fleet):
    fleet.seal_batches("second")
    assert fleet.register_model("first", "second").promoted
    fleet.home.registry.roll_back(1, [1, 2])
    assert_held_back(fleet.register_model("first", "second"), "rolled back", "model 1")
    fleet.seal_batches("roads")
    assert fleet.register_model("first", "second", "roads").promoted


def test_rollback_during_registration_is_not_overwritten(fleet, monkeypatch):
    fleet.seal_batches("second")
    fleet.register_model("first", "second")
    registry = fleet.home.registry
    monkeypatch.setattr(registry, "get_next_version", lambda: registry.roll_back(1) or 3)
    assert_held_back(fleet.register_model("first", "second"), "rolled back")
    assert registry.get_current_version() == 1


def test_dropping_batch_restores_model_that_never_had_it(fleet):
    fleet.seal_batches("roads")
    assert fleet.register_model("first", "roads").promoted
    fleet.home.batches.set_state(2, "dropped")
    restore_baseline(fleet.home)
    assert fleet.home.registry.get_current_version() == 1
    assert_held_back(fleet.register_model("first", cohort=[]), "more drones online")


def test_model_without_dropped_batch_may_lose_its_object(fleet):
    fleet.seal_batches("roads", "second")
    assert fleet.register_model("first", "roads", "second").promoted
    fleet.home.batches.set_state(2, "dropped")
    restore_baseline(fleet.home)
    assert fleet.home.registry.get_current_version() == 2
    record = fleet.register_model("first", "second")
    assert (record.promoted, record.batches) == (True, [1, 3])


def test_model_is_held_back_if_current_file_is_missing(fleet):
    fleet.home.registry.get_model_path(1).unlink()
    assert_held_back(fleet.register_model("first"), "model 1 is missing")
