"""What the label files of scenes share: JSON decoding, and the validation of object names."""

import json
import re
from pathlib import Path
from typing import Any

from skymend_common.model.class_names import normalize_class_name
from skymend_common.model.labels import CONDITIONS, UNKNOWN
from skymend_common.utils.errors import InputError
from skymend_common.utils.text import decode_text

MAX_SCENE_OBJECTS = 255
"""An index has 8 bits, and 0 is unlabelled."""
_NAME_PATTERN = re.compile(r"[^/\x00-\x1f\x7f-\x9f\ud800-\udfff]{1,255}")


def read_json_file(path: Path) -> Any:
    """Return the JSON value in `path`. A repeated key is an error, since its earlier labels would be lost."""

    def create_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        members: dict[str, Any] = {}
        for key, value in pairs:
            if key in members:
                raise ValueError(f"the key {key!r} is repeated")
            members[key] = value
        return members

    try:
        return json.loads(decode_text(path.read_bytes(), path), object_pairs_hook=create_object)
    except OSError as error:
        raise InputError(
            f"{path} cannot be read ({error.strerror}): restore it", code="scene_labels_unreadable"
        ) from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}): correct it", code="scene_labels_malformed") from error


def validate_object_name(name: object, location: str) -> str:
    """Return `name` normalized. `location` names its file and entry in an error message."""
    normalized = normalize_class_name(name) if isinstance(name, str) else ""
    if not _NAME_PATTERN.fullmatch(normalized):
        raise InputError(
            f"{location}: an object name must be 1 to 255 printable characters without '/', got {name!r:.60}",
            code="scene_object_name_invalid",
        )
    if normalized in (UNKNOWN, *CONDITIONS):
        raise InputError(
            f"{location}: {normalized!r} is reserved, so it cannot name an object: use another name, such as 'other'",
            code="scene_object_name_reserved",
        )
    return normalized
