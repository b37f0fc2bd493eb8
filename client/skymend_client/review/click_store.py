"""The clicks that review saves: a directory of scenes with `clicks.json`, which `train` and a fleet read."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from skymend_client.datasets.label_files import read_json_file
from skymend_client.datasets.label_mapping import LabelMapping, infer_scene_mapping
from skymend_client.datasets.scene_annotations import CLICKS_NAME
from skymend_client.review.labels import CLICK_DIRECTORY, compute_content_key, format_file_name, remove_files
from skymend_common.utils.atomic import write_atomic
from skymend_common.utils.cache import get_cache_directory
from skymend_common.utils.errors import InputError

MAX_CLICK_COUNT = 1000


class Click(NamedTuple):
    object: str
    x: int
    y: int


class ClickStore:
    """The file is the only record, so that two reviews may share `label_directory`."""

    def __init__(self, label_directory: Path) -> None:
        self._label_directory = label_directory
        self._path = label_directory / CLICK_DIRECTORY / CLICKS_NAME

    def read_clicks(self) -> dict[Path, list[Click]]:
        """Return the clicks by image. `LabelStore` has validated the file."""
        document = read_json_file(self._path) if self._path.is_file() else {}
        return {
            self._path.with_name(name): [Click(label, int(x), int(y)) for label, x, y in rows]
            for name, rows in document.items()
            if rows and Path(name).name == name and self._path.with_name(name).is_file()
        }

    def find_image(self, key: str) -> Path | None:
        """Return the stored copy of the image with the content key `key`."""
        return next((path for path in self.read_clicks() if path.stem.endswith(key)), None)

    def change_clicks(self, image_path: Path, name: str, added: Sequence[Click], removed: Sequence[Click]) -> None:
        """Edit the clicks on the image at `image_path`. A copy of it, called `name`, is kept while it has any."""
        for click in added:
            if infer_scene_mapping(click.object) != LabelMapping("object", click.object):
                raise InputError(
                    f"'{click.object}' names damage or a condition, not a surface: outline damage in its own view",
                    code="review_surface_name_invalid",
                )
        content = image_path.read_bytes()
        key = compute_content_key(content)
        lock_name = f"{compute_content_key(os.fsencode(self._path.resolve()))}.lock"
        with FileLock(get_cache_directory("reviews") / lock_name):
            clicks = self.read_clicks()
            path = self.find_image(key) or self._path.with_name(format_file_name(name, key, image_path.suffix))
            clicks[path] = list(dict.fromkeys([*(c for c in clicks.get(path, ()) if c not in removed), *added]))
            if len(added) > len(removed) and sum(map(len, clicks.values())) > MAX_CLICK_COUNT:
                raise InputError(
                    f"{self._path} holds {MAX_CLICK_COUNT:,} clicks, the maximum: learn, and go on with new --labels",
                    code="review_too_many_clicks",
                )
            document = {image.name: rows for image, rows in clicks.items() if rows}
            if document:
                write_atomic(self._path, json.dumps(document, ensure_ascii=False))
            if clicks[path] and not path.exists():
                write_atomic(path, content)
            if not clicks[path]:
                remove_files([path] if document else [path, self._path], self._label_directory)
