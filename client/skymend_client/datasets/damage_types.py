"""The damage types of labelled images: `types.json` beside them, or the names in a scene's `boxes.json`."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from skymend_client.datasets.label_files import read_json_file
from skymend_client.datasets.label_mapping import tokenize_label
from skymend_client.datasets.scene_annotations import normalize_file_key
from skymend_client.imaging.images import Region
from skymend_common.utils.atomic import write_atomic
from skymend_common.utils.errors import InputError

TYPES_NAME = "types.json"
_MAX_COORDINATE_PX = 1e9
_MAX_NAME_LENGTH = 60
_SYNONYMS = {
    "d00": "longitudinal crack",
    "d10": "transverse crack",
    "d20": "alligator crack",
    "d40": "pothole",
    "collapsed": "collapse",
    "pot hole": "pothole",
    "lateral crack": "transverse crack",
    "fatigue crack": "alligator crack",
}
"""The codes are those of the RDD data sets."""
_GENERIC_PATTERN = r"((road|roof|lawn) )?(crack|damage|damaged|defect|defective|cracked)?"


class TypedBox(NamedTuple):
    damage_type: str
    region: Region | None
    """None is the whole image."""


def normalize_damage_type(label: str) -> str:
    """Return `label` as a type, such as "alligator crack" for "Alligator_Cracking", or "" if it names just damage."""
    name = re.sub(r"\b(crack|pothole|repair|damage|defect)(s|ing)$", r"\1", " ".join(tokenize_label(label)))
    return "" if re.fullmatch(_GENERIC_PATTERN, name) else _SYNONYMS.get(name, name)[:_MAX_NAME_LENGTH]


def write_type_file(directory: Path, boxes_by_name: Mapping[str, Sequence[TypedBox]]) -> None:
    """Write the boxes of each image of `directory` to its `TYPES_NAME`, one image per line."""
    rows = {name: [[box.damage_type, *(box.region or ())] for box in boxes] for name, boxes in boxes_by_name.items()}
    lines = (f"{json.dumps(name)}: {json.dumps(rows[name], ensure_ascii=False)}" for name in sorted(rows))
    write_atomic(directory / TYPES_NAME, "{\n" + ",\n".join(lines) + "\n}\n")


def read_type_file(path: Path) -> dict[str, list[TypedBox]]:
    """Return the boxes in `path` by normalised file name. An image's entry is a type, or a list of typed boxes."""
    document = read_json_file(path)
    if not isinstance(document, dict):
        raise _create_error(path, document)
    return {
        normalize_file_key(name): [_parse_row(path, row) for row in (entry if isinstance(entry, list) else [[entry]])]
        for name, entry in document.items()
    }


def _parse_row(path: Path, row: Any) -> TypedBox:
    if not (isinstance(row, list) and len(row) in (1, 5) and isinstance(row[0], str)):
        raise _create_error(path, row)
    if len(row) == 1:
        return TypedBox(normalize_damage_type(row[0]), None)
    if not all(type(value) in (int, float) and abs(value) < _MAX_COORDINATE_PX for value in row[1:]):
        raise _create_error(path, row)
    left, top, right, bottom = map(round, row[1:])
    if left > right or top > bottom:
        raise _create_error(path, row)
    return TypedBox(normalize_damage_type(row[0]), (left, top, right, bottom))


def _create_error(path: Path, value: object) -> InputError:
    return InputError(
        f'{path} must map each image to a type or to boxes, as in {{"a.jpg": "rust", "b.jpg": [["hole", left, top, '
        f"right, bottom]]}}, got {json.dumps(value):.80}",
        code="damage_types_invalid",
    )
