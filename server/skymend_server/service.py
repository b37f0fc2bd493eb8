"""The running server: one TLS port for drones, the operator and health checks, and a training and delivery loop."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Self

import grpc
from filelock import FileLock, Timeout
from grpc_health.v1 import health, health_pb2_grpc

from skymend_common.identity.certificates import MAX_LIFETIME, SERVER_NAME, Role, encode_pem
from skymend_common.secure_aggregation.cohort_sizes import MAX_COHORT_SIZE
from skymend_common.stubs import link_pb2_grpc, operator_pb2_grpc
from skymend_common.transport.channel import KEEPALIVE_OPTIONS, MAX_CLIENT_MESSAGE_BYTES, check_validity_period
from skymend_common.transport.flower import create_context
from skymend_common.utils.atomic import write_atomic
from skymend_common.utils.errors import SetupError
from skymend_server.operator.metrics import serve_metrics
from skymend_server.operator.service import OperatorService
from skymend_server.operator.status import StatusReporter
from skymend_server.rounds.app import make_server_app
from skymend_server.rounds.loop import TrainingLoop
from skymend_server.rounds.publisher import Publisher
from skymend_server.rounds.status import TrainingStatus
from skymend_server.rounds.strategies import Strategies
from skymend_server.state.home import ServerHome
from skymend_server.transport.grid import CloseStatus, StreamGrid
from skymend_server.transport.service import LinkService

_MAX_CONCURRENT_RPCS = 2 * MAX_COHORT_SIZE


class Server:
    """Listens while entered as a context manager. `run_training` trains once, and `serve_forever` in a loop."""

    def __init__(self, home: ServerHome, status: TrainingStatus | None = None) -> None:
        self.home = home
        self.status = status or TrainingStatus()
        self.grid = StreamGrid(self.status.cancel_event)
        self._context = create_context(home=str(home.directory))
        self._exit_stack = ExitStack()
        self._publisher = Publisher(home, self.grid, self.status.stop_event)
        self._reporter = StatusReporter(home, self.grid, self.status, self._publisher)
        self._training_loop = TrainingLoop(home, self.grid, self.status, partial(self.run_training, deliver=False))

    def __enter__(self) -> Self:
        with ExitStack() as exit_stack:
            try:
                exit_stack.enter_context(FileLock(self.home.directory / "lock", timeout=0, thread_local=False))
            except Timeout:
                raise SetupError(
                    f"a server is already running in {self.home.directory}: stop that one first",
                    code="server_already_running",
                ) from None
            grpc_server = self._start_grpc_server()
            exit_stack.callback(self._stop_grpc_server, grpc_server)
            exit_stack.enter_context(serve_metrics(self._reporter))
            self._exit_stack = exit_stack.pop_all()
        self.home.audit.record_event("server", "started", self.home.get_local_address())
        return self

    def __exit__(self, *exception: object) -> None:
        self._exit_stack.close()

    def stop(self) -> None:
        self.status.stop_event.set()
        for stream in self.grid.list_streams():
            self.grid.detach_stream(stream, CloseStatus(grpc.StatusCode.UNAVAILABLE, "the server is stopping"))

    def run_training(self, requested: bool = True, strategies: Strategies | None = None, deliver: bool = True) -> None:
        """Open or resume one run. Unless `requested`, a run opens only if drones have new images.

        With `deliver`, wait until the connected drones have the new model.
        """
        self._context.run_config.update(requested=requested, deliver=deliver)
        make_server_app(self.status, strategies)(self.grid, self._context)

    def serve_forever(self) -> None:
        """Until `stop`, train in this thread, and keep the drones up to date in another, which no run can block."""
        publisher_thread = threading.Thread(target=self._publisher.publish_until_stopped, name="publisher", daemon=True)
        publisher_thread.start()
        self._training_loop.run()
        publisher_thread.join()

    def _stop_grpc_server(self, grpc_server: grpc.Server) -> None:
        stopped_event = grpc_server.stop(grace=1)
        self.stop()
        stopped_event.wait()

    def _start_grpc_server(self) -> grpc.Server:
        options = [
            *KEEPALIVE_OPTIONS,
            ("grpc.max_receive_message_length", MAX_CLIENT_MESSAGE_BYTES),
            ("grpc.so_reuseport", 0),
        ]
        grpc_server = grpc.server(
            ThreadPoolExecutor(_MAX_CONCURRENT_RPCS), options=options, maximum_concurrent_rpcs=_MAX_CONCURRENT_RPCS
        )
        link_pb2_grpc.add_LinkServicer_to_server(LinkService(self.home, self.grid), grpc_server)
        operator_service = OperatorService(self._reporter, self._training_loop.request_training)
        operator_pb2_grpc.add_OperatorServicer_to_server(operator_service, grpc_server)
        health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), grpc_server)
        authority = self.home.link_authority
        check_validity_period(authority.certificate, "the link authority")
        identity = authority.issue_identity(SERVER_NAME, Role.SERVER, MAX_LIFETIME)  # Its key is never stored.
        credentials = grpc.ssl_server_credentials(
            [(identity.serialize_key(), encode_pem(identity.certificate))],
            encode_pem(authority.certificate),
            require_client_auth=True,
        )
        address = self.home.settings.listen
        try:
            port = grpc_server.add_secure_port(address, credentials)
        except RuntimeError:
            raise SetupError(
                f"cannot listen on {address}: stop the process that uses it, or change `listen` in server.toml",
                code="server_bind_failed",
            ) from None
        if address.endswith(":0"):
            write_atomic(self.home.port_file, str(port))
        grpc_server.start()
        return grpc_server
