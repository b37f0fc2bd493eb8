"""Compute the backbone's features of tiles and of image files."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np

from skymend_client.imaging.images import Region, read_region_tiles
from skymend_client.inference.feature_cache import FeatureCache
from skymend_client.inference.runtime import create_inference_session
from skymend_client.utils.parallel import get_cpu_count, map_parallel
from skymend_common.model.backbone import Backbone
from skymend_common.utils.errors import InputError
from skymend_common.utils.progress import ProgressCallback, no_op_progress

log = logging.getLogger(__name__)

_BATCH_SIZE = 4
"""Small batches keep the feature maps in the CPU cache."""


class ImagePart(Protocol):
    @property
    def path(self) -> Path: ...

    @property
    def region(self) -> Region | None: ...


@dataclass(frozen=True)
class EmbeddedFiles:
    readable_indices: list[int]
    """The indices of the files that could be read."""
    features: np.ndarray
    """float32 [len(readable_indices), feature_count]."""
    digests: list[bytes]
    """The SHA-256 that identifies each row: that of its file, or of its file's digest and its region."""
    file_digests: list[bytes]
    """The SHA-256 of each row's file, which the regions of a scene share."""

    def require_nonempty(self) -> Self:
        if not self.readable_indices:
            raise InputError("none of the images could be read: replace them", code="images_all_unreadable")
        return self


class Embedder:
    """Runs a backbone's feature network. It is thread-safe."""

    def __init__(self, backbone: Backbone, threads: int | None = None) -> None:
        self._backbone = backbone
        self._thread_count = threads or get_cpu_count()

    def embed_tiles(self, tiles: np.ndarray) -> np.ndarray:
        """Map `tiles`, RGB uint8 [n, tile_px, tile_px, 3], to features, float32 [n, feature_count]."""
        if self._backbone.pools_cells:  # Activations are quantized per batch, so each tile runs alone.
            cells = (self._inference_session.run(["cells"], {"images": tile[None]})[0] for tile in tiles)
            batches = [tile_cells.mean(axis=(1, 2)) for tile_cells in cells]
        else:
            batches = [
                self._inference_session.run(None, {"tiles": tiles[start : start + _BATCH_SIZE]})[0]
                for start in range(0, len(tiles), _BATCH_SIZE)
            ]
        return np.concatenate(batches) if batches else np.empty((0, self._backbone.feature_count), np.float32)

    def embed_examples(
        self, examples: Sequence[ImagePart], progress: ProgressCallback = no_op_progress
    ) -> EmbeddedFiles:
        """Embed the region of each of `examples` as one tile, as in `embed_files`."""
        return self.embed_files(
            [example.path for example in examples], progress, [example.region for example in examples]
        )

    def embed_files(
        self,
        paths: Sequence[Path],
        progress: ProgressCallback = no_op_progress,
        regions: Sequence[Region | None] | None = None,
    ) -> EmbeddedFiles:
        """Embed each image in `paths` as one tile, using the feature cache. Unreadable files are logged and skipped.

        `regions` has one entry per path, and selects a part of its image. A repeated path is decoded once.
        """
        worker = self if self._thread_count == 1 else Embedder(self._backbone, 1)
        indices_by_path = defaultdict(list)
        for index, path in enumerate(paths):
            indices_by_path[path].append(index)
        regions = regions or [None] * len(paths)
        features = np.empty((len(paths), self._backbone.feature_count), np.float32)
        file_digests: dict[int, bytes] = {}
        skipped_count = 0
        with FeatureCache(self._backbone.digest) as cache:

            def embed_file(path: Path) -> tuple[bytes, list[np.ndarray]] | InputError:
                return worker._embed_file(path, [regions[index] for index in indices_by_path[path]], cache)

            results = map_parallel(embed_file, list(indices_by_path), "Reading images", progress, self._thread_count)
            with closing(results):
                for indices, result in zip(indices_by_path.values(), results, strict=True):
                    if isinstance(result, InputError):
                        log.warning("%s", result)
                        skipped_count += 1
                    else:
                        file_digest, features[indices] = result
                        file_digests |= dict.fromkeys(indices, file_digest)
        readable_indices = sorted(file_digests)
        if skipped_count:
            log.warning("skipped %d of %d images that could not be read", skipped_count, len(indices_by_path))
        return EmbeddedFiles(
            readable_indices,
            features[readable_indices] if skipped_count else features,
            [_hash_region(file_digests[index], regions[index]) for index in readable_indices],
            [file_digests[index] for index in readable_indices],
        )

    def _embed_file(
        self, path: Path, regions: Sequence[Region | None], cache: FeatureCache
    ) -> tuple[bytes, list[np.ndarray]] | InputError:
        """Return the digest of `path` and the features of `regions`, or the error, so that the other files continue."""
        try:
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").digest()
            cached = {region: cache.get_features(_hash_region(digest, region)) for region in regions}
            features = {region: value for region, value in cached.items() if value is not None}
            missing_regions = [region for region in cached if region not in features]
            tiles = read_region_tiles(path, missing_regions, self._backbone.tile_px)
            for region, tile in zip(missing_regions, tiles, strict=True):
                features[region] = self.embed_tiles(tile[None])[0]
                cache.put_features(_hash_region(digest, region), features[region])
        except OSError as error:
            return InputError(
                f"{path} cannot be read ({error.strerror}): replace or remove it", code="image_unreadable"
            )
        except InputError as error:
            return error
        return digest, [features[region] for region in regions]

    @cached_property
    def _inference_session(self) -> Any:
        return create_inference_session(self._backbone.feature_network, self._thread_count)


def _hash_region(file_digest: bytes, region: Region | None) -> bytes:
    return hashlib.sha256(file_digest + repr(region).encode()).digest() if region else file_digest
