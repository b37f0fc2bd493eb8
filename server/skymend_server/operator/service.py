"""The operator's gRPC service. It exposes no image, position or per-drone score, since the server has none."""

import json
from collections.abc import Callable, Iterator

import grpc

from skymend_common.identity.certificates import Role
from skymend_common.stubs import operator_pb2 as wire
from skymend_common.stubs.operator_pb2_grpc import OperatorServicer
from skymend_common.utils.errors import InputError
from skymend_server.operator.status import StatusReporter
from skymend_server.rounds.promotion import restore_baseline
from skymend_server.rounds.quarantine import accept_batch
from skymend_server.state.batches import BatchRecord
from skymend_server.transport.authorization import authorize_caller
from skymend_server.transport.grid import CloseStatus

_CHUNK_BYTES = 1 << 20


class OperatorService(OperatorServicer):
    def __init__(self, reporter: StatusReporter, request_training: Callable[[], None]) -> None:
        self._reporter = reporter
        self._home = reporter.home
        self._grid = reporter.grid
        self._status = reporter.status
        self._request_training = request_training

    def GetStatus(self, request: wire.Empty, context: grpc.ServicerContext) -> wire.FleetStatus:
        with authorize_caller(self._home, context, Role.OPERATOR):
            return self._reporter.build_status()

    def ListModels(self, request: wire.Empty, context: grpc.ServicerContext) -> wire.ModelList:
        with authorize_caller(self._home, context, Role.OPERATOR):
            current_version = self._home.registry.get_current_version()
            return wire.ModelList(
                models=[
                    wire.ModelRecord(
                        **record.model_dump(exclude={"scores", "metrics"}),
                        current=record.version == current_version,
                        balanced_accuracy=record.scores.get("balanced_accuracy"),
                        scores_json=json.dumps(record.scores),
                        metrics_json=json.dumps(record.metrics),
                        file_missing=bool(self._home.registry.get_file_error(record.version)),
                    )
                    for record in self._home.registry.list_records()
                ]
            )

    def Export(self, request: wire.ModelVersion, context: grpc.ServicerContext) -> Iterator[wire.Chunk]:
        with authorize_caller(self._home, context, Role.OPERATOR):
            version = self._home.registry.get_record(request.version).version
            self._home.registry.load_model(version)  # Raises if its file is missing or corrupt.
            self._home.audit.record_event("operator", "exported model", str(version))
        with self._home.registry.get_model_path(version).open("rb") as file:
            while content := file.read(_CHUNK_BYTES):
                yield wire.Chunk(content=content)

    def Rollback(self, request: wire.ModelVersion, context: grpc.ServicerContext) -> wire.ModelVersion:
        with authorize_caller(self._home, context, Role.OPERATOR):
            version = self._home.registry.resolve_rollback_version(request.version)
            self._end_run(f"rollback to model {version}")
            self._home.registry.roll_back(
                version, [batch.batch_id for batch in self._home.batches.list_batches("active")]
            )
            self._home.audit.record_event("operator", "rolled back to model", str(version))
            return wire.ModelVersion(version=version)

    def Train(self, request: wire.Empty, context: grpc.ServicerContext) -> wire.Empty:
        with authorize_caller(self._home, context, Role.OPERATOR):
            self._home.audit.record_event("operator", "asked for training")
            self._reporter.last_request_index = self._status.handled_request_count
            self._request_training()
            return wire.Empty()

    def CancelRun(self, request: wire.Empty, context: grpc.ServicerContext) -> wire.RunId:
        with authorize_caller(self._home, context, Role.OPERATOR):
            if not self._reporter.is_cancellable():
                raise InputError(
                    "no run is in progress: `skymend server status` shows what training waits for", code="run_not_open"
                )
            return wire.RunId(run=self._end_run("on request"))

    def ListBatches(self, request: wire.Empty, context: grpc.ServicerContext) -> wire.BatchList:
        with authorize_caller(self._home, context, Role.OPERATOR):
            return wire.BatchList(batches=self._encode_batches(self._home.batches.list_batches()[::-1]))

    def AcceptBatch(self, request: wire.BatchId, context: grpc.ServicerContext) -> wire.Batch:
        with authorize_caller(self._home, context, Role.OPERATOR):
            accept_batch(self._home, request.batch)
            return self._encode_batches([self._home.batches.get_batch(request.batch)])[0]

    def DropBatch(self, request: wire.BatchId, context: grpc.ServicerContext) -> wire.Batch:
        with authorize_caller(self._home, context, Role.OPERATOR):
            if self._home.batches.get_batch(request.batch).state != "dropped":
                if (plan := self._home.runs.get_unfinished_run()) and request.batch in plan.batch_ids:
                    self._end_run(f"batch {request.batch} was dropped")
                self._home.batches.set_state(request.batch, "dropped", "the operator dropped it")
                self._home.audit.record_event("operator", "dropped batch", str(request.batch))
                restore_baseline(self._home)
            return self._encode_batches([self._home.batches.get_batch(request.batch)])[0]

    def AddObject(self, request: wire.ObjectName, context: grpc.ServicerContext) -> wire.Empty:
        with authorize_caller(self._home, context, Role.OPERATOR):
            self._home.add_object(request.name)
            return wire.Empty()

    def Revoke(self, request: wire.RevokeRequest, context: grpc.ServicerContext) -> wire.Empty:
        with authorize_caller(self._home, context, Role.OPERATOR):
            self._home.revoke_member(request.name, request.fingerprint if request.HasField("fingerprint") else None)
            close_status = CloseStatus(
                grpc.StatusCode.PERMISSION_DENIED, f"{request.name} was revoked", "member_not_active"
            )
            self._grid.disconnect_client(request.name, close_status)
            return wire.Empty()

    def ListAudit(self, request: wire.ListAuditRequest, context: grpc.ServicerContext) -> wire.AuditEventList:
        with authorize_caller(self._home, context, Role.OPERATOR):
            events = self._home.audit.list_latest_events(request.limit)
            return wire.AuditEventList(events=[wire.AuditEvent(**event) for event in events])

    def _end_run(self, cause: str) -> str:
        """End the open run durably, or else a pending request for one. Return the run's ID, or "" if none was open."""
        if not self._reporter.is_cancellable():
            return ""
        plan = self._home.runs.get_unfinished_run()
        self._home.runs.abandon_run(is_cancelled=True)
        self._status.cancel_run()
        self._home.audit.record_event(
            "operator", "cancelled run", f"{plan.run_id if plan else 'not open yet'}: {cause}"
        )
        return plan.run_id if plan else ""

    def _encode_batches(self, batches: list[BatchRecord]) -> list[wire.Batch]:
        current_batch_ids = self._home.registry.get_current_batch_ids()
        return [
            wire.Batch(
                batch=batch.batch_id,
                created=batch.created,
                state=batch.state,
                note=batch.note,
                drones=batch.drones,
                images=batch.sample_counts,
                in_current_model=batch.batch_id in current_batch_ids,
            )
            for batch in batches
        ]
