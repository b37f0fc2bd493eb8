"""Inspect the footage under review with a newly learned model, and format the equivalent command."""

import itertools
import re
import shlex
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from skymend_client.inspection.options import list_option_arguments, restore_options
from skymend_client.inspection.results.record import Inspection, InspectionOptions
from skymend_client.sources.factory import FlightLog
from skymend_client.sources.live.camera import is_live_address
from skymend_common.utils.errors import InputError

_TRACK_FILE = "track.csv"


@dataclass(frozen=True)
class InspectionRequest:
    """The arguments of `inspect` apart from the model."""

    source: str
    output_directory: Path
    options: dict[str, Any]
    arguments: list[str]
    """`options` on the command line."""

    def format_command(self, model_path: Path) -> str:
        paths = [format_path(path) for path in (model_path, self.source, self.output_directory)]
        return shlex.join(["skymend", "inspect", *paths[:2], *map(format_path, self.arguments), "--out", paths[2]])

    def check_source(self) -> None:
        if is_live_address(self.source):
            raise InputError(
                "A stream cannot be inspected again: use the model on the next flight", code="review_source_is_stream"
            )
        if not Path(self.source).exists():
            raise InputError(
                f"The footage {self.source} has moved: run `skymend inspect` with its new path",
                code="review_footage_missing",
            )


def repeat_inspection(directory: Path, inspection: Inspection) -> InspectionRequest:
    """Return the request that repeats the inspection in `directory` beside it, with its review carried over."""
    options = {**restore_options(inspection), "previous": [directory]}
    arguments = [*list_option_arguments(inspection), "--previous", str(directory)]
    is_video = any(view.time_s is not None for view in inspection.views)
    if inspection.options is None and is_video and (directory / _TRACK_FILE).is_file():
        # Release 0.2.0 did not store the path of the flight log, but it did store the track that it read there.
        options["log"] = directory / _TRACK_FILE
        arguments += ["--log", str(options["log"])]
    stem = re.sub(r"-\d{1,3}$", "", directory.resolve().name) if inspection.previous else directory.resolve().name
    output_directory = find_unused_path(directory.resolve().parent, stem, first_number=2)
    return InspectionRequest(inspection.source, output_directory, options, arguments)


def inspect_footage(source: Path, output_directory: Path, log: FlightLog, tile_m: float | None) -> InspectionRequest:
    """Return the request that inspects the raw footage `source` as it was opened for review."""
    log_path = str(log.path) if log.path else None
    options = InspectionOptions(log=log_path, offset_s=log.offset_s, log_options=asdict(log.options), tile_m=tile_m)
    stub = Inspection.model_construct(options=options)
    return InspectionRequest(str(source), output_directory, restore_options(stub), list_option_arguments(stub))


def find_unused_path(directory: Path, stem: str, suffix: str = "", first_number: int = 1) -> Path:
    paths = (directory / f"{stem}-{number}{suffix}" for number in itertools.count(first_number))
    return next(path for path in paths if not path.exists())


def format_path(path: Path | str) -> str:
    """Return `path` relative to the working directory if it lies under it."""
    return str(Path(path).relative_to(Path.cwd()) if Path(path).is_relative_to(Path.cwd()) else path)
