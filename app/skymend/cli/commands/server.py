"""`skymend server`: create, run and manage a fleet's server."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from platformdirs import user_data_path

from skymend.cli.commands.fleet_options import ServerAddress, Wait, print_result, retry_until_timeout
from skymend.cli.commands.options import ModelOut, Preset
from skymend.cli.terminal import AsJson, print_json, print_table, show_progress
from skymend_common.secure_aggregation.cohort_sizes import MIN_COHORT_SIZE

if TYPE_CHECKING:
    from skymend.api.server import Operator

app = typer.Typer(
    help="The operator's side: create a server, enrol drones, and manage the fleet's models.",
    epilog="Example: skymend server init --address fleet.example.org:7443",
    no_args_is_help=True,
)
HOME = user_data_path("skymend") / "server"
Home = Annotated[Path, typer.Option(envvar="SKYMEND_SERVER_HOME", help="The server's directory.")]
EnrolmentKey = Annotated[
    Path | None,
    typer.Option(envvar="SKYMEND_ENROLMENT_KEY", help="The key that signs invitations. Default: HOME.enrolment.key."),
]
Name = Annotated[str, typer.Argument(help="The drone's name.")]
BatchId = Annotated[int, typer.Argument(min=1, max=1 << 31, help="The batch's number in `skymend server batches`.")]


def _open_operator(home: Path, enrolment_key: Path | None = None) -> "Operator":
    from skymend.api.server import Operator

    return Operator(home, enrolment_key)


@app.command("init", epilog="Example: skymend server init --address fleet.example.org:7443 --object roof --object road")
def create_server(
    address: ServerAddress = "127.0.0.1:7443",
    objects: Annotated[
        list[str] | None, typer.Option("--object", help="An object to learn. Default: roof, road, lawn, other.")
    ] = None,
    preset: Preset = "fast",
    assignments: Annotated[list[str] | None, typer.Option("--set", help="Any other line of server.toml.")] = None,
    home: Home = HOME,
    enrolment_key: EnrolmentKey = None,
    as_json: AsJson = False,
) -> None:
    """Create the fleet's certificate authority, a commented configuration and its state, and fetch the backbone."""
    from skymend.api.server import init_server, parse_settings

    settings: dict[str, Any] = {"address": address, "preset": preset} | ({"objects": objects} if objects else {})
    settings |= parse_settings(assignments or [])
    key_path = init_server(home, enrolment_key=enrolment_key, **settings)
    settings_path = home / "server.toml"
    print_result(
        as_json,
        {"home": home, "address": settings["address"], "settings": settings_path, "enrolment_key": key_path},
        f"Created a server for {settings['address']}. Its settings are in {settings_path}.",
        f"The enrolment key is {key_path}. Only `enrol` reads it: keep it where the running server cannot.",
        "Next: `skymend server enrol NAME` for each drone, and `skymend server start`.",
    )


@app.command("start", epilog="Example: skymend server start")
def start_server(home: Home = HOME) -> None:
    """Serve the fleet, and train when a batch is sealed, or on request."""
    from skymend.api.server import run_server

    run_server(home)


@app.command("upgrade", epilog="Example: skymend server upgrade")
def upgrade_fleet_backbone(home: Home = HOME, as_json: AsJson = False) -> None:
    """Adopt the backbone that segments scenes, in a fleet that was created without it, and print its digest."""
    from skymend.api.server import upgrade_server

    digest = upgrade_server(home)
    print_result(
        as_json,
        {"backbone": digest},
        f"The fleet's backbone is {digest}. If its drones have not accepted it yet:",
        "1. Restart the server.",
        f"2. Have each owner run: skymend drone configure --backbone {digest}",
        "3. Run: skymend server train",
    )


@app.command("enrol", epilog="Example: skymend server enrol north-1 --out north-1.invitation")
def enrol_drone(
    name: Name,
    hours: Annotated[float, typer.Option(help="How many hours the invitation lasts.")] = 72,
    out: Annotated[Path | None, typer.Option(help="Write it to a file that only you can read.")] = None,
    home: Home = HOME,
    enrolment_key: EnrolmentKey = None,
    as_json: AsJson = False,
) -> None:
    """Print a secret, single-use invitation for `skymend drone join`."""
    from skymend_common.utils.atomic import write_atomic

    invitation = _open_operator(home, enrolment_key).invite(name, hours)
    if out is None:
        print_result(as_json, {"name": name, "invitation": invitation}, invitation)
        return
    write_atomic(out, invitation + "\n", 0o600)
    print_result(as_json, {"name": name, "out": out}, f"Wrote {out}. Next, on the drone: skymend drone join {out.name}")


