"""Compute the features of an image's cells with the backbone's vision transformer."""

import hashlib
import logging
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from skymend_client.inference.runtime import create_inference_session
from skymend_common.model.backbone import Backbone
from skymend_common.utils.atomic import atomic_path
from skymend_common.utils.cache import get_cache_directory

log = logging.getLogger(__name__)

MAX_CACHED_VIEWS = 1000
"""About 600 MB. The least recently used views are evicted."""


class CellEmbedder:
    """Runs a backbone's cell network. It is thread-safe."""

    def __init__(self, backbone: Backbone, threads: int | None = None) -> None:
        self._backbone = backbone
        self._thread_count = threads

    def embed_image(self, image: np.ndarray) -> np.ndarray:
        """Map `image`, RGB uint8 with sides that are multiples of `CELL_PX`, to float32 [rows, columns, features]."""
        return self._inference_session.run(["cells"], {"images": np.ascontiguousarray(image[None])})[0][0]

    def embed_view(self, image: np.ndarray) -> np.ndarray:
        """Return the float16 features [cells, features] of the training view `image`, using the cache on disk."""
        key = hashlib.sha256(self._backbone.digest.encode() + image.tobytes()).hexdigest()
        try:
            path = get_cache_directory("views") / f"{key[:32]}.npy"
            features = np.load(path)
            path.touch()
        except (OSError, ValueError, EOFError):
            cells = self.embed_image(image)
            features = cells.reshape(-1, cells.shape[2]).astype(np.float16)
            _cache_view(key, features)
        return features

    @cached_property
    def _inference_session(self) -> Any:
        assert self._backbone.cell_network
        return create_inference_session(self._backbone.cell_network, self._thread_count)


def _cache_view(key: str, features: np.ndarray) -> None:
    try:
        with atomic_path(get_cache_directory("views") / f"{key[:32]}.npy") as temporary_path:
            np.save(temporary_path, features)
    except OSError as error:
        log.debug("a training view was not cached: %s", error)


def evict_cached_views() -> None:
    """Delete the least recently used views beyond `MAX_CACHED_VIEWS`."""
    try:
        paths: list[Path] = sorted(get_cache_directory("views").glob("*.npy"), key=lambda path: path.stat().st_mtime)
        for path in paths[:-MAX_CACHED_VIEWS]:
            path.unlink(missing_ok=True)
    except OSError as error:  # Another process may be evicting too.
        log.debug("the cache of training views was not trimmed: %s", error)
