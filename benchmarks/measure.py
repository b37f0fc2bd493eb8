"""Measure the time and peak memory of a whole command, or of a long-running command's start-up."""

import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

DATA_DIRECTORY = Path(os.environ.get("SKYMEND_DATA", Path(__file__).parents[2] / "shared" / "data"))
SKYMEND_COMMAND = sys.executable, "-m", "skymend"


@dataclass(frozen=True)
class Cost:
    """Wall time, CPU time and peak memory."""

    seconds: float
    cpu_seconds: float
    peak_mb: float
    """The peak resident memory of the largest single process."""
    stdout: str = ""

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.cpu_seconds:.2f} CPU s, {self.peak_mb:.0f} MB"


_LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.call(sys.argv[2:])
seconds, usage = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
print(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, file=open(sys.argv[1], "w"))
sys.exit(status)
"""
"""A child inherits its parent's peak memory, so a small process starts the command."""


def measure_command(
    *command: object, env: dict[str, str] | None = None, timeout_s: float | None = None, quiet: bool = False
) -> Cost:
    """Run `command` to its end, with `env` added to the environment.

    If `quiet`, standard error is captured and attached to a `CalledProcessError`.
    """
    with tempfile.NamedTemporaryFile("r") as result_file:
        launcher = sys.executable, "-S", "-c", _LAUNCHER, result_file.name, *command
        with _spawn_process(launcher, env, stderr=subprocess.PIPE if quiet else None) as process:
            stdout, stderr = process.communicate(timeout=timeout_s)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command, stdout, stderr)
        return Cost(*map(float, result_file.read().split()), stdout)


def measure_skymend(*arguments: object, env: dict[str, str] | None = None) -> Cost:
    return measure_command(*SKYMEND_COMMAND, *arguments, env=env)


@contextmanager
def start_command(
    *command: object, ready_pattern: str, env: dict[str, str] | None = None, timeout_s: float = 300
) -> Iterator[Cost]:
    """Keep `command` running, and yield its cost up to the first line that matches `ready_pattern`.

    The `stdout` of the cost is that line.
    """
    start_time = time.perf_counter()
    output = ""
    with _spawn_process(command, env, stderr=subprocess.STDOUT) as process:
        (timer := threading.Timer(timeout_s, _kill_process_tree, [process])).start()
        try:
            while (line := process.stdout.readline()) and not re.search(ready_pattern, line):
                output += line
        finally:
            timer.cancel()
        if not line:
            raise subprocess.CalledProcessError(process.wait(), command, stderr=output)
        handle = psutil.Process(process.pid)
        cost = Cost(time.perf_counter() - start_time, get_cpu_seconds(handle), get_peak_memory_mb(handle), line.strip())
        threading.Thread(target=process.stdout.read, daemon=True).start()
        yield cost


def get_cpu_seconds(*processes: psutil.Process) -> float:
    """Return the CPU time of `processes` so far, including their terminated children."""
    total = 0.0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def get_peak_memory_mb(process: psutil.Process) -> float:
    """Return the peak resident memory of `process` so far, or 0 if it has ended. Linux only."""
    with suppress(OSError):
        if match := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
            return int(match[1]) / 1024
    return 0


@contextmanager
def _spawn_process(
    command: tuple[object, ...], env: dict[str, str] | None, **options: Any
) -> Iterator[subprocess.Popen]:
    options |= {"env": {**os.environ, **(env or {})}, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            _kill_process_tree(process)


def _kill_process_tree(process: subprocess.Popen) -> None:
    if process.poll() is None:
        for member in (*psutil.Process(process.pid).children(recursive=True), process):
            with suppress(psutil.NoSuchProcess):
                member.kill()
