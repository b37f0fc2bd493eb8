import inspect
import re
import subprocess
import sys
from argparse import Namespace

import pytest

import skymend
from benchmarks.__main__ import run_subject
from benchmarks.measure import measure_command, start_command
from benchmarks.suite.cases import Call, Command, Python
from benchmarks.suite.inputs import INPUTS
from benchmarks.suite.subjects import ALL_CASES
from benchmarks.suite.table import format_markdown
from tests.support.commands import COMMANDS

COMMAND_TEXTS = [case.text for case in ALL_CASES if isinstance(case, Command)]
CALL_TEXT = "\n".join(case.text for case in ALL_CASES if isinstance(case, Call))


def test_cases_cover_every_command_with_valid_options():
    for name, command in COMMANDS.items():
        texts = [text for text in COMMAND_TEXTS if f"{text} ".startswith(f"{name} ")]
        assert texts, f"add a Command for `skymend {name}` to benchmarks/suite"
        options = {option for parameter in command.params for option in (*parameter.opts, *parameter.secondary_opts)}
        assert set(re.findall(r"--[\w-]+", " ".join(texts))) <= options, name


def test_cases_cover_every_api_function_and_fleet_method():
    patterns = [rf"skymend\.{name}\(" for name in skymend.__all__ if inspect.isfunction(getattr(skymend, name))]
    for api_class in (skymend.Operator, skymend.Drone):
        method_names = [name for name in dir(api_class) if not name.startswith("_")]
        patterns += [rf"skymend\.{api_class.__name__}\(\S+\)\.{name}\(" for name in method_names]
    assert not [pattern for pattern in patterns if not re.search(pattern, CALL_TEXT)], "add a Call to benchmarks/suite"
    assert set(re.findall(r"skymend\.(\w+)", CALL_TEXT)) <= set(skymend.__all__)


def test_cases_use_only_defined_inputs():
    used_names = {name for case in ALL_CASES for name in case.input_names}
    assert used_names <= {*INPUTS, *(case.output_name for case in ALL_CASES)}


def test_run_subject_reports_failure_and_continues(tmp_path):
    cases = [
        Python("""-c 'raise SystemExit("case failed")'"""),
        Call("$out.write_text('content')", peer=Python("-c pass", name="stub")),
    ]
    rows = run_subject("trial", cases, tmp_path, 0, Namespace(small=False, no_peers=False, timeout=60))
    failed_row, passed_row = rows
    assert (failed_row.costs, failed_row.failures) == ([None], ["at size x1: case failed"])
    assert all(passed_row.costs + passed_row.peer_costs)
    assert not list(tmp_path.iterdir())
    assert "| failed |" in format_markdown(rows) and format_markdown(rows).endswith("case failed")


def test_measure_kills_process_on_timeout():
    command = sys.executable, "-S", "-c", "import time; time.sleep(600)"
    with pytest.raises(subprocess.TimeoutExpired):
        measure_command(*command, timeout_s=0.1)
    with pytest.raises(subprocess.CalledProcessError), start_command(*command, ready_pattern="never", timeout_s=0.1):
        pass
