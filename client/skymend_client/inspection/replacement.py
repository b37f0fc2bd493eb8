"""Decide whether a run may replace the inspection in its output directory: only if both have the same footage."""

import hashlib
import logging
import os
from pathlib import Path

from skymend_client.inspection.outputs.publish import OUTPUT_FILES
from skymend_client.inspection.results.record import Inspection
from skymend_client.inspection.results.storage import INSPECTION_FILE, load_inspection
from skymend_client.sources.factory import find_photos
from skymend_client.sources.live.camera import is_live_address
from skymend_common.utils.errors import InputError

log = logging.getLogger(__name__)

ARCHIVE_DIRECTORY = "earlier"
_SAMPLE_BYTES = 64 * 1024


def identify_footage(source: Path) -> tuple[str, ...]:
    """Return a digest of each file of `source`, which is a file or a directory of photos, independent of its name."""
    digests = set()
    for path in _list_source_files(source):
        try:
            with path.open("rb") as file:
                head = file.read(_SAMPLE_BYTES)
                size_bytes = file.seek(0, os.SEEK_END)
                file.seek(max(0, size_bytes - _SAMPLE_BYTES))
                digests.add(hashlib.sha256(b"%d %b%b" % (size_bytes, head, file.read())).hexdigest()[:12])
        except OSError:
            continue  # The source reports an unreadable file when it is opened.
    return tuple(sorted(digests))


def holds_other_footage(directory: Path, source: Path, footage: tuple[str, ...]) -> bool:
    """Return whether inspecting `source`, whose digests are `footage`, would destroy a result in `directory`.

    An interrupted inspection of files may be replaced. That of a stream may not, since it cannot be repeated.
    """
    if not (directory / INSPECTION_FILE).exists():
        return False
    inspection = load_inspection(directory, reviewed=False)
    if is_live_address(inspection.source):
        return True
    return _is_finished(directory, inspection) and not _is_same_footage(inspection, source, footage)


def protect_inspection(directory: Path, source: Path | None, footage: tuple[str, ...]) -> None:
    """Raise `InputError` if `directory` holds an inspection of other footage than `source`.

    `source` is None for a stream. A flight must not go uninspected, so the earlier inspection is archived instead.
    """
    if source is None:
        if (directory / INSPECTION_FILE).exists():
            _archive_inspection(directory)
    elif footage and holds_other_footage(directory, source, footage):
        previous_source = load_inspection(directory, reviewed=False).source
        raise InputError(
            f"{directory} holds the inspection of other footage ({previous_source}), which is never replaced: "
            "choose another --out, or delete that directory",
            code="output_other_footage",
        )


def _list_source_files(source: Path) -> list[Path]:
    return find_photos(source) if source.is_dir() else [source] if source.is_file() else []


def _is_finished(directory: Path, inspection: Inspection) -> bool:
    """A truncated video gives an incomplete inspection with a report. A killed run leaves no report."""
    return inspection.complete or (not inspection.interrupted and (directory / "report.html").exists())


def _is_same_footage(inspection: Inspection, source: Path, footage: tuple[str, ...]) -> bool:
    """Photos may have been added to `source`, and a minority removed from the same directory."""
    is_same_path = Path(inspection.source) == source.absolute()
    if inspection.footage:
        shared_fraction = len(set(inspection.footage) & set(footage)) / len(inspection.footage)
        return shared_fraction == 1 or (is_same_path and shared_fraction > 0.5)
    # Release 0.2.0 stored no digests. Copying a file sets its status change time, whatever its modification time.
    created_s = inspection.created.timestamp()
    return is_same_path and all(path.stat().st_ctime <= created_s for path in _list_source_files(source))


def _archive_inspection(directory: Path) -> None:
    """Move the inspection in `directory` to a subdirectory. An interrupted move is completed by the next call."""
    inspection = load_inspection(directory, reviewed=False)
    archive = directory / ARCHIVE_DIRECTORY / f"{inspection.created:%Y%m%d-%H%M%S}-{inspection.media.split('-')[-1]}"
    archive.mkdir(parents=True, exist_ok=True)
    for name in (*OUTPUT_FILES, "track.csv", "annotated.mp4", inspection.media, INSPECTION_FILE):
        if (directory / name).exists():
            (directory / name).rename(archive / name)
    log.warning("the previous inspection in %s was moved to %s", directory, archive)
