"""The fleet's status, as the commands, the console and the metrics report it."""

import json
from dataclasses import dataclass

from skymend_common.privacy.accounting import compute_epsilon
from skymend_common.stubs import operator_pb2 as wire
from skymend_common.utils.database import get_utc_timestamp
from skymend_server.rounds.publisher import Publisher
from skymend_server.rounds.status import TrainingStatus
from skymend_server.state.audit import sanitize_text
from skymend_server.state.home import ServerHome
from skymend_server.state.members import MemberRecord
from skymend_server.transport.grid import ClientStream, StreamGrid


@dataclass
class StatusReporter:
    """The field names of its messages are the keys of `skymend server status --json`."""

    home: ServerHome
    grid: StreamGrid
    status: TrainingStatus
    publisher: Publisher
    last_request_index: int = -1
    """The value of `status.handled_request_count` when the operator last requested training."""

    def is_cancellable(self) -> bool:
        """Return whether a run is open, or a request for one still waits for drones."""
        is_request_pending = self.last_request_index == self.status.handled_request_count
        return is_request_pending or self.home.runs.get_unfinished_run() is not None

    def build_status(self) -> wire.FleetStatus:
        home = self.home
        settings = home.settings
        streams = {stream.name: stream for stream in self.grid.list_streams()}
        version = home.registry.get_current_version()
        file_error = home.registry.get_file_error(version) if version else None
        return wire.FleetStatus(
            address=home.get_public_address(),
            drones=[self._encode_drone(member, streams.get(member.name)) for member in home.members.list_members()],
            training=self._encode_training(),
            privacy=wire.PrivacyStatus(
                enabled=settings.epsilon_per_run > 0,
                epsilon_spent=compute_epsilon(home.runs.count_noise_multipliers(), settings.delta),
                epsilon_budget=settings.epsilon_budget,
                delta=settings.delta,
            ),
            current_model=version,
            objects=settings.objects,
            model_error=str(file_error or self.publisher.last_error),
            quarantined_batches=[batch.batch_id for batch in home.batches.list_batches("quarantined")],
        )

    def _encode_training(self) -> wire.TrainingStatus:
        status = self.status
        return wire.TrainingStatus(
            state=status.state,
            reason=status.reason,
            remedy=status.hint,
            run=status.run_id,
            stage=status.stage,
            done=status.completed_count,
            total=status.total_count,
            round=status.round_number,
            step=status.step,
            phase=status.phase,
            cohort=status.cohort,
            curves_json=json.dumps(status.curves),
            requests=status.handled_request_count,
            awaited=sorted({*status.awaited_names, *self.grid.list_slow_names()}),
            cancellable=self.is_cancellable(),
        )

    def _encode_drone(self, member: MemberRecord, stream: ClientStream | None) -> wire.DroneStatus:
        drone = wire.DroneStatus(
            name=member.name,
            state="offline" if member.state == "active" else member.state,
            last_contact=member.last_contact,
            fingerprint=member.fingerprint,
            model=member.model_version,
            sent_mb=self.grid.received_bytes[member.name] / 1e6,
            received_mb=self.grid.sent_bytes[member.name] / 1e6,
        )
        if member.state == "invited":
            drone.state = "invited" if member.expiry_time > get_utc_timestamp() else "expired"
            drone.detail = f"invitation expiry: {member.expiry_time}"
        elif stream is not None:
            drone.state, drone.detail = self._get_connected_state(stream, self.home.registry.get_current_version())
            drone.model = stream.status.model_version
            drone.last_contact = stream.last_contact
        return drone

    def _get_connected_state(self, stream: ClientStream, current_version: int) -> tuple[str, str]:
        """Return the state and the detail of a connected drone. It is ready only if training can use it."""
        state = stream.status.state if stream.status.state in ("ready", "paused") else "resting"
        details = [sanitize_text(stream.status.detail)]
        obstacle = "its reply is overdue" if stream.is_overdue else self.status.exclusion_reasons.get(stream.name)
        if obstacle and state == "ready":
            state = "resting"
            details.insert(0, obstacle)
        if reason := self.publisher.rejection_reasons.get((stream.node_id, current_version)):
            details.append(reason if reason in details else f"it rejected the current model: {reason}")
        return state, "; ".join(filter(None, dict.fromkeys(details)))
