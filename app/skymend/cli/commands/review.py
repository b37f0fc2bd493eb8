"""`skymend review`."""

import gc
import signal
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from skymend.cli.commands.log_options import add_log_options
from skymend.cli.commands.options import Offset, TileMetres, VideoLog

if TYPE_CHECKING:
    from skymend_client.flight_logs.track import LogOptions

app = typer.Typer()


@app.command("review", epilog="Example: skymend review flight --labels labels")
@add_log_options
def serve_review(
    source: Annotated[
        Path, typer.Argument(help="An inspection, raw video, photos, an orthophoto, or the directory of a route.")
    ],
    labels: Annotated[Path, typer.Option(metavar="DATA", help="The labelled directory to add to. It may be new.")],
    model: Annotated[Path | None, typer.Option(help="The model to correct. By default, the inspection's own.")] = None,
    route: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A directory from `waypoints`, to show too.")
    ] = None,
    tile_m: TileMetres = None,
    log: VideoLog = None,
    offset: Offset = None,
    log_options: "LogOptions | None" = None,
    port: Annotated[int, typer.Option(help="The port on 127.0.0.1. By default, a free one.", show_default=False)] = 0,
    browser: Annotated[bool, typer.Option(help="Open the page in a browser.")] = True,
) -> None:
    """Label footage, or confirm and correct an inspection, in a browser."""
    # Two things would delay the response to a key press: garbage collection over a large inspection, whose objects
    # live until exit anyway, and waiting for the GIL while another thread writes the report.
    gc.disable()
    sys.setswitchinterval(0.001)
    from skymend.api.review import review

    stop_event = threading.Event()
    with review(
        source,
        labels,
        model=model,
        route=route,
        tile_m=tile_m,
        log=log,
        offset_s=offset,
        log_options=log_options,
        port=port,
    ) as page:
        gc.freeze()
        gc.enable()
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, lambda *_: stop_event.set())
        print(page.address, flush=True)
        print(f"Each action is saved immediately in {labels}. Press Ctrl-C to stop.", file=sys.stderr)
        if browser:
            page.open_browser()
        stop_event.wait()
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # A second Ctrl-C does not wait for the report.
    print(*page.session.get_summary_lines(), sep="\n", file=sys.stderr)
