"""Snapshots of the names and bytes that a fleet stores, sends and signs."""

import hashlib
import json
import sqlite3
import tomllib
from collections import defaultdict
from contextlib import closing
from datetime import UTC, datetime

import numpy as np
import pytest

from skymend_client.federation.dataset_index import DatasetIndex
from skymend_client.federation.responder import Responder
from skymend_common.identity.certificates import Role, hash_parts
from skymend_common.secure_aggregation import protocol
from skymend_common.stubs import link_pb2, operator_pb2, results_pb2, sums_pb2
from skymend_common.training.exchange import Request
from skymend_common.transport.queries import encode_query, hash_query
from skymend_server.state.registry import ModelRecord
from skymend_server.state.runs import RunPlan
from skymend_server.state.sealings import SealingRecord

PLAN = RunPlan(
    run_id="r",
    start_time=datetime(2025, 1, 1, tzinfo=UTC),
    cohort=["a"],
    objects=["roof"],
    recipe={},
    backbone_digest="b",
    active_batch_ids=[1, 2, 3],
    batch_ids=[1, 2],
    online_batch_ids=[1],
    noise_multiplier=2,
)


def fetch_rows(database_path, query):
    with closing(sqlite3.connect(database_path)) as database:
        return database.execute(query).fetchall()


def list_columns(database_path):
    query = """SELECT m.name, group_concat(c.name, ' ') FROM sqlite_master m, pragma_table_info(m.name) c
        WHERE m.type = 'table' GROUP BY m.name"""
    return dict(fetch_rows(database_path, query))


def list_file_names(directory):
    return " ".join(sorted(path.name for path in directory.iterdir() if not path.name.endswith(("-shm", "-wal"))))


def describe_wire_format(message):
    """Return the field numbers and types of the descriptor `message`. Names are not part of the wire format."""
    fields = (
        f"{field.number}:{'*' if field.is_repeated else ''}"
        f"{describe_wire_format(field.message_type) if field.message_type else field.type}"
        for field in message.fields
    )
    return "{" + ",".join(fields) + "}"


def hash_repr(value):
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def test_server_directory_keys(make_fleet):
    home = make_fleet(0).home
    assert list_file_names(home.directory) == "enrolment.pem link-authority.key lock port server.toml state.sqlite"
    assert " ".join(tomllib.loads((home.directory / "server.toml").read_text())) == (
        "format address listen metrics_listen objects preset automatic check_every_s settle_s answer_timeout_s "
        "patience_s give_up_s batch_drones certificate_days epsilon_per_run epsilon_budget delta recipe"
    )
    assert list_columns(home.directory / "state.sqlite") == {
        "members": "name state invitation expires fingerprint last_contact model",
        "rollbacks": "batches version",
        "audit": "id time actor action detail",
        "runs": "number id started plan released ended",
        "journal": "question blocks totals",
        "batches": "id key created drones counts held_out private sealing_key state note",
        "batch_totals": "batch sealing_key settings blocks totals",
        "offers": "name config content time",
        "sealings": "key record",
        "sealing_replies": "sealing phase name content words",
        "deferred_drones": "name",
        "empty_admissions": "id tags",
        "noise": "run multiplier",
        "models": "version record current",
    }
    assert (
        " ".join(ModelRecord.model_fields)
        == "version parent created cohort rounds seconds promoted note scores metrics batches"
    )
    assert " ".join(SealingRecord.model_fields) == (
        "key config roster dataset_tags timeout_s phase phase_start_time participants uploaders survivors outcome"
    )
    home.runs.open_run(PLAN)
    [(stored_plan,)] = fetch_rows(home.directory / "state.sqlite", "SELECT plan FROM runs")
    assert stored_plan == (
        '{"run":"r","started":"2025-01-01T00:00:00Z","cohort":["a"],"objects":["roof"],"recipe":{},"backbone":"b",'
        '"noise":2.0,"active_batches":[1,2,3],"batches":[1,2],"online_batches":[1],"stalled":null,"cancelled":false}'
    )
    assert home.runs.get_unfinished_run() == PLAN


