"""The labelled directory that review writes. Its files are the only record, so a saved label survives any crash."""

import hashlib
import re
import statistics
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from skymend_client.datasets.reviewed_files import REVIEWED_STEM
from skymend_client.imaging.images import is_mask, walk_images
from skymend_client.imaging.mask_files import get_mask_path
from skymend_client.training.dataset import Example, scan
from skymend_common.model.class_names import normalize_class_name
from skymend_common.model.labels import CONDITIONS, UNKNOWN, Label
from skymend_common.utils.atomic import write_atomic
from skymend_common.utils.errors import InputError

OTHER_CLASS = "other"
CLICK_DIRECTORY = "review-clicks"
_DEFECT_STEM_PATTERN = re.compile(r".*-(?:D\d+|A[0-9a-f]{8})-review-[0-9a-f]{16}")
_TILE_SIDE_PATTERN = re.compile(r"@(\d+(?:\.\d+)?)m-review-[0-9a-f]{16}$")
_DIRECTORY_NAME_PATTERN = re.compile(r'(?![._@])[^<>:"/\\|?*]{1,60}(?<!\.)')
"""Names that are valid on every file system, and that `scan` does not ignore."""
_RESERVED_NAMES = {*CONDITIONS, UNKNOWN, "train", "test", "val", "valid", "validation", CLICK_DIRECTORY}


def compute_content_key(content: bytes) -> str:
    """Return the first 16 hexadecimal digits of the SHA-256 of `content`."""
    return hashlib.sha256(content).hexdigest()[:16]


def infer_tile_m(examples: Iterable[Example]) -> float | None:
    """Return the median tile side in the file names of `examples`, if those outnumber the files from other sources."""
    stems = [example.path.stem for example in examples]
    sides_m = [float(match[1]) for stem in stems if (match := _TILE_SIDE_PATTERN.search(stem))]
    external_count = sum(not REVIEWED_STEM.fullmatch(stem) for stem in stems)
    return (statistics.median_low(sides_m) or None) if len(sides_m) > external_count else None


@dataclass(frozen=True)
class StoredLabel:
    """The files of one of review's labels, in memory."""

    label: Label
    file_name: str
    image: bytes
    mask: bytes | None = None


def format_file_name(name: str, key: str, suffix: str, side_m: float | None = None) -> str:
    """Return the file name of an image that review stores, in a form that is valid on every file system."""
    stem = re.sub(r"[^\w-]+", "_", name, flags=re.ASCII)[-60:] + (f"@{side_m:g}m" if side_m else "")
    return f"{stem}-review-{key}{suffix.lower()}"


