"""Role-based authorization of gRPC calls, and the mapping of errors to status codes."""

from collections.abc import Iterator
from contextlib import contextmanager

import grpc
from cryptography import x509

from skymend_common.identity.certificates import Role, compute_fingerprint, get_common_name, get_role
from skymend_common.transport.channel import ERROR_CODE_METADATA_KEY
from skymend_common.utils.errors import FleetError, InputError, SetupError
from skymend_server.state.home import ServerHome


@contextmanager
def authorize_caller(home: ServerHome, context: grpc.ServicerContext, role: Role) -> Iterator[x509.Certificate]:
    """Yield the caller's TLS-verified certificate if it has `role`. An error in the block aborts the call."""
    certificate = x509.load_pem_x509_certificate(next(iter(context.auth_context()["x509_pem_cert"])))
    try:
        if get_role(certificate) != role:
            raise FleetError(f"this call needs a certificate of the {role} role", code="certificate_wrong_role")
        if role is Role.DRONE:
            home.members.check_active(get_common_name(certificate), compute_fingerprint(certificate))
        yield certificate
    except FleetError as error:
        home.audit.record_rejection(get_common_name(certificate), str(error))
        abort_call(context, grpc.StatusCode.PERMISSION_DENIED, str(error), error.code)
    except InputError as error:
        abort_call(context, grpc.StatusCode.INVALID_ARGUMENT, str(error), error.code)
    except SetupError as error:
        abort_call(context, grpc.StatusCode.RESOURCE_EXHAUSTED, f"the server failed: {error}", error.code)
    except OSError as error:
        abort_call(context, grpc.StatusCode.RESOURCE_EXHAUSTED, f"the server failed: {error}", "server_io_failed")


def abort_call(context: grpc.ServicerContext, status_code: grpc.StatusCode, message: str, error_code: str) -> None:
    """Raise to end the call with `status_code` and `message`. A non-empty `error_code` is its trailing metadata."""
    if error_code:
        context.set_trailing_metadata(((ERROR_CODE_METADATA_KEY, error_code),))
    context.abort(status_code, message)
