"""The tiles of raw footage: embedded in the background, suggested in groups, and labelled in batches."""

import threading
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from skymend_client.inference.embedder import Embedder
from skymend_client.review.footage import MAX_TILES, Footage, Tile
from skymend_client.review.labels import LabelStore
from skymend_client.review.suggestions import find_similar, project_features, suggest_group
from skymend_common.model.labels import Label
from skymend_common.utils.errors import InputError
from skymend_common.utils.progress import ProgressCallback

_FIRST_BATCH_SIZE = 64
_BATCH_SIZE = 256
_MAX_EXTERNAL_EXAMPLES = MAX_TILES // 10
_WRITER_THREAD_COUNT = 8


@dataclass(frozen=True)
class LabelChange:
    """A compare-and-set of the label of the tile `key`."""

    key: str
    old_label: Label | None
    """The label that the page showed. The change is dropped if another tab has replaced it since."""
    new_label: Label | None


class TilePool:
    """The active learning pool: the tiles of `footage`, whose labels are stored in `labels`."""

    def __init__(self, footage: Footage, labels: LabelStore) -> None:
        self.footage = footage
        self.tiles: dict[str, Tile] = {}
        """By content key."""
        self.is_truncated = False
        """Whether the footage has more than `MAX_TILES` tiles."""
        self._labels = labels
        self._lock = threading.Lock()
        self._features: dict[str, np.ndarray] = {}
        self._index: tuple[list[str], np.ndarray] = [], np.empty((0, 0), np.float32)
        """Keys and their embeddings, in one tuple so that they are replaced atomically."""
        self._skipped_keys: set[str] = set()

    def load_tiles(self, embedder: Embedder, tile_directory: Path, progress: ProgressCallback) -> None:
        """Embed the footage. The index is built after the first batch, and rebuilt whenever the tile count doubles."""
        progress("Reading tiles", 0, None)
        tile_iterator = self.footage.iter_tiles(tile_directory, progress)
        tiles: dict[str, Tile] = {}
        batch_size = _FIRST_BATCH_SIZE
        while batch := list(islice(tile_iterator, min(batch_size, MAX_TILES - len(tiles)))):
            keys = self._embed_files(embedder, [tile.path for tile in batch])
            self.footage.count_skipped(len(batch) - len(keys))
            tiles.update({key: batch[index] for index, key in keys.items()})
            progress(f"Reading tiles: {len(tiles):,} so far", len(tiles), None)
            if tiles and len(tiles) >= 2 * len(self.tiles):
                self._rebuild_index(tiles)
                batch_size = _BATCH_SIZE
        self.is_truncated = next(tile_iterator, None) is not None
        if not tiles:
            raise InputError(
                "None of the files can be read. The terminal names each, with a hint", code="review_footage_unreadable"
            )
        # Labelled images from other footage show which tiles add no information.
        external_paths = [example.path for key, example in self._labels.get_examples().items() if key not in tiles]
        self._embed_files(embedder, external_paths[-_MAX_EXTERNAL_EXAMPLES:])
        self._rebuild_index(tiles)

    def get_next_group(
        self,
        max_size: int,
        skipped_keys: Collection[str] = (),
        displayed_keys: Collection[str] = (),
        target_label: Label | None = None,
    ) -> list[str]:
        """Return the keys of the most informative group, or of the tiles that most probably have `target_label`.

        `skipped_keys` are deferred until no other tile remains. `displayed_keys` are excluded, because the page
        prefetches the next group while it shows the current one.
        """
        self._skipped_keys = self._skipped_keys.union(skipped_keys)
        keys, embeddings = self._index
        examples = self._labels.get_examples()
        labels = [examples[key].label if key in examples else None for key in keys]
        excluded_keys = self._skipped_keys.union(displayed_keys)
        if all(label or key in excluded_keys for key, label in zip(keys, labels, strict=True)):
            self._skipped_keys = set(skipped_keys)
            excluded_keys = self._skipped_keys.union(displayed_keys)
        is_skipped = np.fromiter((key in excluded_keys for key in keys), bool, len(keys))
        if target_label:
            indices = find_similar(embeddings, labels, target_label, is_skipped, max_size)
        else:
            indices = suggest_group(embeddings, labels, is_skipped, max_size)
        return [keys[index] for index in indices if keys[index] in self.tiles and keys[index] not in displayed_keys]

    def list_labelled(self, label: Label) -> list[str]:
        """Return the keys of the tiles that review assigned `label` to, newest first."""
        keys = [key for key, example in self._labels.get_examples().items() if example.label == label]
        return [key for key in reversed(keys) if key in self.tiles and self._labels.is_editable(key)]

    def apply_changes(self, changes: Sequence[LabelChange]) -> list[LabelChange]:
        """Save and return those of `changes` whose `old_label` is still current."""
        if any(change.key not in self.tiles for change in changes):
            raise InputError("These tiles are not in this footage: reload the page", code="review_unknown_tile")
        with self._lock:
            current_changes = {
                change.key: change for change in changes if self._labels.get_label(change.key) == change.old_label
            }
            # Concurrent fsyncs take little longer than one, but only new labels may be written concurrently.
            has_relabelling = any(change.old_label for change in current_changes.values())
            with ThreadPoolExecutor(1 if has_relabelling else _WRITER_THREAD_COUNT) as executor:
                list(executor.map(self._save_change, current_changes.values()))
        return list(current_changes.values())

    def _save_change(self, change: LabelChange) -> None:
        tile = self.tiles[change.key]
        self._labels.set_label(change.key, change.new_label, tile.path, tile.name, side_m=tile.side_m)

    def _embed_files(self, embedder: Embedder, paths: list[Path]) -> dict[int, str]:
        """Store the features of `paths`, and return the content key of each readable file by its index."""
        result = embedder.embed_files(paths)
        keys = [digest.hex()[:16] for digest in result.digests]
        self._features.update(zip(keys, result.features.astype(np.float16), strict=True))
        return dict(zip(result.readable_indices, keys, strict=True))

    def _rebuild_index(self, tiles: dict[str, Tile]) -> None:
        examples = self._labels.get_examples()
        keys = [key for key in self._features if key in tiles or key in examples]
        embeddings = project_features(np.stack([self._features[key] for key in keys]))
        self.tiles = dict(tiles)
        self._index = keys, embeddings
