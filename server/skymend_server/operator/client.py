"""The operator client that the commands and the console use. Read access to the server's directory authorizes it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from grpc_health.v1 import health_pb2, health_pb2_grpc

from skymend_common.identity.certificates import Role
from skymend_common.stubs import operator_pb2 as wire
from skymend_common.stubs.operator_pb2_grpc import OperatorStub
from skymend_common.transport.channel import ServerUnavailableError, convert_rpc_error, get_error_code, open_channel
from skymend_common.utils.atomic import atomic_path
from skymend_common.utils.errors import InputError
from skymend_server.operator.enrolment import create_invitation
from skymend_server.state.home import ServerHome, get_default_enrolment_key_path

_TIMEOUT_S = 30


class Operator:
    """Manages the server in the directory `home`. Results are JSON values, keyed as in `protos/operator.proto`."""

    def __init__(self, home: str | Path, enrolment_key: str | Path | None = None) -> None:
        self._home = ServerHome(Path(home))
        self._enrolment_key_path = Path(enrolment_key or get_default_enrolment_key_path(self._home.directory))

    def status(self) -> dict[str, Any]:
        """Return the state of the drones, of training and of the privacy budget."""
        status = self._call_rpc("GetStatus", wire.Empty())
        status["training"]["curves"] = json.loads(status["training"].pop("curves_json"))
        return status

    def models(self) -> list[dict[str, Any]]:
        """Return the record of each model version, newest first."""
        models = self._call_rpc("ListModels", wire.Empty())["models"]
        for model in models:
            model.setdefault("balanced_accuracy", None)
            model.update({key: json.loads(model.pop(f"{key}_json")) for key in ("scores", "metrics")})
        return models

    def audit(self, limit: int = 100) -> list[dict[str, str]]:
        """Return up to `limit` audit events, newest first."""
        return self._call_rpc("ListAudit", wire.ListAuditRequest(limit=limit))["events"]

    def train(self) -> None:
        """Request a training run. `status` then shows the run, or why it waits."""
        self._call_rpc("Train", wire.Empty())

    def cancel_run(self) -> str:
        """End the run in progress without a model, and return its ID, or `""` if it still waited to open."""
        return self._call_rpc("CancelRun", wire.Empty())["run"]

    def list_batches(self) -> list[dict[str, Any]]:
        """Return the record of each sealed batch, newest first."""
        return self._call_rpc("ListBatches", wire.Empty())["batches"]

    def accept_batch(self, batch_id: int) -> dict[str, Any]:
        """Release the batch `batch_id` from quarantine into training, and return its record."""
        return self._call_rpc("AcceptBatch", wire.BatchId(batch=batch_id))

    def drop_batch(self, batch_id: int) -> dict[str, Any]:
        """Permanently delete the totals of the batch `batch_id`, so that no later model uses it. Return its record."""
        return self._call_rpc("DropBatch", wire.BatchId(batch=batch_id))

    def list_objects(self) -> list[str]:
        """Return the names of the fleet's objects. The server need not be running."""
        return list(self._home.settings.objects)

    def add_object(self, name: str) -> list[str]:
        """Add `name` to the fleet's objects, and return all of them. The server need not be running."""
        try:
            self._call_rpc("AddObject", wire.ObjectName(name=name))
        except ServerUnavailableError:
            self._home.add_object(name)
        return self.list_objects()

    def rollback(self, version: int | None = None) -> int:
        """Make `version` current, by default the current model's parent, and return its number.

        It ends a run in progress. After a rollback to an older model, a model of the same batches is not promoted.
        """
        return self._call_rpc("Rollback", wire.ModelVersion(version=version))["version"]

    def export(self, out: str | Path, version: int | None = None) -> None:
        """Write model `version`, by default the current one, to the file `out`."""
        with (
            self._open_channel() as channel,
            atomic_path(Path(out)) as temporary_path,
            temporary_path.open("wb") as file,
        ):
            file.writelines(chunk.content for chunk in OperatorStub(channel).Export(wire.ModelVersion(version=version)))

    def invite(self, name: str, hours: float = 72) -> str:
        """Return an invitation for the drone `name` that expires after `hours`.

        It is signed locally, so the enrolment key never reaches the server, which need not be running.
        """
        backbone = self._home.backbones.load_backbone(self._home.settings.build_recipe())
        return create_invitation(self._home, self._enrolment_key_path, name, hours, backbone.digest)

    def revoke(self, name: str, fingerprint: str | None = None) -> int:
        """Revoke the drone `name`, and return the number of remaining members. The server need not be running.

        With `fingerprint`, it fails unless the drone still has that key. "" withdraws only an unused invitation.
        """
        try:
            self._call_rpc("Revoke", wire.RevokeRequest(name=name, fingerprint=fingerprint))
        except ServerUnavailableError:
            self._home.revoke_member(name, fingerprint)
        return len(self._home.members.get_active_fingerprints())

    def check_health(self) -> None:
        """Raise a `FleetError` unless the server's gRPC health service responds."""
        with self._open_channel() as channel:
            health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=_TIMEOUT_S)

    def _call_rpc(self, method: str, request: Message) -> dict[str, Any]:
        with self._open_channel() as channel:
            reply = getattr(OperatorStub(channel), method)(request, timeout=_TIMEOUT_S)
        return MessageToDict(reply, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)

    @contextmanager
    def _open_channel(self) -> Iterator[grpc.Channel]:
        authority = self._home.link_authority
        address = self._home.get_local_address()
        identity = authority.issue_identity("operator", Role.OPERATOR, timedelta(hours=1))
        try:
            with open_channel(address, authority.certificate, identity) as channel:
                yield channel
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
                raise InputError(error.details(), code=get_error_code(error)) from None
            raise convert_rpc_error(error, address, "start it with `skymend server start`") from None