@app.command("revoke", epilog="Example: skymend server revoke north-1")
def revoke_drone(name: Name, home: Home = HOME, as_json: AsJson = False) -> None:
    """Revoke a drone or its invitation, and close its connection."""
    member_count = _open_operator(home).revoke(name)
    lines = [f"Revoked {name}. It keeps the models that it has, and they keep what they learned from it."]
    if (missing_count := max(0, MIN_COHORT_SIZE - member_count)) > 0:
        lines += [
            f"Training has stopped: it needs {MIN_COHORT_SIZE} drones, and the fleet has {member_count}. "
            "Models still reach the others, and rollback and export still work.",
            f"Next: enrol {missing_count} more with `skymend server enrol NAME`.",
        ]
    print_result(as_json, {"revoked": name, "members": member_count, "members_needed": missing_count}, *lines)


@app.command("status", epilog="Example: skymend server status --json")
def show_status(home: Home = HOME, as_json: AsJson = False) -> None:
    """Show the drones, the run in progress or what it waits for, and the privacy budget spent."""
    status = _open_operator(home).status()
    if as_json:
        print_json(status)
        return
    training = status["training"]
    privacy = status["privacy"]
    model_description = f"model {status['current_model']}" if status["current_model"] else "no model"
    print(f"Server: {status['address']}, with {model_description}")
    print(f"Objects: {', '.join(status['objects'])}")
    if status["model_error"]:
        print(f"Error: {status['model_error']}")
    if batch_ids := status["quarantined_batches"]:
        print(f"In quarantine: batch {', '.join(map(str, batch_ids))}. See `skymend server batches`.")
    if training["state"] == "training":
        print(f"Training: {training['stage']}, round {training['round']}, {len(training['cohort'])} drones")
    if training["reason"]:
        print(f"{training['state'].capitalize()}: {training['reason']}\nHint: {training['remedy']}")
    if training["awaited"]:
        print(f"Waiting for: {', '.join(training['awaited'])}")
    if privacy["enabled"]:
        print("Privacy: epsilon {epsilon_spent:.2f} of {epsilon_budget:g} spent, at delta {delta:g}".format(**privacy))
    print_table(
        ("drone", "state", "model", "last contact", "MB up", "MB down", "fingerprint", "detail"),
        [
            (
                drone["name"],
                drone["state"],
                drone["model"] or None,
                drone["last_contact"] or None,
                f"{drone['sent_mb']:.1f}",
                f"{drone['received_mb']:.1f}",
                drone["fingerprint"],
                drone["detail"],
            )
            for drone in status["drones"]
        ],
    )


@app.command("train", epilog="Example: skymend server train")
def request_training(home: Home = HOME, as_json: AsJson = False) -> None:
    """Ask the running server to train now, and follow the run. Ctrl-C leaves it running."""
    from skymend.api.server import train_fleet

    with show_progress() as progress:
        model = train_fleet(_open_operator(home), progress)
    if as_json:
        print_json(model)
        return
    _print_models([model])
    if model["promoted"]:
        print(f"Model {model['version']} is current. For a copy: skymend server export --out fleet.model")
    else:
        print(
            f"Model {model['version']} was not promoted. To use it anyway: skymend server rollback {model['version']}"
        )


@app.command("cancel", epilog="Example: skymend server cancel")
def cancel_run(home: Home = HOME, as_json: AsJson = False) -> None:
    """End the run in progress without a model. Sealed batches are kept."""
    run_id = _open_operator(home).cancel_run()
    print_result(
        as_json, {"cancelled": run_id}, "The run is cancelled. A new batch or `skymend server train` starts another."
    )


@app.command("objects", epilog="Example: skymend server objects --add fence")
def list_objects(
    new_names: Annotated[
        list[str] | None, typer.Option("--add", help="An object to add, named as the drones' directory.")
    ] = None,
    home: Home = HOME,
    as_json: AsJson = False,
) -> None:
    """List the objects that the fleet learns, or add one. A running server and its drones apply it immediately."""
    operator = _open_operator(home)
    for name in new_names or []:
        operator.add_object(name)
    names = operator.list_objects()
    print_result(as_json, {"objects": names}, *names)


@app.command("batches", epilog="Example: skymend server batches")
def list_batches(home: Home = HOME, as_json: AsJson = False) -> None:
    """List the sealed batches, each with its drones, its total of images by label, and any reason for quarantine."""
    batches = _open_operator(home).list_batches()
    if as_json:
        print_json(batches)
        return
    if not batches:
        print("No batch is sealed yet. `skymend server status` shows what training waits for.")
        return
    print_table(
        ("batch", "state", "in current model", "sealed", "drones", "training images", "note"),
        [
            (
                batch["batch"],
                batch["state"],
                "yes" if batch["in_current_model"] else "no",
                batch["created"],
                ", ".join(batch["drones"]),
                ", ".join(f"{count} {label}" for label, count in sorted(batch["images"].items())),
                batch["note"],
            )
            for batch in batches
        ],
    )
    if any(batch["state"] == "quarantined" for batch in batches):
        print("Resolve a quarantine with `skymend server accept BATCH` or `skymend server drop BATCH`.")


