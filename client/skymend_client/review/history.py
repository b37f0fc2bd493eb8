"""The inspections that were reviewed into one labelled directory. Their decisions apply to later ones."""

import json
from pathlib import Path

from skymend_client.inspection.results.storage import INSPECTION_FILE, load_inspection, save_review
from skymend_client.review.carry_over import carry_decisions, load_reviews
from skymend_common.utils.atomic import write_atomic
from skymend_common.utils.errors import InputError

HISTORY_FILE = ".reviews.json"


def list_reviewed_inspections(label_directory: Path) -> list[Path]:
    """Return the directories of the recorded inspections that still exist."""
    return [path for path in _read_history(label_directory) if (path / INSPECTION_FILE).is_file()]


def record_inspection(label_directory: Path, directory: Path) -> None:
    paths = _read_history(label_directory)
    if directory.resolve() not in paths:
        write_atomic(label_directory / HISTORY_FILE, json.dumps([*map(str, paths), str(directory.resolve())]))


def apply_earlier_reviews(label_directory: Path, directory: Path) -> int:
    """Log the decisions of the earlier recorded inspections in the review of `directory`, and return their count."""
    if not (reviews := load_reviews(list_reviewed_inspections(label_directory), directory)):
        return 0
    inspection = load_inspection(directory)
    reviews = {path: earlier for path, earlier in reviews.items() if earlier.created <= inspection.created}
    listed_ids = {defect.id for defect in inspection.defects}
    defects = [
        defect
        for defect in carry_decisions(directory, inspection, reviews)
        if defect.review != "rejected" or defect.id in listed_ids
    ]
    for defect in defects:
        save_review(directory, defect.id, defect)
    return len(defects)


def _read_history(label_directory: Path) -> list[Path]:
    path = label_directory / HISTORY_FILE
    try:
        return [Path(name) for name in json.loads(path.read_bytes())] if path.is_file() else []
    except (ValueError, TypeError):
        raise InputError(
            f"{path} is corrupt: delete it, and give `inspect` the earlier inspections as --previous",
            code="review_history_corrupt",
        ) from None
