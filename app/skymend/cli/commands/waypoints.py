"""`skymend track` and `skymend waypoints`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from skymend.cli.commands.log_options import add_log_options
from skymend.cli.terminal import AsJson, print_json, print_table, show_progress
from skymend_common.utils.errors import InputError

if TYPE_CHECKING:
    from skymend_client.flight_logs.track import LogOptions

app = typer.Typer()


def _make_option(*names: str, metavar: str | None = None, help: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, show_default=False)


@app.command("track", epilog="Example: skymend track flight.ulg --out flight.png")
@add_log_options
def summarize_log(
    log: Annotated[
        Path, typer.Argument(help="A flight log, a video with subtitles, or a directory of geotagged photos.")
    ],
    plot: Annotated[
        Path | None, _make_option("--out", "--plot", metavar="FILE", help="Draw the track to a .png, .svg or .pdf.")
    ] = None,
    log_options: "LogOptions | None" = None,
    as_json: AsJson = False,
) -> None:
    """Summarise a flight log, and plot it."""
    from skymend.api import waypoints as api

    summary = api.track(log, plot=plot, reading=log_options)
    if as_json:
        return print_json(summary)
    print("{}: {}, from {:.6f}, {:.6f} to {:.6f}, {:.6f}".format(log, summary["format"], *summary["bbox"]))
    print(f"Holds: position, {', '.join(summary['fields']) or 'and nothing else'}")
    print(f"Dropped: {summary['dropped_no_fix']} records without a fix, {summary['dropped_jumps']} jumps")
    keys = ("start", "samples", "duration_s", "length_m", "max_height_m")
    rows = [
        ("Whole log", summary),
        *((f"Flight {flight_number}", flight) for flight_number, flight in enumerate(summary["flights"], 1)),
    ]
    print_table(
        (
            "",
            "Start",
            "Fixes",
            "Seconds",
            "Metres",
            f"Top above {summary['height_reference'] or 'take-off'}",
            "Battery",
        ),
        [
            (
                name,
                *(row[key] for key in keys),
                row["battery_percent"] and "{:.0f} to {:.0f}%".format(*row["battery_percent"]),
            )
            for name, row in rows
        ],
    )
    plot_message = f"Wrote {plot}." if plot else "Add --out FILE.png for an image."
    return print(f"{plot_message} For a mission: skymend waypoints {shlex.quote(str(log))} --out route")


def _parse_position(text: str) -> tuple[float, float]:
    try:
        lat, lon = map(float, text.split(","))
    except ValueError:
        raise InputError(
            f"--via must be LAT,LON, such as --via=47.998,9.001, got {text!r}", code="via_invalid_format"
        ) from None
    return lat, lon


@app.command(
    "waypoints",
    epilog="Examples: skymend waypoints logs/*.ulg --out route; "
    "skymend waypoints --revisit inspection --min-grade 3 --out second-look",
)
@add_log_options
def plan_waypoints(
    out: Annotated[
        Path,
        _make_option(metavar="DIR", help="The directory for the candidates, the route, the missions and map.html."),
    ],
    logs: Annotated[list[Path] | None, typer.Argument(help="Logs of one site, or directories of them.")] = None,
    height: Annotated[
        float | None, _make_option(metavar="METRES", help="The height above take-off; never below the logs.")
    ] = None,
    max_height: Annotated[
        float, typer.Option(metavar="METRES", help="The height limit, which --height and --drones may not exceed.")
    ] = 120,
    autopilot: Annotated[
        Literal["px4", "ardupilot"] | None,
        _make_option(help="The autopilot of mission.plan. Default: the one that wrote the logs, or else px4."),
    ] = None,
    speed: Annotated[
        float | None, _make_option(metavar="M/S", help="Default: the logs' cruising speed, up to 15.")
    ] = None,
    tolerance: Annotated[
        float | None,
        _make_option(
            metavar="METRES", help="The route simplification tolerance. Default: 2, and less between close lanes."
        ),
    ] = None,
    via: Annotated[
        list[str] | None,
        _make_option(metavar="LAT,LON", help="Fly the shortest flown way through these points. Repeat it."),
    ] = None,
    targets: Annotated[Path | None, _make_option(metavar="FILE", help="Tour these positions (GeoJSON or CSV).")] = None,
    revisit: Annotated[
        Path | None, _make_option(metavar="DIR", help="Tour and photograph an inspection's defects.")
    ] = None,
    defects: Annotated[list[str] | None, _make_option("--defect", metavar="ID", help="Revisit only these.")] = None,
    objects: Annotated[
        list[str] | None, _make_option("--object", metavar="NAME", help="Revisit only roofs, say.")
    ] = None,
    min_grade: Annotated[int, typer.Option(min=1, max=4, help="Revisit only this grade and worse.")] = 1,
    reach: Annotated[
        float | None, _make_option(metavar="METRES", help="How far off flown ground a target may lie.")
    ] = None,
    no_fly: Annotated[list[Path] | None, _make_option(metavar="FILE", help="GeoJSON polygons to stay out of.")] = None,
    site_map: Annotated[
        Path | None, _make_option("--map", metavar="DIR", help="Check clearance above this map.")
    ] = None,
    clearance: Annotated[float, typer.Option(metavar="METRES", help="The minimum height above --map's surface.")] = 5,
    tallest: Annotated[
        float | None,
        _make_option(metavar="METRES", help="With --map: the height above take-off that nothing unmapped exceeds."),
    ] = None,
    land_at_end: Annotated[
        bool, _make_option("--land-at-end", help="Land where the logs did, and do not return.")
    ] = False,
    drones: Annotated[int, typer.Option(help="Split the route between this many drones, 5 m apart in height.")] = 1,
    charge: Annotated[float, typer.Option(metavar="PERCENT", help="The battery charge at take-off.")] = 100,
    reserve: Annotated[float, typer.Option(metavar="PERCENT", help="The charge left after the return.")] = 20,
    endurance: Annotated[
        float | None,
        _make_option(metavar="MINUTES", help="Flight time on a full battery. Default: estimated from the logs."),
    ] = None,
    max_items: Annotated[int | None, _make_option(help="Split missions here, not at each format's own limit.")] = None,
    method: Annotated[
        Literal["autoencoder", "dense", "kmeans", "vote", "all"],
        typer.Option(help="The outlier removal method; 'all' removes none."),
    ] = "autoencoder",
    compare: Annotated[
        bool, _make_option("--compare", help="Also score every method by the paper's measures.")
    ] = False,
    cell: Annotated[float, typer.Option(metavar="METRES", help="The GPS error range: the side of a cell.")] = 5,
    steps: Annotated[int, typer.Option(help="Training steps of --method dense.")] = 300,
    seed: Annotated[int, typer.Option(help="The random seed of the networks and k-means.")] = 0,
    log_options: "LogOptions | None" = None,
    as_json: AsJson = False,
) -> None:
    """Turn repeated flights into candidate waypoints, a route and missions to fly."""
    from skymend.api import waypoints as api

    if compare and not logs:
        raise InputError("--compare needs several flights of one route: give their logs", code="compare_no_logs")
    options = api.PlanOptions(
        method=method,
        cell_m=cell,
        tolerance_m=tolerance,
        height_m=height,
        speed_m_s=speed,
        via=tuple(map(_parse_position, via or ())),
        reach_m=reach,
        land_at_end=land_at_end,
        drones=drones,
        charge_percent=charge,
        reserve_percent=reserve,
        endurance_min=endurance,
        max_items=max_items,
        dense_steps=steps,
        seed=seed,
        max_height_m=max_height,
        autopilot=autopilot,
    )
    with show_progress() as progress:
        summary = api.waypoints(
            logs or (),
            out,
            options,
            reading=log_options,
            targets=targets,
            no_fly=no_fly or (),
            revisit=revisit,
            defects=defects or (),
            objects=objects or (),
            min_grade=min_grade,
            site_map=site_map,
            clearance_m=clearance,
            tallest_m=tallest,
            progress=progress,
        )
        if compare:
            summary["comparison"] = api.compare_waypoints(logs or (), options, reading=log_options, progress=progress)
    if as_json:
        print_json(summary)
    else:
        _print_plan(summary, out)


def _print_plan(summary: dict[str, Any], out: Path) -> None:
    print(
        "Flights: {flights}, with {positions:,} positions; {rejected_m:,} m rejected as errors\n"
        "Candidates: {candidates:,}\n"
        "Route: {route_length_m:,.0f} m, simplified within {tolerance_m:g} m, "
        "at {min_height_m:g} to {max_height_m:g} m above {heights_above} and {speed_m_s:g} m/s".format(**summary)
    )
    print_table(
        ("Mission", "Items", "Metres", "Minutes", "Battery %", "Targets"),
        [
            (
                sortie["name"],
                sortie["items"],
                round(sortie["length_m"]),
                round(sortie["duration_s"] / 60, 1),
                sortie["battery_percent"],
                len(sortie["targets"]) or None,
            )
            for sortie in summary["sorties"]
        ],
    )
    if "comparison" in summary:
        rows = (row.values() for row in summary["comparison"])
        print_table(("Method", "Candidates", "Summed distance, m", "Path, m"), map(list, rows))
    print(f"Wrote the missions to {out}. Check the route in {out / 'map.html'} before you fly it.")
