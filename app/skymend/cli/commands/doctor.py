"""`skymend doctor`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from skymend.cli.commands import drone, server
from skymend.cli.commands.options import Preset
from skymend.cli.terminal import AsJson, print_json, show_progress

app = typer.Typer()


@app.command("doctor", epilog="Example: skymend doctor --camera /dev/video0")
def run_diagnostics(
    camera: Annotated[
        str | None, typer.Option(help="A video, camera:0, /dev/video0 or a stream's address to take frames from.")
    ] = None,
    mavlink: Annotated[
        str | None, typer.Option(help="An autopilot to listen to: udp:HOST:PORT, tcp:HOST:PORT or DEVICE,BAUD.")
    ] = None,
    model: Annotated[Path | None, typer.Option(help="A model file to open and run.")] = None,
    drone_home: Annotated[
        Path | None,
        typer.Option(envvar="SKYMEND_DRONE_HOME", help="A drone's directory. Default: that of `drone`, if enrolled."),
    ] = None,
    server_home: Annotated[
        Path | None,
        typer.Option(
            envvar="SKYMEND_SERVER_HOME", help="A server's directory. Default: that of `server`, if it exists."
        ),
    ] = None,
    fetch: Annotated[bool, typer.Option("--fetch", help="Download the backbone if it is not in the cache.")] = False,
    preset: Preset = "fast",
    as_json: AsJson = False,
) -> None:
    """Check the machine, camera, backbone, certificates and connection, with a hint for each failure."""
    from skymend.api.doctor import doctor

    with show_progress() as progress:
        checkup = doctor(
            drone_home=drone_home or (drone.HOME if (drone.HOME / "drone.json").exists() else None),
            server_home=server_home or (server.HOME if (server.HOME / "server.toml").exists() else None),
            camera=camera,
            mavlink=mavlink,
            model=model,
            preset=preset,
            fetch=fetch,
            progress=progress,
        )
    if as_json:
        print_json({"ok": checkup.ok, **asdict(checkup)})
    else:
        name_width = max(len(check.name) for check in checkup.checks)
        for check in checkup.checks:
            print(f"{'FAILED' if check.exit_code else check.state:6}  {check.name:{name_width}}  {check.detail}")
        failed_names = ", ".join(check.name for check in checkup.failed)
        print(f"\nFailed: {failed_names}. Each line has a hint." if failed_names else "\nNothing failed.")
    raise typer.Exit(checkup.failed[0].exit_code if checkup.failed else 0)
