"""Label images and correct inspections in a browser."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from skymend_client.flight_logs.track import LogOptions
from skymend_client.review.session import ReviewCommands, ReviewSession
from skymend_client.review.web.app import create_review_app
from skymend_client.sources.factory import FlightLog
from skymend_common.web.serving import ServedPage, serve_app


@dataclass(frozen=True)
class ReviewPage(ServedPage):
    """A served review page, with the session that holds its state."""

    session: ReviewSession


@contextmanager
def review(
    source: Path | str,
    labels: Path | str,
    *,
    model: Path | str | None = None,
    route: Path | str | None = None,
    tile_m: float | None = None,
    log: Path | str | None = None,
    offset_s: float | None = None,
    log_options: LogOptions | None = None,
    port: int = 0,
) -> Iterator[ReviewPage]:
    """Serve the review page for `source` while the `with` block runs, and add its labels to the directory `labels`.

    The page's URL is the `address` of the yielded value, on `port` of 127.0.0.1; 0 selects a free port. On exit, an
    inspection's report is brought up to date.

    - `source` is an inspection's directory, a video, photos, an orthophoto, or a directory that `waypoints` wrote.
    - `model` is the model to correct, by default the inspection's own.
    - `route` is a directory from `waypoints` to show too.
    - `tile_m`, `log`, `offset_s` and `log_options` are as in `inspect`.
    """
    model, route, log = (Path(path) if path else None for path in (model, route, log))
    flight_log = FlightLog(log, offset_s, log_options or LogOptions())
    commands = ReviewCommands(_plan_revisit, _run_inspection)
    session = ReviewSession(Path(source), Path(labels), commands, model, route, tile_m, flight_log)
    with session, serve_app(create_review_app(session), port) as page:
        yield ReviewPage(page.origin, page.guard, session)


def _plan_revisit(inspection_directory: Path, output_directory: Path) -> None:
    from skymend.api.waypoints import waypoints

    waypoints([], output_directory, revisit=inspection_directory)


def _run_inspection(model_path: Path, source: str, output_directory: Path, **options: Any) -> None:
    from skymend.api.inspection import inspect

    inspect(model_path, source, output_directory, **options)
