"""Rollback, cancellation and quarantine on a serving server with real drones."""

import json
import threading
from dataclasses import replace

import pytest

from skymend.api.server import train_fleet
from skymend_client.federation.responder import Responder
from skymend_client.training.dataset import scan
from skymend_common.model.model import Model
from skymend_common.utils.errors import InputError
from tests.support.errors import raises_error
from tests.support.fleet_checks import wait_until
from tests.support.service_fleet import ServiceFleet

NAMES = ("north-1", "north-2", "north-3")


class StallingDrone:
    """Between `stall_run` and `release_run`, the drone `name` blocks in the first message of a round."""

    def __init__(self, name, monkeypatch):
        self._release_event = threading.Event()
        self._release_event.set()
        self._blocked_event = threading.Event()
        handle_message = Responder.handle_message

        def handle_after_release(responder, message, state):
            if message.metadata.message_type == "train.keys" and responder._home.settings.name == name:
                self._blocked_event.set()
                self._release_event.wait()
            return handle_message(responder, message, state)

        monkeypatch.setattr(Responder, "handle_message", handle_after_release)

    def stall_run(self, operator):
        """Request a run, and return once it waits for this drone."""
        self._release_event.clear()
        self._blocked_event.clear()
        operator.train()
        wait_until(self._blocked_event.is_set)

    def release_run(self):
        self._release_event.set()


@pytest.fixture
def roofs(town_data):
    return [example for example in scan([town_data]) if example.object == "roof"]


@pytest.fixture
def fleet(tmp_path, roofs):
    """A fleet with default settings, whose drones have model 1, from half of `roofs`."""
    with ServiceFleet(tmp_path) as fleet:
        fleet.start_drones({name: roofs[2 * index :: 6] for index, name in enumerate(NAMES)})
        wait_until(lambda: fleet.get_installed_versions() == {1})
        yield fleet


def add_batch(fleet, examples):
    for index, name in enumerate(NAMES):
        fleet.set_examples(name, examples[index::3])


def wait_for_idle_fleet(operator):
    wait_until(lambda: "0 of the 3 required drones have new images" in operator.status()["training"]["reason"])


def test_rollback_during_stalled_run_reaches_drones_and_holds(fleet, roofs, monkeypatch, request, skymend):
    operator = fleet.operator
    add_batch(fleet, roofs[1::2])
    wait_until(lambda: fleet.get_installed_versions() == {2})
    wait_for_idle_fleet(operator)
    drone = StallingDrone("north-3", monkeypatch)
    request.addfinalizer(drone.release_run)
    drone.stall_run(operator)
    assert operator.status()["training"]["cancellable"]

    # The run would wait `answer_timeout_s`, and the stalled drone does not reply until this test releases it.
    assert operator.rollback() == 1
    wait_until(lambda: fleet.get_installed_versions() == {1})
    assert Model.load(fleet.drones["north-3"].model_file).lineage["version"] == 1
    wait_until(lambda: operator.status()["training"]["state"] == "waiting")
    assert not operator.status()["training"]["cancellable"]
    wait_until(lambda: fleet.get_drone_status("north-3")["state"] == "resting")

    drone.release_run()
    wait_for_idle_fleet(operator)
    assert len(operator.models()) == 2
    retrained = train_fleet(operator)
    assert (retrained["batches"], retrained["promoted"], operator.status()["current_model"]) == ([1, 2], False, 1)

    wait_for_idle_fleet(operator)
    drone.stall_run(operator)
    process = skymend("server", "cancel", "--json", "--home", fleet.home.directory)
    assert json.loads(process.stdout) == {"cancelled": operator.status()["training"]["run"]}
    drone.release_run()
    wait_for_idle_fleet(operator)
    assert len(operator.models()) == 3
    assert [event["action"] for event in operator.audit(999)].count("cancelled run") == 2

    fleet.home.registry.get_model_path(2).unlink()
    with raises_error("registry_file_missing", "2.model", error_type=InputError):
        operator.rollback(2)
    with raises_error("registry_file_missing", "2.model", error_type=InputError):
        operator.export(fleet.home.directory / "export.model", 2)
    assert [model["file_missing"] for model in operator.models()] == [False, True, False]
    assert (operator.status()["current_model"], fleet.get_installed_versions()) == (1, {1})


def test_flipped_batch_is_quarantined_and_dropped(fleet, roofs):
    operator = fleet.operator
    add_batch(fleet, [replace(example, damaged=not example.damaged) for example in roofs[1::2]])
    wait_until(lambda: "quarantined" in operator.status()["training"]["reason"])
    assert operator.status()["quarantined_batches"] == [2]
    summaries = [(batch["state"], batch["in_current_model"], batch["drones"]) for batch in operator.list_batches()]
    assert summaries == [("quarantined", False, list(NAMES)), ("active", True, list(NAMES))]
    assert operator.drop_batch(2)["state"] == "dropped"
    wait_for_idle_fleet(operator)
    assert (len(operator.models()), fleet.get_installed_versions()) == (1, {1})
