"""`skymend mission`: send a mission to an autopilot."""

from pathlib import Path
from typing import Annotated

import typer

from skymend.cli.commands.drone import HOME, Home, SystemId
from skymend.cli.commands.fleet_options import print_result
from skymend.cli.terminal import AsJson

_EXAMPLE = "Example: skymend mission upload route/mission.plan --mavlink udp:127.0.0.1:14540"
app = typer.Typer(help="Send a mission to a PX4 or ArduPilot vehicle.", epilog=_EXAMPLE, no_args_is_help=True)


@app.command("upload", epilog=_EXAMPLE)
def upload_mission(
    mission: Annotated[Path, typer.Argument(help="A .plan or .waypoints file, or the --out of `skymend waypoints`.")],
    mavlink: Annotated[
        str | None, typer.Option(help="The autopilot's address. Default: the connection of the running drone service.")
    ] = None,
    system_id: SystemId = None,
    max_distance: Annotated[
        float, typer.Option(metavar="METRES", help="How far the vehicle may stand from the mission's home.")
    ] = 20,
    home: Home = HOME,
    as_json: AsJson = False,
) -> None:
    """Upload a mission and its fence to a disarmed vehicle, and read them back. It never arms or starts anything."""
    from skymend.api import mission as api

    result = api.upload_mission(mission, mavlink, home=home, system_id=system_id, max_distance_m=max_distance)
    json_value = {
        "system_id": result.system_id,
        "autopilot": result.autopilot,
        "items": result.item_count,
        "fence_items": result.fence_item_count,
        "home_distance_m": result.home_distance_m,
    }
    fence = f"{result.fence_item_count} fence items" if result.fence_item_count else "its fence is unchanged"
    print_result(
        as_json,
        json_value,
        f"Vehicle {result.system_id} ({result.autopilot}) holds {result.item_count} mission items, and {fence}.",
        f"They were read back. It is disarmed, {result.home_distance_m:.0f} m from the mission's home.",
    )
