"""A drone's own copies of each batch's files, so that editing or deleting an original changes no total."""

import hashlib
import logging
import shutil
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter

from skymend_client.datasets.index_masks import OBJECT_LIST_NAME
from skymend_client.federation.dataset_index import DatasetIndex
from skymend_client.state.batches import BatchImage
from skymend_client.training.dataset import Example
from skymend_common.utils.atomic import atomic_path
from skymend_common.utils.errors import FleetError

log = logging.getLogger(__name__)
_EXAMPLE_ADAPTER = TypeAdapter(Example)
_DIRECTORY_NAME_LENGTH = 16


class ImageCopies:
    """`root` has one directory per batch."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def copy_examples(self, key: str, examples: Iterable[Example]) -> list[BatchImage]:
        """Copy the files of `examples` for the batch `key`, and return the ledger's records of the copies.

        The copies are hashed, so the records are right even if an original changes meanwhile. A repeated call resumes.
        """
        directory = self._get_directory(key)
        copies = [_copy_example(example, directory) for example in examples]
        index = DatasetIndex()
        return [
            BatchImage(
                sample_id,
                index.file_digests[copy.path],
                _EXAMPLE_ADAPTER.dump_json(_map_paths(copy, lambda path: path.relative_to(directory))).decode(),
            )
            for sample_id, copy in index.index_examples(copies).items()
        ]

    def get_examples(self, key: str, images: Iterable[BatchImage]) -> dict[str, Example]:
        """Return the copies of `images` in the batch `key`, by sample ID."""
        resolve_path = self._get_directory(key).joinpath
        return {
            image.sample_id: _map_paths(_EXAMPLE_ADAPTER.validate_json(image.example_json), resolve_path)
            for image in images
        }

    def verify_examples(self, key: str, examples: Mapping[str, Example]) -> None:
        """Require `examples` to be unchanged, since a total without one of them would expose it."""
        if DatasetIndex().index_examples(examples.values()).keys() != examples.keys():
            log.warning("a file in %s is missing or altered: restore it from a backup", self._get_directory(key))
            raise FleetError("its copies of this batch's images are incomplete: see its log", code="batch_images_lost")

    def delete_other_batches(self, retained_keys: Collection[str]) -> None:
        for directory in set(self._root.glob("*")) - set(map(self._get_directory, retained_keys)):
            shutil.rmtree(directory, ignore_errors=True)

    def _get_directory(self, key: str) -> Path:
        return self._root / key[:_DIRECTORY_NAME_LENGTH]


def _map_paths(example: Example, convert: Callable[[Path], Path]) -> Example:
    return replace(
        example,
        path=convert(example.path),
        mask=example.mask and convert(example.mask),
        scene_labels=example.scene_labels and convert(example.scene_labels),
    )


def _copy_example(example: Example, directory: Path) -> Example:
    """Keep each file's name, and a scene's position relative to its labels, since the labels refer to both."""
    base_directory = (example.scene_labels or example.path).parent

    def copy_file(path: Path) -> Path:
        parent = base_directory if path.is_relative_to(base_directory) else path.parent
        parent_name = hashlib.sha256(bytes(parent)).hexdigest()[:_DIRECTORY_NAME_LENGTH]
        destination = directory / parent_name / path.relative_to(parent)
        if not destination.exists() and path.is_file():
            with atomic_path(destination) as temporary_path:
                shutil.copyfile(path, temporary_path)
        return destination

    if example.scene_labels:
        copy_file(example.scene_labels.with_name(OBJECT_LIST_NAME))
    return _map_paths(example, copy_file)
