"""Directories in the first format still open, newer formats are rejected, and a full disk loses no record."""

import shutil
import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from skymend.api.drone import Drone
from skymend_client.federation.dataset_index import write_examples
from skymend_client.federation.image_copies import ImageCopies
from skymend_client.federation.local_dataset import LocalDataset
from skymend_client.state.home import DroneHome
from skymend_client.training.dataset import scan
from skymend_common.identity.invitation import parse_invitation
from skymend_common.model.backbone import load_backbone
from skymend_common.utils.errors import InputError, SetupError
from skymend_server.rounds.status import WaitingError
from skymend_server.state.home import ServerHome
from tests.support.errors import raises_error
from tests.support.fleet_checks import assert_exact_sum, wait_until


@pytest.fixture
def samples(tmp_path):
    """A copy of the stored samples, with each SQL dump restored as a database."""
    directory = shutil.copytree(Path(__file__).with_name("samples"), tmp_path / "samples")
    for dump_path in directory.rglob("*.sql"):
        with closing(sqlite3.connect(dump_path.with_suffix(".sqlite"))) as database:
            database.executescript(dump_path.read_text())
    return directory


def test_first_format_opens(samples):
    server = ServerHome(samples / "server")
    assert server.settings.address == "fleet.example.org:7443"
    assert server.members.get_active_fingerprints().keys() == {"north-1"}
    assert server.registry.get_record(0).cohort == server.runs.get_last_ended_run().cohort == ["north-1"]
    assert (server.runs.get_unfinished_run(), server.batches.list_batches()) == (None, [])
    assert DroneHome(samples / "drone").settings.name == "north-1"
    assert Drone(samples / "drone").sent()[0]["what"] == "join"
    assert parse_invitation((samples / "north-1.invitation").read_text()).address == server.settings.address


@pytest.mark.parametrize(("directory_name", "has_surface_head"), [("server", False), ("server-2", True)])
def test_settings_format_selects_surface_default(samples, directory_name, has_surface_head):
    assert bool(ServerHome(samples / directory_name).settings.build_recipe().surfaces.rounds) == has_surface_head


@pytest.mark.parametrize("directory_name", ["ledger-1", "ledger-2"])
def test_ledger_versions_preserve_releases(samples, directory_name):
    for _ in range(2):  # The first iteration may migrate the ledger.
        ledger = DroneHome(samples / directory_name).ledger
        assert ledger.list_messages()[0]["kind"] == "join"
        assert ledger.get_legacy_sample_ids() == {"picture"}
        assert ledger.get_last_legacy_run() == ({"picture"}, 1)


