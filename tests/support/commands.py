"""The command tree of the `skymend` program, and a parser for command lines that does not run them."""

import shlex

import click
import typer

from skymend.cli.main import app


def _collect_commands(command, name=""):
    if not isinstance(command, click.Group):
        return {name: command}
    commands = {}
    for subcommand_name, subcommand in command.commands.items():
        commands |= _collect_commands(subcommand, f"{name} {subcommand_name}".strip())
    return commands


ROOT_COMMAND = typer.main.get_command(app)
COMMANDS = _collect_commands(ROOT_COMMAND)
"""Every leaf command by its full name, such as `server init`."""


def parse_command_line(line):
    """Validate the option names and values of `line` without running it, and return the command's name."""
    words = shlex.split(line, comments=True)[1:]
    name = next((name for name in COMMANDS if words[: len(name.split())] == name.split()), None)
    assert name, f"no such command: {line}"
    COMMANDS[name].make_context(name, words[len(name.split()) :])
    return name
