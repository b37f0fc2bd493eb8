"""Conventions that every command follows."""

from collections import defaultdict

import click
import pytest

from tests.support.commands import COMMANDS, parse_command_line

SERVICE_COMMANDS = {"review", "server start", "server console", "drone run", "drone supernode"}


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_valid_example_and_describes_every_option(name):
    command = COMMANDS[name]
    assert parse_command_line(command.epilog[command.epilog.index("skymend ") :].splitlines()[0]) == name
    assert [parameter.name for parameter in command.params if not parameter.help] == []


def test_json_option_exists_except_for_services():
    commands_without_json = {
        name
        for name, command in COMMANDS.items()
        if not any("--json" in parameter.opts for parameter in command.params)
    }
    assert commands_without_json <= SERVICE_COMMANDS


def test_option_is_flag_consistently():
    is_flag_by_option = defaultdict(set)
    for option in (
        parameter
        for command in COMMANDS.values()
        for parameter in command.params
        if isinstance(parameter, click.Option)
    ):
        is_flag_by_option[option.opts[0]].add(option.is_flag)
    assert [name for name, flags in is_flag_by_option.items() if len(flags) > 1] == []


@pytest.mark.parametrize(
    ("line", "hint"),
    [("train data", "--out"), ("train data --out m --presett fast", "--preset"), ("trian", "train")],
)
def test_usage_error_prints_one_line_and_exits_2(skymend, line, hint):
    process = skymend(*line.split(), ok=False)
    [error_line] = process.stderr.splitlines()
    assert error_line.startswith("error: ")
    assert hint in error_line
    assert (process.returncode, process.stdout) == (2, "")


def test_version_option_prints_version(skymend):
    assert skymend("--version").stdout.startswith("skymend 0.")
