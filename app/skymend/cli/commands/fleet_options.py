"""Options and helpers that the server, drone and simulation commands share."""

import time
from collections.abc import Callable
from typing import Annotated, TypeVar

import typer

from skymend.cli.terminal import print_json
from skymend_common.utils.errors import FleetError

Wait = Annotated[float, typer.Option("--wait", min=0, help="Retry for up to this many seconds.")]
ServerAddress = Annotated[str, typer.Option("--address", help="The server's HOST:PORT, which drones connect to.")]
_Result = TypeVar("_Result")


def print_result(as_json: bool, json_value: object, *lines: str) -> None:
    """Print `json_value` if `as_json` is true, and otherwise `lines`."""
    if as_json:
        print_json(json_value)
    else:
        print(*lines, sep="\n")


def retry_until_timeout(operation: Callable[[], _Result], timeout_s: float) -> _Result:
    """Call `operation` until it raises no `FleetError`, and re-raise the last one after `timeout_s` seconds."""
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            return operation()
        except FleetError:
            if time.monotonic() >= deadline:
                raise
            time.sleep(0.2)