def test_stored_batch_opens_at_both_ends(samples):
    batches = ServerHome(samples / "server-2").batches
    [record] = batches.list_batches("active")
    assert (record.drones, record.sample_counts) == (["d000", "d001", "d002"], {"roof": 30})
    assert list(batches.load_totals(1)["all"].arrays["sum"]) == [3, 6]
    assert batches.load_sealing_settings(1)["client_count"] == 3
    ledger = DroneHome(samples / "ledger-3").ledger.batches
    batch = ledger.get_batch(record.key)
    assert (batch.drones, batch.labels, batch.sample_count) == (record.drones, ["roof"], 10)
    examples = ImageCopies(samples).get_examples(record.key, ledger.list_images(record.key))
    assert {example.object for example in examples.values()} == {"roof"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_accept_windows_encodings(samples, encoding):
    expected = ServerHome(samples / "server").settings, DroneHome(samples / "drone").settings
    for path in (samples / "server" / "server.toml", samples / "drone" / "drone.json"):
        path.write_text(path.read_text(), encoding, newline="\r\n")
    assert (ServerHome(samples / "server").settings, DroneHome(samples / "drone").settings) == expected


def test_join_rejects_oversized_file(tmp_path):
    with (tmp_path / "video.mp4").open("wb") as file:
        file.truncate(1 << 40)
    with raises_error("text_file_too_large", "video.mp4", error_type=InputError):
        Drone(tmp_path).join(tmp_path / "video.mp4")


def test_newer_formats_are_rejected(samples):
    with closing(sqlite3.connect(samples / "server" / "state.sqlite")) as database:
        database.execute("PRAGMA user_version = 3")
    with raises_error("database_version_too_new", error_type=SetupError):
        ServerHome(samples / "server")
    (samples / "server" / "server.toml").write_text("format = 3")
    with raises_error("server_settings_newer_format", error_type=InputError):
        ServerHome(samples / "server")
    (samples / "drone" / "drone.json").write_text('{"format": 2}')
    with raises_error("drone_settings_newer_format", error_type=InputError):
        DroneHome(samples / "drone").settings  # noqa: B018


@pytest.mark.parametrize(
    ("line", "code", "value"),
    [
        ("patience = 3", "server_settings_invalid", "patience: no such setting"),
        ('patience_s = "soon"', "server_settings_invalid", "patience_s"),
        ('objects = ["roof/flat"]', "server_settings_invalid", "'roof/flat' is not a valid object name"),
        ("recipe.components = 1", "recipe_invalid", "components"),
        ("[recipe]\r\npatience_s = 3", "server_settings_invalid", "above [recipe]"),
        ("patience_s = nan", "server_settings_invalid", "patience_s"),
        ("preset = \u201cfast\u201d", "server_settings_not_toml", "straight quotes"),
        ("what is this", "server_settings_not_toml", "server.toml"),
    ],
)
def test_server_settings_reject_invalid_line(tmp_path, line, code, value):
    (tmp_path / "server.toml").write_text(f'address = "a:1"\r\nlisten = "a:1"\r\n{line}\r\n', "utf-8-sig")
    with raises_error(code, value, error_type=InputError):
        ServerHome(tmp_path)


@contextmanager
def limit_database_size(database):
    page_count = database.fetch_row("PRAGMA page_count")[0]
    database.fetch_rows(f"PRAGMA max_page_count = {page_count}")
    yield
    database.fetch_rows("PRAGMA max_page_count = 1000000")


def test_sealing_survives_full_disk_at_either_end(make_fleet):
    fleet = make_fleet(3)
    with (
        limit_database_size(fleet.home.sealings._database),
        raises_error("database_unavailable", error_type=SetupError),
    ):
        fleet.seal_batch()
    ledger_database = fleet.drones["d000"].ledger._database
    with limit_database_size(ledger_database), raises_error("sealing_awaits_drones", "d000", error_type=WaitingError):
        fleet.seal_batch()
    assert_exact_sum(fleet.seal_batch(timeout_s=60), fleet.names)
    assert "sealed no batch" not in {event["action"] for event in fleet.home.audit.list_latest_events(99)}


def test_drone_sends_nothing_while_ledger_is_full(make_fleet):
    fleet = make_fleet()
    fleet.seal_batch()
    with limit_database_size(fleet.drones["d000"].ledger._database):
        with raises_error("batch_not_whole", error_type=WaitingError):
            wait_until(lambda: not fleet.aggregate_vectors(100))
        wait_until(lambda: "disk is full: free some space" in fleet.running[0].last_error)
    assert_exact_sum(fleet.aggregate_vectors(100, quorum_timeout_s=60), fleet.names)


def test_local_dataset_reports_too_few_images_and_memory_limit(make_fleet, town_data, small_recipe):
    drone = make_fleet(1, start=False).drones["d000"]
    backbone = load_backbone(small_recipe)
    examples_path = drone.directory / "pictures.json"
    drone.update_settings(pictures=[examples_path], backbone=backbone.digest, memory_mb=100)
    dataset = LocalDataset(drone)
    assert dataset.find_missing_blobs(backbone.digest, {}) == [backbone.digest]
    assert dataset.find_missing_blobs(backbone.digest, {backbone.digest: backbone.to_bytes()}) == []
    for image_count, memory_mb, expected_error in [
        (9, 100, "fewer than 10 usable"),
        (10, 100, "100 MB of memory"),
        (10, 10**6, ""),
    ]:
        write_examples(examples_path, scan([town_data])[:image_count])
        drone.update_settings(memory_mb=memory_mb)
        dataset.refresh_features()
        assert expected_error in dataset.last_error
        assert bool(expected_error) == bool(dataset.last_error)
