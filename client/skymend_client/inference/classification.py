"""Classify whole images with both heads of a model. Inspection, which has many crops per frame, uses `Detector`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from skymend_client.imaging.images import Region
from skymend_client.inference.embedder import Embedder
from skymend_common.model.ensemble import HeadEnsemble
from skymend_common.model.head import BroadHead, TilePredictions
from skymend_common.model.model import Model
from skymend_common.utils.errors import InputError
from skymend_common.utils.progress import ProgressCallback, no_op_progress

_MAX_CHUNK_ROWS = 1024


def classify_images(
    model: Model,
    paths: Sequence[Path],
    progress: ProgressCallback = no_op_progress,
    regions: Sequence[Region | None] | None = None,
) -> tuple[list[int], TilePredictions]:
    """Return the indices of the readable `paths`, and their predictions. `regions` is as in `Embedder.embed_files`."""
    indices, features = embed_images(model, paths, progress, regions)
    classifier = create_ensemble(model) or model.head
    chunks = np.array_split(features, 1 + len(features) // _MAX_CHUNK_ROWS)
    results = [vars(classifier.predict_features(chunk)) for chunk in chunks]
    arrays = {key: np.concatenate([result[key] for result in results]) for key in results[0]}
    return indices, TilePredictions(**arrays)


def create_ensemble(model: Model) -> HeadEnsemble | None:
    """Return the ensemble of both heads of `model`, or None if it has no transformer head."""
    if model.transformer and isinstance(model.head, BroadHead) and isinstance(model.transformer.head, BroadHead):
        return HeadEnsemble(model.head, model.transformer.head)
    return None


def embed_images(
    model: Model,
    paths: Sequence[Path],
    progress: ProgressCallback = no_op_progress,
    regions: Sequence[Region | None] | None = None,
) -> tuple[list[int], np.ndarray]:
    """Return the indices of the readable `paths`, and their features followed by any of `model.transformer`."""
    embedded = Embedder(model.backbone).embed_files(paths, progress, regions).require_nonempty()
    indices = embedded.readable_indices
    if not model.transformer:
        return indices, embedded.features

    def report_progress(stage: str, completed_count: int, total_count: int | None) -> None:
        progress("Embedding images with the transformer", completed_count, total_count)

    readable_regions = [regions[index] for index in indices] if regions else None
    embedder = Embedder(model.transformer.backbone)
    pooled = embedder.embed_files([paths[index] for index in indices], report_progress, readable_regions)
    if len(pooled.features) < len(indices):
        raise InputError("an image became unreadable while it was classified: try again", code="image_unreadable")
    return indices, np.hstack([embedded.features, pooled.features])