def test_drone_directory_and_context_keys(make_fleet, monkeypatch):
    context_keys = defaultdict(set)
    handle_message = Responder.handle_message

    def record_context_keys(responder, message, state):
        reply = handle_message(responder, message, state)
        for name, record in state.items():
            context_keys[name].update(record)
        return reply

    monkeypatch.setattr(Responder, "handle_message", record_context_keys)
    fleet = make_fleet(3)
    fleet.aggregate_vectors(10)
    drone = fleet.drones["d000"]
    assert list_file_names(drone.directory) == (
        "batches drone.json enrolment.der fleet-objects.json identity.key ledger.sqlite link-authority.der link.der "
        "settings.lock voucher.der"
    )
    assert " ".join(json.loads(drone.settings_file.read_text())) == (
        "format name address backbone pictures threads memory_mb smallest_cohort roster epsilon_budget "
        "share_rare_labels allow_cnn seed paused model"
    )
    assert list_columns(drone.directory / "ledger.sqlite") == {
        "sent": "id time kind run step bytes sha256 detail",
        "runs": "id pictures released fresh changed",
        "released": "picture",
        "noise": "multiplier batch",
        "fleet": "authority",
        "sealings": "key state phase reply",
        "batches": "key created held_out labels drones",
        "batch_images": "batch sample file example",
        "pins": "subject value run",
    }
    message_types = " ".join(message["kind"] for message in drone.ledger.list_messages())
    assert message_types == (
        "join standing connection introduce offer shares admit upload offer confirm unmask settle offer "
        "keys upload confirm unmask"
    )
    assert context_keys == {"secrets": {"state"}}


def test_query_digest_and_sample_id(tmp_path):
    query, _ = encode_query(Request("moments", {"k": 1}, {"x": np.ones(2)}), PLAN.to_run_config(), weighted=True)
    assert hash_query(query) == "ea5b1bd6b20a34ac9ac9c5fc5f25776a451ab3f8f19c48ca81b66cde3049ce3d"
    (tmp_path / "roof" / "damaged").mkdir(parents=True)
    (tmp_path / "roof" / "damaged" / "a.jpg").write_text("image")
    assert list(DatasetIndex().scan_sources([tmp_path])) == ["5797b960e5dfed54597391f6"]


def test_signed_statements():
    assert " ".join(Role) == "authority voucher server operator invitee drone"
    public_keys = sums_pb2.SignedPublicKeys(encryption_key=b"e", masking_key=b"m")
    assert protocol.build_challenge_statement(b"n") == (b"skymend introduction", b"n")
    assert protocol.build_keys_statement(b"id", public_keys) == (b"skymend keys", b"id", b"e", b"m")
    assert protocol.build_outcome_statement("key", "ba") == (b"skymend outcome", b"key", b"a\nb")
    assert protocol.compute_offer_id(b"c") == hash_parts(b"skymend offer", b"c")
    request = sums_pb2.KeysRequest(query=b"q", nonce=b"n", batch_key="key", labels=["a"])
    assert protocol.compute_aggregation_id(request) == hash_parts(b"skymend sum", b"q", b"n", b"key", b"a")


@pytest.mark.parametrize(
    ("module", "package", "messages_digest", "methods_digest"),
    [
        (link_pb2, "skymend.link", "15d5f7d02323a2c6", "fca66048d8578a73"),
        (sums_pb2, "skymend.sums", "e5e3413583e84fd0", "4f53cda18c2baa0c"),
        (operator_pb2, "skymend.operator", "08c2fc0418e97c19", "26408f5e872d20c2"),
        (results_pb2, "skymend.results", "8f22e42b6c0ae6e9", "dd97a3c68976418a"),
    ],
)
def test_protobuf_wire_format(module, package, messages_digest, methods_digest):
    descriptor = module.DESCRIPTOR
    messages = [describe_wire_format(message) for message in descriptor.message_types_by_name.values()]
    methods = [
        (
            method.full_name,
            describe_wire_format(method.input_type),
            describe_wire_format(method.output_type),
            method.client_streaming,
            method.server_streaming,
        )
        for service in descriptor.services_by_name.values()
        for method in service.methods
    ]
    assert (descriptor.package, hash_repr(messages), hash_repr(methods)) == (package, messages_digest, methods_digest)


def test_operator_json_keys():
    expected = {
        "FleetStatus": "address drones training privacy current_model objects model_error quarantined_batches",
        "DroneStatus": "name state detail last_contact fingerprint model sent_mb received_mb",
        "TrainingStatus": "state reason remedy run stage done total round step phase cohort curves_json requests "
        "awaited cancellable",
        "PrivacyStatus": "enabled epsilon_spent epsilon_budget delta",
        "ModelRecord": "version parent created cohort rounds seconds current promoted note balanced_accuracy "
        "scores_json metrics_json batches file_missing",
        "Batch": "batch created state note drones images in_current_model",
        "AuditEvent": "time actor action detail",
    }
    messages = operator_pb2.DESCRIPTOR.message_types_by_name
    assert {name: " ".join(field.name for field in messages[name].fields) for name in expected} == expected
