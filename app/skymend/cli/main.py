"""The `skymend` command."""

import atexit
import gc
import io
import os
import sys
from typing import Annotated, NoReturn

import click
import typer
import typer.core

from skymend.cli.commands import (
    data,
    demo,
    doctor,
    drone,
    inspection,
    learning,
    mapping,
    mission,
    review,
    server,
    simulation,
    waypoints,
)
from skymend_common.utils.errors import SkymendError
from skymend_common.utils.installation import explain_missing_library
from skymend_common.utils.terminal_log import log_warnings_to_stderr
from skymend_common.utils.text import decode_file_name

typer.core.HAS_RICH = False  # Otherwise typer 0.20 escapes brackets for rich even in plain help.

app = typer.Typer(
    help="Drone fleets learn together, without sharing images, to find damaged roofs, roads and lawns.",
    epilog="Example: skymend demo",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for module in (demo, doctor, learning, simulation, inspection, review, waypoints, mapping):
    app.add_typer(module.app)
app.add_typer(data.app, name="data")
app.add_typer(server.app, name="server")
app.add_typer(drone.app, name="drone")
app.add_typer(mission.app, name="mission")


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"skymend {version('skymend')}")
        raise typer.Exit


@app.callback()
def _handle_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    log_warnings_to_stderr()


def run() -> None:
    """Run the command in `sys.argv`, and report an expected failure as one `error:` line."""
    # Skip the final garbage collection and pydantic's plugin discovery, which would slow down a short command.
    atexit.register(gc.freeze)
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # A file name need not be valid in the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(app(prog_name="skymend", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.UsageError as error:
        hint = f" See `{error.ctx.command_path} --help`." if error.ctx else ""
        _exit_with_error(error.format_message() + hint, error.exit_code)
    except SkymendError as error:
        _exit_with_error(f"{error} [{error.code}]", error.exit_code)
    except ModuleNotFoundError as error:
        setup_error = explain_missing_library(error)
        _exit_with_error(f"{setup_error} [{setup_error.code}]", setup_error.exit_code)
    except OSError as error:
        _exit_with_error(f"{error.filename}: {error.strerror}" if error.filename else str(error), 1)
    except UnicodeEncodeError as error:
        if (name := decode_file_name(error.object)) == error.object:
            raise
        _exit_with_error(f"{name:.200}: this name is not UTF-8, which this command needs: rename it [path_not_utf8]", 2)
    except MemoryError:
        _exit_with_error("out of memory: give a smaller input, or raise the memory limit", 1)


def _exit_with_error(message: str, exit_code: int) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(exit_code)
