"""Network and mount namespaces, and child processes that cannot outlive their caller. Linux only."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil

_ISOLATED_VARIABLE = "SKYMEND_BENCHMARK_ISOLATED"


def enter_namespaces() -> None:
    """Re-execute this program with only loopback and with private mounts. Download the backbone first."""
    if _ISOLATED_VARIABLE not in os.environ:
        os.environ[_ISOLATED_VARIABLE] = "1"
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", "--mount", *sys.orig_argv])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


@contextmanager
def run_child_process(*command: object, **options: Any) -> Iterator[psutil.Popen]:
    """Start `command`, and kill it with its descendants when the context exits. `options` go to `Popen`."""
    process = psutil.Popen(list(map(str, command)), **options)
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for member in (*process.children(recursive=True), process):
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        process.wait()
