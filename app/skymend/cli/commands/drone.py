"""`skymend drone`: enrol, run and configure a drone."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from platformdirs import user_data_path

from skymend.cli.commands.fleet_options import Wait, print_result, retry_until_timeout
from skymend.cli.commands.options import FocalLength
from skymend.cli.terminal import AsJson, print_json, print_table
from skymend_common.utils.errors import FleetError, SetupError

if TYPE_CHECKING:
    from skymend.api.drone import Drone

app = typer.Typer(
    help="The companion computer, or a depot laptop: record and inspect flights, and train with a fleet.",
    epilog="Example: skymend drone join north-1.invitation && skymend drone run labelled",
    no_args_is_help=True,
)
HOME = user_data_path("skymend") / "drone"
Home = Annotated[Path, typer.Option(envvar="SKYMEND_DRONE_HOME", help="The drone's directory.")]
Address = Annotated[str | None, typer.Option(help="The server's HOST:PORT, if not the invitation's.")]
Data = Annotated[
    list[Path] | None, typer.Argument(help="Labelled directories to train on. They are saved in the settings.")
]
Threads = Annotated[int | None, typer.Option(help="The maximum number of training threads; initially 1. It is saved.")]
Memory = Annotated[int | None, typer.Option(help="The memory limit for training, in MB; initially 2000. It is saved.")]
SystemId = Annotated[int | None, typer.Option(help="The vehicle's MAVLink system id, if the link has several.")]


def _open_drone(home: Path) -> "Drone":
    from skymend.api.drone import Drone

    return Drone(home)


@app.command("join", epilog="Example: skymend drone join north-1.invitation")
def join_fleet(
    invitation: Annotated[str, typer.Argument(help="The text from `skymend server enrol`, or a file that holds it.")],
    address: Address = None,
    home: Home = HOME,
    as_json: AsJson = False,
) -> None:
    """Create this drone's key, pin the server, and redeem the invitation."""
    settings = _open_drone(home).join(invitation, address)
    json_value = {"name": settings.name, "address": settings.address, "home": home}
    print_result(
        as_json, json_value, f"{settings.name} has joined the fleet at {settings.address}. Next: skymend drone run DATA"
    )


@app.command(
    "run", epilog="Example: skymend drone run --camera rpicam --mavlink /dev/serial0,921600 --model town.model"
)
def run_drone(
    data: Data = None,
    camera: Annotated[
        str | None, typer.Option(help="Record and inspect this camera: a stream's address, rpicam or camera:N.")
    ] = None,
    mavlink: Annotated[
        str | None, typer.Option(help="The autopilot: udp:HOST:PORT to listen on, tcp:HOST:PORT or /dev/PORT,BAUD.")
    ] = None,
    model: Annotated[Path | None, typer.Option(help="The model to inspect with. Default: the fleet's.")] = None,
    footage: Annotated[
        Path | None, typer.Option(help="Inspect each video or photo directory that appears here.")
    ] = None,
    logs: Annotated[Path | None, typer.Option(help="Plan a mission from the flight logs here.")] = None,
    out: Annotated[Path | None, typer.Option(help="The directory for all results. Default: HOME/results.")] = None,
    no_fly: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="GeoJSON polygons for the mission to stay out of.")
    ] = None,
    disk_gb: Annotated[float, typer.Option(help="The disk budget of the recorded flights, in GB.")] = 20,
    focal_length: FocalLength = None,
    pitch: Annotated[float | None, typer.Option(help="The camera's pitch in degrees, where -90 is down.")] = None,
    fixed_camera: Annotated[bool, typer.Option("--fixed-camera", help="The camera has no gimbal.")] = False,
    video_delay: Annotated[float, typer.Option(help="The seconds by which the video lags the telemetry.")] = 0,
    port: Annotated[int, typer.Option(help="The port of the live results on 127.0.0.1; 0 for any free one.")] = 50071,
    system_id: SystemId = None,
    gimbal_id: Annotated[int | None, typer.Option(help="The gimbal's MAVLink id. Default: the lowest.")] = None,
    camera_id: Annotated[int | None, typer.Option(help="The camera's MAVLink id. Default: the lowest.")] = None,
    threads: Threads = None,
    memory_mb: Memory = None,
    home: Home = HOME,
) -> None:
    """Record and inspect each flight, update the mission after landing, and train with the fleet on the ground."""
    flight_options: dict[str, Any] = {}
    if camera or mavlink:
        from skymend_client.sources.frame import Rig
        from skymend_client.sources.live.stream import Live
        from skymend_client.sources.live.vehicle import DeviceSelection

        flight_options = {
            "camera": camera,
            "live": Live(mavlink, delay_s=video_delay, port=port),
            "rig": Rig(focal_length, pitch, fixed=fixed_camera),
            "devices": DeviceSelection(system_id, gimbal_id, camera_id),
            "disk_gb": disk_gb,
        }
    _open_drone(home).run(
        footage,
        logs,
        out,
        pictures=data or (),
        model=model,
        no_fly=no_fly or (),
        threads=threads,
        memory_mb=memory_mb,
        **flight_options,
    )


