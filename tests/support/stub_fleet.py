"""A fleet with real processes, connections and secure aggregation, whose drones respond with seeded vectors."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from skymend_client.drone.connection import ServerConnection
from skymend_client.drone.enrolment import join_fleet
from skymend_client.federation.app import make_client_app
from skymend_client.federation.responder import Responder
from skymend_client.state.home import DroneHome
from skymend_common.model.recipe import Recipe
from skymend_common.secure_aggregation.cohort_sizes import MAX_COHORT_SIZE
from skymend_common.secure_aggregation.protocol import SEALING_GROUP_PREFIX
from skymend_common.stubs.link_pb2 import ClientStatus
from skymend_common.stubs.sums_pb2 import RunConfig, SealingConfig
from skymend_common.training.exchange import PartialSums, Request
from skymend_common.transport.flower import Message, RecordDict
from skymend_common.transport.queries import encode_query
from skymend_server.operator.enrolment import create_invitation
from skymend_server.rounds.aggregation import AggregationJob, AggregationRunner, BatchUnavailableError
from skymend_server.rounds.cohort import Cohort
from skymend_server.rounds.sealer import Sealer
from skymend_server.service import Server
from skymend_server.state.home import ServerHome
from skymend_server.state.settings import ServerSettings
from tests.support.stub_dataset import StubDataset, write_stub_images

BACKBONE_DIGEST = "0" * 64
Fault = Callable[[Message, Callable[[Message], Message]], Message]
"""Middleware for fault injection. It gets each message and the drone's real handler, and returns the reply."""

_PROCESS_CONTEXT = multiprocessing.get_context("forkserver")
_PROCESS_CONTEXT.set_forkserver_preload([__name__])


@dataclass(frozen=True)
class AggregationResult:
    contributors: frozenset[str]
    blocks: PartialSums


def build_sealing_config(objects: Sequence[str] = ("roof", "road"), is_private: bool = False) -> SealingConfig:
    recipe_json = Recipe.preset("fast").model_dump_json()
    return SealingConfig(backbone_digest=BACKBONE_DIGEST, objects=objects, recipe_json=recipe_json, private=is_private)


class _FaultyResponder(Responder):
    def __init__(self, home: DroneHome, fault: Fault | None) -> None:
        super().__init__(home, StubDataset(home))
        self._fault = fault

    def handle_message(self, message: Message, state: RecordDict) -> Message:
        def call_handler(message: Message) -> Message:
            return Responder.handle_message(self, message, state)

        return self._fault(message, call_handler) if self._fault else call_handler(message)


def make_stub_connection(home: DroneHome, fault: Fault | None = None) -> ServerConnection:
    responder = _FaultyResponder(home, fault)
    return ServerConnection(home, make_client_app(lambda context: responder), lambda: ClientStatus(state="ready"))


def kill_at_phase(phase: str, message: Message, handler: Callable[[Message], Message]) -> Message:
    """With `phase` bound, a `Fault` that kills the drone's own process when that phase begins."""
    if message.metadata.message_type == f"train.{phase}":
        os.kill(os.getpid(), signal.SIGKILL)
    return handler(message)


def skip_sealing(fault: Fault, message: Message, handler: Callable[[Message], Message]) -> Message:
    """With `fault` bound, a `Fault` that applies it to all messages except those of a sealing."""
    is_sealing = message.metadata.group_id.startswith(SEALING_GROUP_PREFIX)
    return handler(message) if is_sealing else fault(message, handler)


def _run_drone_process(directory: Path, fault: Fault | None) -> None:
    threading.Thread(target=make_stub_connection(DroneHome(directory), fault).run, daemon=True).start()
    multiprocessing.parent_process().join()  # type: ignore[union-attr]


class StubFleet:
    """A listening server with `drone_count` enrolled drones, which `start_process` or `start_thread` connects."""

    def __init__(self, directory: Path, drone_count: int, **settings: Any) -> None:
        defaults = {"address": "127.0.0.1:0", "listen": "127.0.0.1:0", "metrics_listen": "", "patience_s": 0}
        defaults["batch_drones"] = MAX_COHORT_SIZE
        self.directory = directory
        self.enrolment_key_path = directory / "enrolment.key"
        server_settings = ServerSettings.model_validate(defaults | settings)
        self.home = ServerHome.create(directory / "server", server_settings, self.enrolment_key_path)
        self.names = [f"d{index:03}" for index in range(drone_count)]
        self.drones = {name: DroneHome(directory / name) for name in self.names}
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        self.server = self._exit_stack.enter_context(Server(self.home))
        self.cohort = Cohort(self.server.grid, self.home, self.server.status)
        self.runner = AggregationRunner(self.cohort)
        for index, (name, drone) in enumerate(self.drones.items()):
            join_fleet(drone, self.create_invitation(name))
            write_stub_images(drone, "roof", range(10 * index, 10 * index + 10))
        return self

    def __exit__(self, *exception: object) -> None:
        self._exit_stack.close()

    def create_invitation(self, name: str, hours: float = 1) -> str:
        return create_invitation(self.home, self.enrolment_key_path, name, hours, BACKBONE_DIGEST)

    def start_process(self, name: str, fault: Fault | None = None) -> multiprocessing.process.BaseProcess:
        process = _PROCESS_CONTEXT.Process(
            target=_run_drone_process, args=(self.drones[name].directory, fault), daemon=True
        )
        process.start()
        self._exit_stack.callback(process.join)
        self._exit_stack.callback(process.kill)
        return process

    def start_thread(self, name: str, fault: Fault | None = None) -> ServerConnection:
        connection = make_stub_connection(self.drones[name], fault)
        threading.Thread(target=connection.run, daemon=True).start()
        self._exit_stack.callback(connection.stop)
        return connection

    def wait_for_all_drones(self) -> None:
        if missing := set(self.names) ^ self.cohort.wait_for_clients(self.names, 120).keys():
            raise TimeoutError(f"drones did not connect within 120 s: {sorted(missing)}")

    def seal_batch(self, timeout_s: float = 0, is_private: bool = False) -> AggregationResult:
        """Seal one more batch and return its totals, or raise the reason after `timeout_s`."""
        batch_count = len(self.home.batches.list_batches())
        sealer = Sealer(self.cohort, build_sealing_config(is_private=is_private), None)
        deadline = time.monotonic() + timeout_s
        sealer.advance_sealings()
        while len(batches := self.home.batches.list_batches()) == batch_count:
            if time.monotonic() >= deadline:
                raise sealer.get_pending_error() or sealer.get_idle_error()
            time.sleep(0.05)
            sealer.advance_sealings()
        totals = self.home.batches.load_totals(batches[-1].batch_id)
        return AggregationResult(frozenset(batches[-1].drones), totals or {})

    def aggregate_vectors(
        self, size: int, quorum_timeout_s: float = 0, noise_multiplier: float = 0, **settings: Any
    ) -> AggregationResult:
        """Aggregate vectors of `size` values over the first batch, and seal it if there is none."""
        if not self.home.batches.list_batches():
            self.seal_batch(quorum_timeout_s, is_private=bool(noise_multiplier))
        batch = self.home.batches.get_batch(1)
        query, blobs = encode_query(Request("stub", {"size": size, **settings}), RunConfig(run_id="stub"))
        query.noise_multiplier = noise_multiplier
        deadline = time.monotonic() + quorum_timeout_s
        while True:
            try:
                return AggregationResult(
                    frozenset(batch.drones), self.runner.run_job(AggregationJob(batch, query, blobs))
                )
            except BatchUnavailableError:
                if time.monotonic() >= deadline:
                    raise
                time.sleep(0.05)
