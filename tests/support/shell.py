"""Run the sh and python blocks of a page of the manual, in order, in one shell."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]


def read_code_blocks(page):
    """Return the language and text of each fenced block of `page`, a path relative to the repository root."""
    return re.findall(r"^```(\w*)\n(.*?)^```$", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def run_page(page, cwd, env=None, timeout_s=500):
    """Run `page` in `cwd`, and return its output. A failing line fails the test, and leftover processes are killed."""
    script = [
        text if language == "sh" else f"python - <<'END_OF_BLOCK'\n{text}END_OF_BLOCK\n"
        for language, text in read_code_blocks(page)
        if language in ("sh", "python")
    ]
    assert script, f"{page} has nothing to run"
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with tempfile.TemporaryFile("w+") as output:
        shell = subprocess.Popen(
            ["bash", "-euo", "pipefail", "-c", "".join(script)],
            cwd=cwd,
            env={**os.environ, "PATH": search_path, **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        with suppress(subprocess.TimeoutExpired):
            shell.wait(timeout_s)
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
        output.seek(0)
        output_text = output.read()
    assert shell.wait() == 0 and "Traceback" not in output_text, output_text
    return output_text
