"""Read and write an inspection directory: the model's findings, and the append-only log of review changes."""

import codecs
import json
import os
import re
from contextlib import suppress
from pathlib import Path

import pydantic
import shapely.errors

from skymend_client.inspection.results.coverage import Coverage
from skymend_client.inspection.results.record import FORMAT_VERSION, Defect, Inspection
from skymend_client.inspection.results.repair_plan import RepairPlan, build_repair_plan
from skymend_common.utils.atomic import write_atomic
from skymend_common.utils.errors import InputError

INSPECTION_FILE = "inspection.json"
REVIEW_LOG_FILE = "review.jsonl"
_ENTRY_PREFIX = '{"id":'


class _ReviewEntry(pydantic.BaseModel):
    """One line of review.jsonl. The aliases are the stored keys."""

    id: str = pydantic.Field(alias="id")
    defect: Defect | None = pydantic.Field(alias="defect")


def save_inspection(directory: Path, inspection: Inspection) -> None:
    write_atomic(directory / INSPECTION_FILE, inspection.model_dump_json(by_alias=True))


def load_inspection(directory: Path, *, reviewed: bool = True) -> Inspection:
    """Read the inspection in `directory`, replay its review log, and bring the derived fields up to date.

    If `reviewed` is false, the record is returned as the run stored it.
    """
    return load_repair_plan(directory).inspection if reviewed else _read_record(directory)


def _read_record(directory: Path) -> Inspection:
    path = directory / INSPECTION_FILE
    if not path.is_file():
        raise InputError(
            f"{directory} holds no inspection: give the --out directory of `skymend inspect`",
            code="inspection_not_found",
        )
    content = path.read_bytes().removeprefix(codecs.BOM_UTF8)
    try:
        try:
            inspection = Inspection.model_validate_json(content)
        except pydantic.ValidationError:
            _check_version(path, json.loads(content)["version"])
            raise
    except (ValueError, KeyError, TypeError, shapely.errors.ShapelyError):
        raise InputError(
            f"{path} is corrupt: restore it, or run `skymend inspect` again", code="inspection_corrupt"
        ) from None
    _check_version(path, inspection.version)
    if inspection.assessed_fraction is None:  # Release 0.2.0 did not store it.
        with suppress(InputError):
            coverage = Coverage.load(directory, inspection)
            inspection = inspection.model_copy(
                update={"assessed_fraction": coverage.assessed_fraction if coverage else 0.0}
            )
    return inspection


def load_repair_plan(directory: Path) -> RepairPlan:
    """Read the inspection in `directory`, replay its review log, and return its plan."""
    inspection = _read_record(directory)
    defects: dict[str, Defect | None] = {defect.id: defect for defect in inspection.defects}
    defects.update((entry.id, entry.defect) for entry in _read_review_log(directory))
    return build_repair_plan(
        directory, inspection.model_copy(update={"defects": tuple(filter(None, defects.values()))})
    )


def save_review(directory: Path, defect_id: str, defect: Defect | None) -> None:
    """Durably append `defect` as the new state of `defect_id`.

    None withdraws an added defect. Appending an earlier state is an undo.
    """
    line = _ReviewEntry(id=defect_id, defect=defect).model_dump_json(by_alias=True)
    with (directory / REVIEW_LOG_FILE).open("ab", buffering=0) as log:
        log.write(f"\n{line}\n".encode())  # The leading newline terminates a line that a crash left truncated.
        os.fsync(log.fileno())


def has_review(directory: Path) -> bool:
    return (directory / REVIEW_LOG_FILE).is_file() or any((directory / "review").glob("*"))


def _read_review_log(directory: Path) -> list[_ReviewEntry]:
    path = directory / REVIEW_LOG_FILE
    lines = path.read_text("utf-8-sig", "replace").split("\n") if path.is_file() else []
    entries = []
    for line_number, line in enumerate(map(str.strip, lines), 1):
        if not line:
            continue
        try:
            entries.append(_ReviewEntry.model_validate_json(line))
        except (ValueError, shapely.errors.ShapelyError):
            if not _is_truncated_entry(line):
                raise InputError(
                    f"{path} is corrupt at line {line_number}: restore it, or delete that line",
                    code="review_log_corrupt",
                ) from None
    return entries


def _is_truncated_entry(line: str) -> bool:
    """Return whether `line` is a partial write, which was never acknowledged. A power cut may pad it with zeros."""
    line = line.strip("\0")
    structure = re.sub(r'"(?:[^"\\]|\\.?)*"?', "", line)  # A user's type or asset id may contain braces.
    is_unclosed = structure.count("{") > structure.count("}")
    return _ENTRY_PREFIX.startswith(line) or (line.startswith(_ENTRY_PREFIX) and is_unclosed)


def _check_version(path: Path, version: int) -> None:
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format {version}, newer than this release's {FORMAT_VERSION}: upgrade Skymend",
            code="inspection_version_unsupported",
        )
