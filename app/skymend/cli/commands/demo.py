"""`skymend demo`."""

from pathlib import Path
from typing import Annotated

import typer

from skymend.cli.terminal import AsJson, print_json, show_progress

app = typer.Typer()


@app.command("demo", epilog="Example: skymend demo --out out/demo")
def run_demo(
    out: Annotated[Path, typer.Option(metavar="DIR", help="The directory to write.")] = Path("skymend-demo"),
    as_json: AsJson = False,
) -> None:
    """Federate four drones, inspect a flight and plan missions, on a generated town."""
    from skymend.demonstration.entry_point import demo, get_next_commands
    from skymend.demonstration.pipeline import NEW_OBJECT, REVISIT_COUNT, SHOT_COUNT

    with show_progress() as progress:
        result = demo(out, progress=progress)
    true_defect_count = len(result.town.defects)
    if as_json:
        paths = {"out": out, "report": result.report, "model": out / "town.model"}
        counts = {"known_defects": true_defect_count, "found": result.found, "false_alarms": result.false_alarms}
        print_json({**paths, "generated": True, **counts, "seconds": round(result.seconds, 1)})
        return
    print(f"1. Four drones trained one model in {result.fleet.rounds} encrypted rounds, and shared no image.")
    print(f"2. {SHOT_COUNT} images added a new object, {NEW_OBJECT} arrays.")
    print(
        f"3. In a flight over another town it found {result.found} of {true_defect_count} defects "
        f"(false: {result.false_alarms})."
    )
    print(f"4. {result.route['flights']} flight logs became a route of {result.route['route_length_m']:.0f} m.")
    print(f"5. A mission revisits the {REVISIT_COUNT} most urgent defects.")
    print("All of this data is generated, so these figures say nothing about real ground.")
    print(f"\nOpen {result.report.absolute()}\n\nNext:")
    for description, command in get_next_commands(out).items():
        print(f"  # {description}\n  {command}")
