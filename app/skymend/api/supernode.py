"""Take part in training through a Flower SuperLink."""

import signal
import threading
from contextlib import suppress
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_ssh_private_key

from skymend_client.state.home import DroneHome
from skymend_common.utils.errors import FleetError, InputError
from skymend_common.utils.service_log import configure_json_logging

__all__ = ["run_supernode"]


def run_supernode(
    home: str | Path,
    superlink: str,
    *,
    insecure: bool = False,
    root_certificates: Path | None = None,
    private_key: Path | None = None,
) -> None:
    """Serve the SuperLink at `superlink`, a HOST:PORT, as the drone in the directory `home`, until SIGTERM or Ctrl-C.

    Unlike `flower-supernode`, it is one long-lived process that runs only the installed ClientApp. TLS trusts the PEM
    file `root_certificates`, or else the system's, unless `insecure`. `private_key` is the OpenSSH key with which the
    node is registered, if the SuperLink authenticates its nodes.
    """
    from skymend_client.drone.connection import call_client_app
    from skymend_client.drone.service import lower_priority
    from skymend_client.federation.app import app
    from skymend_common.transport.flower import create_context
    from skymend_common.transport.superlink import serve_superlink

    DroneHome(Path(home)).settings  # noqa: B018 - raises if the drone has not joined a fleet.
    if insecure and (root_certificates or private_key):
        raise InputError(
            "--insecure turns off TLS, which --root-certificates and --private-key need: give one or the other",
            code="supernode_options_conflict",
        )
    key = _load_private_key(private_key) if private_key else None
    certificates = root_certificates.read_bytes() if root_certificates else None
    context = create_context()
    context.node_config["home"] = str(home)
    lower_priority()
    configure_json_logging()
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        serve_superlink(
            superlink,
            lambda message: call_client_app(app, message, context),
            insecure=insecure,
            root_certificates=certificates,
            private_key=key,
        )
        raise FleetError(
            f"the connection to the SuperLink at {superlink} has ended: see the error above, and start this again",
            code="superlink_connection_lost",
        )


def _load_private_key(path: Path) -> ec.EllipticCurvePrivateKey:
    with suppress(ValueError, TypeError, UnsupportedAlgorithm):
        if isinstance(key := load_ssh_private_key(path.read_bytes(), None), ec.EllipticCurvePrivateKey):
            return key
    raise InputError(
        f"{path} must be an ECDSA key in OpenSSH format, without a passphrase: create one with `ssh-keygen -t ecdsa`",
        code="supernode_key_invalid",
    )
