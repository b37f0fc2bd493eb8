"""Monitor and manage a fleet in a browser."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from skymend_common.web.serving import ServedPage, serve_app
from skymend_server.console.app import create_console_app
from skymend_server.operator.client import Operator


@contextmanager
def console(home: Path | str, *, enrolment_key: Path | str | None = None, port: int = 0) -> Iterator[ServedPage]:
    """Serve the console of the server in the directory `home` while the `with` block runs.

    The page's URL is the `address` of the yielded value, on `port` of 127.0.0.1; 0 selects a free port. The server may
    stop and restart meanwhile. `enrolment_key` is the key that signs invitations, by default `HOME.enrolment.key`.
    """
    with serve_app(create_console_app(Operator(home, enrolment_key)), port) as page:
        yield page
