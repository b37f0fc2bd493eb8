"""What the parsers of XML exports share."""

import math
import re
from pathlib import Path

from lxml import etree

from skymend_client.datasets.annotations import MAX_COORDINATE_PX, MAX_JSON_BYTES
from skymend_common.utils.errors import InputError
from skymend_common.utils.text import decode_text

_ROOT_TAG = re.compile(rb"<(annotations?)[\s>]")
_HEAD_BYTES = 4096


def read_annotation_xml(path: Path) -> etree._Element | None:
    """Return the root of `path` if it is Pascal VOC's `annotation` or CVAT's `annotations`, and otherwise None."""
    with path.open("rb") as file:
        if not _ROOT_TAG.search(file.read(_HEAD_BYTES).replace(b"\0", b"")):
            return None
    if path.stat().st_size > MAX_JSON_BYTES:
        raise InputError(f"{path} is over 1 GB: export the data set in parts", code="import_xml_too_large")
    # Labelling tools write the system's encoding, often without declaring it.
    parser = etree.XMLParser(encoding="utf-8", resolve_entities=False, no_network=True, remove_comments=True)
    try:
        root = etree.fromstring(decode_text(path.read_bytes(), path).strip().encode(), parser)
    except etree.XMLSyntaxError as error:
        raise InputError(
            f"{path} is not valid XML ({error.msg}): export it again", code="import_xml_invalid"
        ) from error
    return root if root.tag in ("annotation", "annotations") else None


def parse_coordinate(text: str | None, name: str) -> float:
    """Parse the value `text` of the field `name`. Raises ValueError unless it is a number in range."""
    try:
        value = float((text or "").replace(",", "."))
    except ValueError:
        value = math.nan
    if not abs(value) <= MAX_COORDINATE_PX:
        raise ValueError(f"{name} must be a number, got {text!r:.40}")
    return value


def parse_size(width: str | None, height: str | None) -> tuple[int, int] | None:
    """Return the declared size, or None if it is missing or zero."""
    size = round(parse_coordinate(width or "0", "width")), round(parse_coordinate(height or "0", "height"))
    return size if all(size) else None
