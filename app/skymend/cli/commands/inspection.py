"""`skymend inspect`, `skymend compare` and `skymend report`."""

import re
import shlex
import sys
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from skymend.cli.commands.log_options import add_log_options
from skymend.cli.commands.options import (
    FocalLength,
    ModelFile,
    Offset,
    PaperRule,
    Threads,
    Thresholds,
    TileMetres,
    VideoLog,
)
from skymend.cli.terminal import AsJson, print_json, print_table, show_progress
from skymend_common.utils.errors import InputError

if TYPE_CHECKING:
    from skymend_client.flight_logs.track import LogOptions
    from skymend_client.inspection.results.repair_plan import RepairPlan

app = typer.Typer()

_MAX_PRINTED_ROWS = 10

AssetsFile = Annotated[
    Path | None, typer.Option(help="Your footprints and road centre lines: GeoJSON, a GeoPackage or a shapefile.")
]
AssetIdField = Annotated[
    str | None, typer.Option("--asset-id", metavar="FIELD", help="The attribute of --assets that holds the ids.")
]
SectionLength = Annotated[
    float | None,
    typer.Option(metavar="METRES", help="Cut roads into sections. Default: 50, but your centre lines stay whole."),
]
PricesFile = Annotated[Path | None, typer.Option(help="A CSV of damage_type, unit and price, for costs.")]


