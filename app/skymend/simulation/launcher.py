"""Start a process for each drone directory read from standard input, and end them all when that input closes.

It imports once and forks, so sixteen drones start as fast as one. Progress is written to standard output as JSON lines.
"""

import json
import multiprocessing
import os
import sys
import threading
from pathlib import Path

from skymend_client.drone import connection
from skymend_client.drone.service import DroneService
from skymend_client.state.home import DroneHome
from skymend_common.utils.terminal_log import log_warnings_to_stderr


def run_drone(home_directory: Path) -> None:
    def exit_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(0)

    def report_progress(stage: str, completed_count: int, total_count: int | None) -> None:
        os.write(
            sys.stdout.fileno(), json.dumps([home_directory.name, stage, completed_count, total_count]).encode() + b"\n"
        )

    threading.Thread(target=exit_with_parent, daemon=True).start()
    log_warnings_to_stderr()
    connection.log.disabled = True  # The server reports lost connections, and its own shutdown is expected.
    DroneService(DroneHome(home_directory), report_progress).run()


def main() -> None:
    context = multiprocessing.get_context("fork") if sys.platform == "linux" else multiprocessing.get_context("spawn")
    processes = []
    # Unbuffered, since a forked child closes `sys.stdin` and would wait for its lock.
    for line in open(sys.stdin.fileno(), "rb", buffering=0, closefd=False):  # noqa: SIM115
        processes.append(context.Process(target=run_drone, args=(Path(json.loads(line)),)))
        processes[-1].start()
    for process in processes:
        process.kill()
        process.join()


if __name__ == "__main__":
    main()
