"""Secure aggregation over real connections, with drones that crash, reconnect or stall."""

import threading
from functools import partial

import numpy as np
import pytest

from skymend_common.secure_aggregation.fixed_point import SCALE
from skymend_common.stubs.sums_pb2 import Upload
from skymend_common.transport.flower import unpack_body
from skymend_server.rounds.sealing import SEALING_PHASES
from skymend_server.rounds.status import WaitingError
from tests.support.errors import raises_error
from tests.support.fleet_checks import assert_exact_sum, wait_until
from tests.support.stub_dataset import make_client_vector
from tests.support.stub_fleet import kill_at_phase, skip_sealing


def test_masked_input_is_uncorrelated_and_sum_is_exact(make_fleet):
    masked_inputs = []

    def capture_upload(message, handler):
        reply = handler(message)
        if message.metadata.message_type == "train.upload":
            masked_inputs.append(np.frombuffer(unpack_body(reply, Upload).words, "<i8")[:40_000] / SCALE)
        return reply

    fleet = make_fleet(faults={0: partial(skip_sealing, capture_upload)})
    for _ in range(2):
        assert_exact_sum(fleet.aggregate_vectors(40_000), fleet.names, 40_000)
    correlations = np.corrcoef([make_client_vector(fleet.names[0], 40_000), *masked_inputs])
    assert np.abs(correlations - np.eye(3)).max() < 0.03


@pytest.mark.parametrize("phase", SEALING_PHASES)
def test_sealing_tolerates_killed_drone(make_fleet, phase):
    fleet = make_fleet(faults={1: partial(kill_at_phase, phase)}, processes=True)
    has_uploaded = phase in ("confirm", "unmask")
    batch_names = [name for name in fleet.names if has_uploaded or name != "d001"]
    assert_exact_sum(fleet.seal_batch(), batch_names)
    assert fleet.server.status.aborted_attempt_count == 0
    fleet.start_process("d001")
    fleet.wait_for_all_drones()
    with raises_error("batch_too_few_drones", f"{int(not has_uploaded)} of the 3", error_type=WaitingError):
        fleet.seal_batch()
    assert_exact_sum(fleet.aggregate_vectors(100), batch_names)


@pytest.mark.parametrize("phase", ["upload", "unmask"])
def test_sealing_waits_below_threshold(make_fleet, phase):
    fleet = make_fleet(faults=dict.fromkeys((0, 2), partial(kill_at_phase, phase)), processes=True)
    with raises_error("sealing_awaits_drones", "d000, d002", error_type=WaitingError):
        fleet.seal_batch()
    fleet.start_process("d000")
    assert_exact_sum(fleet.seal_batch(timeout_s=60), fleet.names if phase == "unmask" else ["d000", "d001", "d003"])


@pytest.mark.parametrize("phase", ["upload", "confirm"])
def test_round_needs_upload_of_whole_batch(make_fleet, phase):
    fleet = make_fleet(faults={1: partial(skip_sealing, partial(kill_at_phase, phase))}, processes=True)
    if phase == "confirm":
        assert_exact_sum(fleet.aggregate_vectors(100), fleet.names)
    with raises_error("batch_not_whole", "batch 1", "d001", error_type=WaitingError):
        fleet.aggregate_vectors(100)


def test_restarted_drone_is_awaited_and_counted_once(make_fleet):
    fault = partial(skip_sealing, partial(kill_at_phase, "upload"))
    fleet = make_fleet(faults={3: fault}, processes=True, patience_s=60)

    def restart_drone():
        fleet.running[3].join()
        fleet.start_process(fleet.names[3])

    threading.Thread(target=restart_drone).start()
    assert_exact_sum(fleet.aggregate_vectors(100), fleet.names)


def test_cloned_drone_is_counted_once(make_fleet):
    fleet = make_fleet()
    clone = fleet.start_thread(fleet.names[0])
    wait_until(lambda: "another process" in fleet.running[0].last_error + clone.last_error)
    fleet.running[0].stop()
    wait_until(lambda: clone.is_connected and len(fleet.cohort.get_ready_nodes()) == 4)
    assert_exact_sum(fleet.aggregate_vectors(100), fleet.names)


def test_slow_drone_is_dropped_and_frees_its_images(make_fleet):
    resume_event = threading.Event()

    def delay_upload(message, handler):
        if message.metadata.message_type == "train.upload":
            resume_event.wait()
        return handler(message)

    fleet = make_fleet(faults={0: delay_upload}, answer_timeout_s=3)
    assert_exact_sum(fleet.seal_batch(), fleet.names[1:])
    resume_event.set()
    fleet.wait_for_all_drones()
    ledger = fleet.drones["d000"].ledger.batches
    assert [batch.drones for batch in ledger.list_batches()] == [None]
    with raises_error("batch_too_few_drones", "1 of the 3", error_type=WaitingError):
        fleet.seal_batch()
    assert not ledger.list_batches()


def test_block_with_few_images_or_holders_stays_masked(make_fleet):
    fleet = make_fleet()
    fleet.drones["d000"].update_settings(share_rare_labels=True)
    sample_counts = {
        "at minimum": {"d000": 0, "d001": 4, "d002": 5, "d003": 1},
        "below minimum": {"d000": 1, "d001": 4, "d002": 3, "d003": 1},
        "two holders": {"d000": 50, "d001": 50, "d002": 0, "d003": 0},
        "consenting holder": {"d000": 50, "d001": 0, "d002": 0, "d003": 0},
    }
    blocks = fleet.aggregate_vectors(9, sample_counts=sample_counts).blocks
    assert {name: block.sample_count for name, block in blocks.items()} == {"at minimum": 10, "consenting holder": 50}


def test_large_fleet_is_split_evenly(make_fleet):
    fleet = make_fleet(7, batch_drones=4)
    fleet.seal_batch()
    assert [len(batch.drones) for batch in fleet.home.batches.list_batches()] == [4, 3]
