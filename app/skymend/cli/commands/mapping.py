"""`skymend map`, `skymend fuse` and `skymend render`."""

import statistics
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from skymend.cli.commands.log_options import add_log_options
from skymend.cli.commands.options import FocalLength, Offset, VideoLog
from skymend.cli.terminal import AsJson, print_json, print_table, show_progress

if TYPE_CHECKING:
    from skymend_client.flight_logs.track import LogOptions

app = typer.Typer()

_MAX_PRINTED_ROWS = 20

MapDirectory = Annotated[Path, typer.Argument(metavar="MAP", help="The directory that `skymend map` wrote.")]


@app.command("map", epilog="Example: skymend map survey/photos --out site")
@add_log_options
def make_map(
    sources: Annotated[
        list[Path],
        typer.Argument(
            metavar="PHOTOS_OR_VIDEO...", help="Directories of photos, videos, or an OpenDroneMap or COLMAP project."
        ),
    ],
    out: Annotated[Path, typer.Option(help="The map's directory. Give it again to resume.")],
    detail: Annotated[
        Literal["low", "medium", "high"], typer.Option(help="The resolution of the DSM and orthophoto.")
    ] = "medium",
    gcp: Annotated[Path | None, typer.Option(help="Ground control points, as in OpenDroneMap's gcp_list.txt.")] = None,
    log: VideoLog = None,
    offset: Offset = None,
    focal_length: FocalLength = None,
    photos: Annotated[Path | None, typer.Option(help="An imported project's photos. Default: its images/.")] = None,
    log_options: "LogOptions | None" = None,
    as_json: AsJson = False,
) -> None:
    """Reconstruct a site in 3D: DSM, orthophoto, point cloud and mesh. Needs the map extra."""
    from skymend.api import mapping as api

    with show_progress() as progress:
        site_map = api.make_map(
            sources,
            out,
            detail=detail,
            gcp=gcp,
            log=log,
            offset_s=offset,
            log_options=log_options,
            focal_35mm=focal_length,
            photos=photos,
            progress=progress,
        )
    quality = site_map.quality
    pages = {"report": out / "report.html", "view": out / "view.html"}
    if as_json:
        print_json(
            {
                **quality.model_dump(),
                "crs": site_map.site.crs,
                "has_scale": bool(site_map.site.epsg),
                "out": out,
                **pages,
            }
        )
        return
    if quality.left_out:
        print_table(("Left out", "Why"), list(quality.left_out.items())[:_MAX_PRINTED_ROWS])
    if quality.control:
        rows = ((point.name, *(f"{error:+.3f}" for error in point.error_m)) for point in quality.control)
        print_table(("Control point", "East, m", "North, m", "Up, m"), rows)
    if quality.photos:
        error_suffix = (
            f", reprojection error {quality.reprojection_error_px:.2f} px" if quality.reprojection_error_px else ""
        )
        print(f"Registered {quality.placed} of {quality.photos} photos{error_suffix}.")
    print(
        f"{quality.area:,.0f} m2 in {site_map.site.crs}." if site_map.site.epsg else "Local coordinates, with no scale."
    )
    print(f"Wrote the map to {out}. Open {pages['report']} or {pages['view']}")
    if site_map.site.epsg:
        print(f"Next: skymend inspect MODEL SOURCE --map {out} --out DIR")


@app.command("fuse", epilog="Example: skymend fuse site --inspection flight --video DJI_0042.MP4")
@add_log_options
def fuse_flight(
    site: MapDirectory,
    inspection: Annotated[Path | None, typer.Option(help="An inspection's directory, whose defects to show.")] = None,
    video: Annotated[Path | None, typer.Option(help="A later video to project onto the model.")] = None,
    log: VideoLog = None,
    offset: Offset = None,
    focal_length: FocalLength = None,
    out: Annotated[Path | None, typer.Option(help="The page to write. Default: MAP/view.html.")] = None,
    log_options: "LogOptions | None" = None,
    as_json: AsJson = False,
) -> None:
    """Show defects and a video on a map's 3D model, in an offline page."""
    from skymend.api import mapping as api

    with show_progress() as progress:
        result = api.fuse(
            site,
            video=video,
            inspection=inspection,
            log=log,
            offset_s=offset,
            log_options=log_options,
            focal_35mm=focal_length,
            out=out,
            progress=progress,
        )
    if as_json:
        print_json(asdict(result))
    else:
        print(f"Registered {result.registered} of {result.frames} frames. " * bool(video) + f"Wrote {result.page}")


@app.command("render", epilog="Example: skymend render site --route plan/route.geojson --out views")
@add_log_options
def render_views(
    site: MapDirectory,
    out: Annotated[Path, typer.Option(help="A new directory for the images and views.csv.")],
    route: Annotated[Path | None, typer.Option(help="A GeoJSON line or a flight log. Default: lanes.")] = None,
    height: Annotated[float, typer.Option(help="Metres above the ground.")] = 40.0,
    pitch: Annotated[float, typer.Option(help="The camera's pitch in degrees; -90 is straight down.")] = -90.0,
    spacing: Annotated[float | None, typer.Option(help="Metres between views. Default: no overlap.")] = None,
    width: Annotated[int, typer.Option(help="The width of each image, in pixels.")] = 1280,
    log_options: "LogOptions | None" = None,
    as_json: AsJson = False,
) -> None:
    """Render views of a map along a route, to review, label or inspect."""
    from skymend.api import mapping as api

    with show_progress() as progress:
        flight = api.Flight(height, pitch, spacing, width)
        result = api.render_views(site, out, route=route, log_options=log_options, flight=flight, progress=progress)
    greening_rate = statistics.fmean(result.greening_rates)
    if as_json:
        counts = {"views": len(result.pictures), "skipped": result.skipped}
        print_json({**counts, "greening_rate": greening_rate, "out": out, "table": out / "views.csv"})
    else:
        print(f"Wrote {len(result.pictures)} views to {out}, and skipped {result.skipped} that leave the map.")
        print(
            f"Greening rate {greening_rate:.1%}. For damage and its statistics: skymend inspect MODEL {out} --out DIR"
        )