class LabelStore:
    """Labels by key. Review's files have their key in their name. Other files are keyed by content, and read-only."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._lock = threading.Lock()
        self._examples: dict[str, Example] = {}
        if any(not is_mask(path) for path in walk_images(directory)):
            for example in scan([directory]):
                if example.path.parent != directory / CLICK_DIRECTORY:
                    self._examples[_compute_example_key(example)] = example

    def get_examples(self) -> dict[str, Example]:
        """Return a snapshot by key, with the most recently labelled example last."""
        with self._lock:
            return dict(self._examples)

    def count_labels(self) -> Counter[Label]:
        return Counter(example.label for example in self.get_examples().values())

    def get_label(self, key: str) -> Label | None:
        example = self._examples.get(key)
        return example.label if example else None

    def is_editable(self, key: str) -> bool:
        example = self._examples.get(key)
        return not example or bool(REVIEWED_STEM.fullmatch(example.path.stem) and not example.region)

    def validate_object_name(self, text: str) -> str:
        """Return `text` normalised. Raises InputError if it is reserved, or is new and not a valid directory name."""
        name = normalize_class_name(text)
        if name in _RESERVED_NAMES:
            raise InputError(
                f"'{name}' is a reserved name in a labelled directory: choose another name",
                code="review_object_name_reserved",
            )
        is_valid = name.isprintable() and _DIRECTORY_NAME_PATTERN.fullmatch(name)
        if not is_valid and all(name != label.object for label in self.count_labels()):
            raise InputError(
                f"'{text}' is not a valid directory name: use up to 60 letters, digits, spaces and hyphens",
                code="review_object_name_invalid",
            )
        return name

    def set_label(
        self,
        key: str,
        label: Label | None,
        image_path: Path,
        name: str,
        mask_path: Path | None = None,
        side_m: float | None = None,
    ) -> None:
        """Store copies of `image_path` and `mask_path` under `label`, or delete the example if `label` is None.

        `name`, `side_m` and `key` form the file name. Concurrent calls are safe only for keys without a label.
        """
        stored = None
        if label:
            file_name = format_file_name(name, key, image_path.suffix, side_m)
            mask = mask_path.read_bytes() if mask_path else None
            stored = StoredLabel(label, file_name, image_path.read_bytes(), mask)
        self.write_label(key, stored)

    def read_label(self, key: str) -> StoredLabel | None:
        """Return the files of `key`, which `write_label` restores, or None if it has no label."""
        example = self._examples.get(key)
        if not example or not example.path.is_file():
            return None
        mask = example.mask.read_bytes() if example.mask and example.mask.is_file() else None
        return StoredLabel(example.label, example.path.name, example.path.read_bytes(), mask)

    def replace_labels(self, labels: Mapping[str, StoredLabel | None]) -> dict[str, StoredLabel | None]:
        """Write `labels` by content key, and return the argument that reverts this. Read-only labels are left alone.

        Release 0.2.0 keyed a defect's image by its inspection, so its copies under other keys are deleted.
        """
        changes: dict[str, StoredLabel | None] = {
            copy_key: None for key in labels for copy_key in self._copy_keys.get(key, ()) if copy_key not in labels
        }
        changes |= {key: stored for key, stored in labels.items() if self.is_editable(key)}
        previous = {key: self.read_label(key) for key in changes}
        for key, stored in changes.items():
            self.write_label(key, stored)
        return previous

    def find_label(self, content_key: str) -> Label | None:
        """Return the label of the image with `content_key`, under whichever key it is stored."""
        return next(filter(None, map(self.get_label, self.list_keys(content_key))), None)

    def list_keys(self, content_key: str) -> list[str]:
        return [content_key, *self._copy_keys.get(content_key, ())]

    @cached_property
    def _copy_keys(self) -> dict[str, list[str]]:
        """By content key: the keys of the defect images that are not stored under it."""
        copy_keys = defaultdict(list)
        for key, example in self.get_examples().items():
            is_defect = _DEFECT_STEM_PATTERN.fullmatch(example.path.stem) and example.path.is_file()
            if is_defect and (content_key := compute_content_key(example.path.read_bytes())) != key:
                copy_keys[content_key].append(key)
        return copy_keys

    def write_label(self, key: str, stored: StoredLabel | None) -> None:
        """Make `stored` the label of `key`, or delete the example if it is None."""
        if not self.is_editable(key):
            raise InputError(
                f"{self._examples[key].path} was not labelled here: move that file to relabel it",
                code="review_label_read_only",
            )
        previous = self._examples.get(key)
        if stored is None:
            if previous:
                with self._lock:
                    del self._examples[key]
                remove_files([previous.path, get_mask_path(previous.path)], self.directory)
            return
        path = self.directory / str(stored.label) / stored.file_name
        # The mask is written first and the image moves atomically, so a reader sees no duplicate or partial example.
        if stored.mask is not None:
            write_atomic(get_mask_path(path), stored.mask)
        if previous and previous.path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            previous.path.replace(path)
        else:
            write_atomic(path, stored.image)
        stored_mask_path = None if stored.mask is None else get_mask_path(path)
        if previous and get_mask_path(previous.path) != stored_mask_path:
            remove_files([get_mask_path(previous.path)], self.directory)
        with self._lock:
            self._examples.pop(key, None)  # Reinsertion moves the key to the end.
            self._examples[key] = Example(path, *stored.label, stored_mask_path)


def _compute_example_key(example: Example) -> str:
    if example.region:
        return compute_content_key(repr((example.path, example.region, example.label)).encode())
    match = REVIEWED_STEM.fullmatch(example.path.stem)
    return match[1] if match else compute_content_key(example.path.read_bytes())


def remove_files(paths: Iterable[Path], root: Path) -> None:
    """Delete `paths`, and the directories under `root` that become empty."""
    for path in paths:
        path.unlink(missing_ok=True)
        for directory in path.parents:
            if directory == root or not directory.is_dir() or next(directory.iterdir(), None):
                break
            directory.rmdir()