@app.command("inspect", epilog="Example: skymend inspect town.model DJI_0042.MP4 --log DJI_0042.SRT --out flight")
@add_log_options
def inspect_flight(
    model: ModelFile,
    source: Annotated[
        str, typer.Argument(help="A video, a directory of photos, a GeoTIFF, an rtsp:// address or camera:0.")
    ],
    out: Annotated[Path, typer.Option(help="The directory for report.html, defects.geojson and defects.csv.")],
    log: VideoLog = None,
    offset: Offset = None,
    regions: Annotated[Path | None, typer.Option(help="GeoJSON polygons to give statistics for.")] = None,
    assets: AssetsFile = None,
    asset_id: AssetIdField = None,
    section_length: SectionLength = None,
    prices: PricesFile = None,
    previous: Annotated[
        list[Path] | None, typer.Option(help="An earlier inspection of the site, whose review decisions carry over.")
    ] = None,
    site_map: Annotated[
        Path | None, typer.Option("--map", help="The site's map, for true positions and slopes.")
    ] = None,
    every_frame: Annotated[
        bool, typer.Option("--every-frame", help="Analyse every frame, and reuse no result.")
    ] = False,
    annotate: Annotated[bool, typer.Option("--annotate", help="Also write annotated.mp4.")] = False,
    tile_m: TileMetres = None,
    grid: Annotated[
        str | None, typer.Option(help="Cut each frame into COLUMNSxROWS tiles; the paper's is 4x4.")
    ] = None,
    paper_rule: PaperRule = False,
    threshold: Thresholds = None,
    focal_length: FocalLength = None,
    pitch: Annotated[float | None, typer.Option(help="The camera's pitch in degrees; -90 is straight down.")] = None,
    height: Annotated[float | None, typer.Option(help="Metres above the ground, instead of the log's.")] = None,
    fixed_camera: Annotated[
        bool, typer.Option("--fixed-camera", help="The camera has no gimbal, and tilts with the airframe.")
    ] = False,
    mavlink: Annotated[
        str | None, typer.Option(help="Live telemetry: udp:127.0.0.1:14550, tcp:HOST:PORT or /dev/ttyAMA0,921600.")
    ] = None,
    duration: Annotated[float | None, typer.Option(help="Seconds to inspect a stream for. Default: to Ctrl-C.")] = None,
    video_delay: Annotated[float, typer.Option(help="Seconds by which a stream lags its telemetry.")] = 0.0,
    replay: Annotated[bool, typer.Option("--replay", help="Play a video in real time, as a live source.")] = False,
    port: Annotated[
        int, typer.Option(help="The port of a live run's gRPC service on 127.0.0.1; 0 selects a free one.")
    ] = 50071,
    log_options: "LogOptions | None" = None,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Turn a flight into a repair list that counts each defect once."""
    from skymend.api import inspection as api
    from skymend_client.imaging.grades import RatioRule
    from skymend_client.inspection.outputs.exports import build_defect_rows
    from skymend_client.inspection.results.assessment import describe_assessed_fraction
    from skymend_client.inspection.results.repair_plan import build_repair_plan

    with show_progress() as progress:
        inspection = api.inspect(
            model,
            source,
            out,
            log=log,
            offset_s=offset,
            log_options=log_options,
            regions=regions,
            assets=assets,
            asset_id_field=asset_id,
            section_length_m=section_length,
            prices=prices,
            previous=previous or (),
            site_map=site_map,
            every_frame=every_frame,
            annotate=annotate,
            tile_m=tile_m,
            grid=_parse_grid(grid),
            rule=RatioRule.parse(threshold or []) if paper_rule or threshold else None,
            rig=api.Rig(focal_length, pitch, height, fixed_camera),
            live=api.Live(mavlink, duration, video_delay, port, replay),
            threads=threads,
            progress=progress,
            announce=lambda address: print(f"Results stream over gRPC at {address}", file=sys.stderr, flush=True),
        )
    plan = build_repair_plan(out, inspection)
    defects = plan.defects
    if as_json:
        summary = inspection.model_dump(
            include={"assessed_fraction", "complete", "frames_read", "frames_analysed", "seconds", "notes"}
        )
        located_count = sum(defect.located for defect in defects)
        summary |= {"assets": len(plan.assets), "total_cost": plan.total_cost}
        print_json({"defects": len(defects), "located": located_count, **summary, **_get_output_paths(out)})
    else:
        position_columns = (
            ("length_m", "area_m2", "latitude", "longitude")
            if any(defect.located for defect in defects)
            else ("length_px", "area_px", "x_px", "y_px")
        )
        columns = "id", "asset_id", "object", "damage_type", "severity", *position_columns
        if rows := build_defect_rows(defects[:_MAX_PRINTED_ROWS], inspection.frame):
            print_table(columns, ([row[column] for column in columns] for row in rows))
        print(f"Defects: {len(defects)}, from {inspection.frames_analysed} of {inspection.frames_read} frames.")
        print(describe_assessed_fraction(inspection.assessed_fraction))
        _print_asset_summary(plan)
        _print_output_paths(out)
        print(f"Next: skymend review {shlex.quote(str(out))} --labels labels")
    if inspection.interrupted:
        raise typer.Exit(130)


@app.command("compare", epilog="Example: skymend compare spring autumn --out changes")
def compare_inspections(
    before: Annotated[Path, typer.Argument(help="The earlier inspection's directory.")],
    after: Annotated[Path, typer.Argument(help="The later inspection's directory.")],
    out: Annotated[Path | None, typer.Option(help="The directory for changes.html, .geojson and .csv.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show what is new, grown or repaired between two flights, and what was not seen."""
    from skymend.api import inspection as api
    from skymend_client.inspection.outputs.changes import build_change_rows, describe_assessed_ground

    result = api.compare(before, after, out)
    output_paths = (
        {"report": out / "changes.html", "geojson": out / "changes.geojson", "csv": out / "changes.csv"} if out else {}
    )
    if as_json:
        summary = {"counts": result.counts, "changes": build_change_rows(result), "notes": result.notes}
        dates = {"flown_before": result.before.flown, "flown_after": result.after.flown}
        print_json(summary | {key: flown and flown.isoformat() for key, flown in dates.items()} | output_paths)
        return
    columns = "status", "object", "area_before_m2", "area_after_m2", "latitude", "longitude"
    if rows := [row for row in build_change_rows(result) if row["status"] != "unchanged"][: 3 * _MAX_PRINTED_ROWS]:
        print_table(columns, ([row[column] for column in columns] for row in rows))
    counts = ", ".join(f"{count} {status}" for status, count in result.counts.items() if count)
    print(*result.notes, f"{counts or 'Neither flight lists damage'}.", describe_assessed_ground(result), sep="\n")
    if out:
        print(f"Wrote {output_paths['report']}, with changes.geojson and changes.csv beside it.")


@app.command("report", epilog="Example: skymend report flight")
def write_report(
    directory: Annotated[Path, typer.Argument(help="An inspection's directory.")],
    assets: AssetsFile = None,
    asset_id: AssetIdField = None,
    section_length: SectionLength = None,
    prices: PricesFile = None,
    as_json: AsJson = False,
) -> None:
    """Write an inspection's report and exports again: with new assets or prices, or after a power loss."""
    from skymend.api import inspection as api

    api.report(directory, assets=assets, asset_id_field=asset_id, section_length_m=section_length, prices=prices)
    if as_json:
        print_json(_get_output_paths(directory))
    else:
        if assets or section_length or prices:
            _print_asset_summary(api.load_repair_plan(directory))
        _print_output_paths(directory)


def _print_asset_summary(plan: "RepairPlan") -> None:
    counts = Counter(row.rating for row in plan.assets)
    ratings = ", ".join(f"{count} {rating}" for rating, count in counts.items())
    print(f"Assets: {len(plan.assets)} ({ratings})." if counts else "Assets: 0.")
    if plan.total_cost is not None:
        amount = f"{plan.total_cost:,.2f} {plan.inspection.currency or ''}".strip()
        omission = f", without {plan.unpriced_count} defects that have no price or no quantity"
        print(f"Cost: {amount}{omission if plan.unpriced_count else ''}.")


def _get_output_paths(directory: Path) -> dict[str, Path]:
    return {
        "report": directory / "report.html",
        "geojson": directory / "defects.geojson",
        "csv": directory / "defects.csv",
    }


def _print_output_paths(directory: Path) -> None:
    print(f"Wrote {directory / 'report.html'}, with defects.csv, assets.csv, GeoJSON and a workbook beside it.")


def _parse_grid(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"(\d+) ?[xX] ?(\d+)", text)):
        raise InputError(f"--grid must be COLUMNSxROWS, such as 4x4, got {text!r}", code="grid_invalid_format")
    return int(match[1]), int(match[2])