@app.command("accept", epilog="Example: skymend server accept 2")
def accept_batch(batch: BatchId, home: Home = HOME, as_json: AsJson = False) -> None:
    """Release a batch from quarantine into training."""
    record = _open_operator(home).accept_batch(batch)
    print_result(as_json, record, f"Accepted batch {batch}. The next run uses it, and its model must pass promotion.")


@app.command("drop", epilog="Example: skymend server drop 2")
def drop_batch(batch: BatchId, home: Home = HOME, as_json: AsJson = False) -> None:
    """Permanently remove a batch from training. Its images never enter another batch."""
    record = _open_operator(home).drop_batch(batch)
    lines = [f"Dropped batch {batch}."]
    if record["in_current_model"]:
        lines.append("The current model was trained on it, and stays current until a run replaces it.")
    print_result(as_json, record, *lines)


@app.command("models", epilog="Example: skymend server models")
def list_models(home: Home = HOME, as_json: AsJson = False) -> None:
    """List the model versions, each with its parent, cohort and securely aggregated score."""
    models = _open_operator(home).models()
    if as_json:
        print_json(models)
    else:
        _print_models(models)


def _format_score(scores: dict[str, Any]) -> str | None:
    if (accuracy := scores.get("balanced_accuracy")) is None:
        return None
    return f"{accuracy:.0%} +/- {100 * scores['margin']:.0f}" if scores.get("margin") else f"{accuracy:.1%}"


def _print_models(models: list[dict[str, Any]]) -> None:
    print_table(
        ("version", "state", "parent", "created", "balanced accuracy", "batches", "cohort", "note"),
        [
            (
                model["version"],
                ("current" if model["current"] else "earlier" if model["promoted"] else "not promoted")
                + (", file missing" if model["file_missing"] else ""),
                model["parent"] or None,
                model["created"],
                _format_score(model["scores"]),
                ", ".join(map(str, model["batches"])) or None,
                ", ".join(model["cohort"]),
                model["note"],
            )
            for model in models
        ],
    )


@app.command("export", epilog="Example: skymend server export --out fleet.model")
def export_model(
    out: ModelOut,
    version: Annotated[
        int | None, typer.Argument(min=1, max=1 << 31, help="The version. Default: the current one.")
    ] = None,
    home: Home = HOME,
    as_json: AsJson = False,
) -> None:
    """Write a model to a file that works on its own."""
    _open_operator(home).export(out, version)
    print_result(as_json, {"model": out}, f"Wrote {out}. Next: skymend evaluate {out} DATA")


@app.command("rollback", epilog="Example: skymend server rollback 3")
def roll_back_model(
    version: Annotated[
        int | None, typer.Argument(min=1, max=1 << 31, help="The version. Default: the current one's parent.")
    ] = None,
    home: Home = HOME,
    as_json: AsJson = False,
) -> None:
    """Make another version the current model, send it to the drones, and end any run in progress."""
    current_version = _open_operator(home).rollback(version)
    print_result(
        as_json,
        {"current_model": current_version},
        f"Model {current_version} is current. Each drone gets it when it is connected.",
    )


@app.command("audit", epilog="Example: skymend server audit --limit 20")
def show_audit_log(
    limit: Annotated[int, typer.Option(min=1, max=100_000, help="The number of recent events to show.")] = 50,
    home: Home = HOME,
    as_json: AsJson = False,
) -> None:
    """Show the audit log: enrolments, connections, rejections, runs and rollbacks."""
    events = _open_operator(home).audit(limit)[::-1]
    header = ("time", "actor", "action", "detail")
    if as_json:
        print_json(events)
    else:
        print_table(header, ([event[key] for key in header] for event in events))


@app.command("health", epilog="Example: skymend server health --wait 30")
def check_health(wait_s: Wait = 0, home: Home = HOME, as_json: AsJson = False) -> None:
    """Succeed only if the server answers gRPC's health check."""
    retry_until_timeout(_open_operator(home).check_health, wait_s)
    print_result(as_json, {"serving": True}, "serving")


@app.command("console", epilog="Example: skymend server console --no-browser --port 8700")
def serve_console(
    port: Annotated[int, typer.Option(help="The port on 127.0.0.1. By default, a free one.", show_default=False)] = 0,
    browser: Annotated[bool, typer.Option(help="Open the page in a browser.")] = True,
    home: Home = HOME,
    enrolment_key: EnrolmentKey = None,
) -> None:
    """Monitor the fleet in a browser, and invite, revoke, train and roll back from there."""
    import signal
    import sys
    import threading

    from skymend.api.console import console

    stop_event = threading.Event()
    with console(home, enrolment_key=enrolment_key, port=port) as page:
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, lambda *_: stop_event.set())
        print(page.address, flush=True)
        print("Whoever has this address can manage the fleet. Ctrl-C stops only the console.", file=sys.stderr)
        if browser:
            page.open_browser()
        stop_event.wait()