@app.command("configure", epilog="Example: skymend drone configure --smallest-cohort 5")
def configure_drone(
    data: Data = None,
    threads: Threads = None,
    memory_mb: Memory = None,
    min_cohort_size: Annotated[
        int | None, typer.Option("--smallest-cohort", help="Reject secure aggregation over fewer drones; at least 3.")
    ] = None,
    roster: Annotated[
        str | None,
        typer.Option(help="Aggregate only with these fingerprints, separated by commas; '' removes the limit."),
    ] = None,
    backbone: Annotated[str | None, typer.Option(help="Accept the backbone with this digest instead.")] = None,
    epsilon_budget: Annotated[
        float | None, typer.Option(help="Require differential privacy, up to this epsilon; 0 turns it off.")
    ] = None,
    share_rare_labels: Annotated[
        bool | None,
        typer.Option(help="Let a label's images enter a batch even if fewer than three of its drones hold that label."),
    ] = None,
    address: Address = None,
    home: Home = HOME,
    as_json: AsJson = False,
) -> None:
    """Change the owner's limits, and print the settings. A running drone applies them immediately."""
    settings = _open_drone(home).configure(
        data,
        threads=threads,
        memory_mb=memory_mb,
        smallest_cohort=min_cohort_size,
        epsilon_budget=epsilon_budget,
        roster=roster,
        backbone=backbone,
        share_rare_labels=share_rare_labels,
        address=address,
    )
    print_result(as_json, settings.model_dump(mode="json"), settings.model_dump_json(indent=2))


@app.command("supernode", epilog="Example: skymend drone supernode --superlink 127.0.0.1:8000 --insecure")
def serve_superlink(
    superlink: Annotated[str, typer.Option(help="The HOST:PORT of the SuperLink's Fleet API.")],
    insecure: Annotated[bool, typer.Option("--insecure", help="Connect without TLS.")] = False,
    root_certificates: Annotated[Path | None, typer.Option(help="A PEM file with the SuperLink's authority.")] = None,
    private_key: Annotated[Path | None, typer.Option(help="The OpenSSH key of this registered SuperNode.")] = None,
    home: Home = HOME,
) -> None:
    """Train through a Flower SuperLink instead of Skymend's server. It replaces flower-supernode, and is far faster."""
    from skymend.api.supernode import run_supernode

    run_supernode(home, superlink, insecure=insecure, root_certificates=root_certificates, private_key=private_key)


@app.command("pause", epilog="Example: skymend drone pause")
def pause_drone(home: Home = HOME, as_json: AsJson = False) -> None:
    """Stop taking part in training, immediately and across restarts. New models still arrive."""
    name = _open_drone(home).configure(paused=True).name
    print_result(as_json, {"name": name, "paused": True}, f"{name} is paused. To undo that: skymend drone resume")


@app.command("resume", epilog="Example: skymend drone resume")
def resume_drone(home: Home = HOME, as_json: AsJson = False) -> None:
    """Take part in training again."""
    name = _open_drone(home).configure(paused=False).name
    print_result(as_json, {"name": name, "paused": False}, f"{name} takes part again.")


@app.command("leave", epilog="Example: skymend drone leave")
def leave_fleet(home: Home = HOME, as_json: AsJson = False) -> None:
    """Leave the fleet and destroy this drone's key. Its model and its record stay."""
    lines = ["This drone has left the fleet, and its key is gone."]
    if notification_error := _open_drone(home).leave():
        lines.append(f"The server was not notified ({notification_error}). Its operator can revoke the name.")
    print_result(as_json, {"left": True, "server_told": not notification_error}, *lines)


@app.command("status", epilog="Example: skymend drone status --json")
def show_status(
    check: Annotated[bool, typer.Option("--check", help="Fail unless the drone runs and is connected.")] = False,
    wait_s: Wait = 0,
    home: Home = HOME,
    as_json: AsJson = False,
) -> None:
    """Show the drone's connection, images, model and fingerprint."""
    drone = _open_drone(home)

    def get_status() -> dict[str, Any]:
        status = drone.status()
        vehicle = status.get("vehicle", {})
        # Many cameras are off on the ground, so only a flight needs one.
        for name in ("autopilot", *["camera"] * bool(vehicle.get("flight"))) if check or wait_s else ():
            if vehicle.get(name) and not vehicle[name]["connected"]:
                raise SetupError(f"the {name} is not connected: {vehicle[name]['error']}", code=f"{name}_not_connected")
        if (check or wait_s) and not status.get("connected", True) and not vehicle.get("flight"):
            raise FleetError(
                status["trouble"] or "the drone is not connected: start it with `skymend drone run`",
                code="drone_not_connected",
            )
        return status

    status = retry_until_timeout(get_status, wait_s)
    if as_json:
        print_json(status)
        return
    if vehicle := status.get("vehicle"):
        print(f"In flight, so training is paused: {vehicle['flight']}" if vehicle["flight"] else "On the ground")
        for name in ("camera", "autopilot"):
            if device := vehicle[name]:
                print(f"{name.capitalize()}: {'connected' if device['connected'] else 'lost: ' + device['error']}")
    if "name" not in status:
        return
    connection_state = (
        "connected to"
        if status["connected"]
        else "connecting to"
        if status["running"]
        else "not running; its server is"
    )
    print(f"{status['name']}: {connection_state} {status['address']}{', and paused' if status['paused'] else ''}")
    if status["trouble"]:
        print(f"Last error: {status['trouble']}")
    count_prefix = "" if status["picture_count"] is None else f"{status['picture_count']} in "
    print(f"Images: {count_prefix}{', '.join(status['pictures']) or 'no directory yet'}")
    print(f"Model: version {status['model']}, in {status['model_file']}" if status["model_file"] else "Model: none yet")
    print(f"Fingerprint: {status['fingerprint']}")


@app.command("sent", epilog="Example: skymend drone sent --all")
def show_sent_messages(
    every_message: Annotated[bool, typer.Option("--all", help="One line per message, with its SHA-256.")] = False,
    home: Home = HOME,
    as_json: AsJson = False,
) -> None:
    """Read the record of everything that this drone has sent."""
    rows = _open_drone(home).sent(every_message)
    if as_json:
        print_json(rows)
    else:
        print_table(list(rows[0]) if rows else [], (list(row.values()) for row in rows))
