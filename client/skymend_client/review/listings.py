"""Learn from reviewed listings which ones are false, and suppress those in a new inspection."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from skymend_client.imaging.images import read_image
from skymend_client.imaging.mask_files import read_mask
from skymend_client.inference.cell_embedder import CellEmbedder
from skymend_client.inference.verdict_filter import VERDICT_FILTER_CONFIG, VerdictFilter, describe_listing
from skymend_client.inspection.results.record import Defect, Inspection
from skymend_client.utils.parallel import map_parallel
from skymend_common.model.backbone import Backbone
from skymend_common.model.corrections import REJECTED, UNREVIEWED, ListingSamples
from skymend_common.model.kmeans import compute_squared_distances
from skymend_common.model.model import Model
from skymend_common.utils.errors import InputError
from skymend_common.utils.progress import ProgressCallback, no_op_progress

MAX_SAMPLES_PER_VERDICT = 400
"""Per object. The newest are kept."""
MAX_UNREVIEWED_SAMPLES = 150


class Listing(NamedTuple):
    directory: Path
    defect: Defect
    verdict: int


def suppress_false_listings(directory: Path, inspection: Inspection, model: Model) -> Inspection:
    """Move the defects of `inspection` that resemble the rejected listings of `model` to its `suppressed`."""
    false_ids = set()
    for name, samples in (model.corrections.listings if model.corrections else {}).items():
        listings = [Listing(directory, defect, UNREVIEWED) for defect in inspection.defects if defect.object == name]
        listings, descriptors = _describe_listings(listings, model.backbone, no_op_progress)
        if listings:
            is_false = VerdictFilter(samples).find_false_listings(np.stack(descriptors))
            false_ids |= {listing.defect.id for listing, flag in zip(listings, is_false, strict=True) if flag}
    return inspection.model_copy(
        update={
            "defects": tuple(defect for defect in inspection.defects if defect.id not in false_ids),
            "suppressed": (*inspection.suppressed, *(d for d in inspection.defects if d.id in false_ids)),
        }
    )


def update_listing_samples(
    samples: Mapping[str, ListingSamples], listings: Sequence[Listing], backbone: Backbone, progress: ProgressCallback
) -> dict[str, ListingSamples]:
    """Return `samples` with `listings`, newest first, for each object that has a rejected one."""
    groups = defaultdict(list)
    for listing in listings:
        groups[listing.defect.object, listing.verdict].append(listing)
    updated = dict(samples)
    for name in {name for name, verdict in groups if verdict == REJECTED or name in samples}:
        selected = [
            listing
            for (object_name, verdict), group in groups.items()
            if object_name == name
            for listing in _limit_samples(group, verdict)
        ]
        selected, descriptors = _describe_listings(selected, backbone, progress)
        verdicts = [listing.verdict for listing in selected]
        if name in samples:
            descriptors += list(samples[name].descriptors)
            verdicts += samples[name].verdicts.tolist()
        if descriptors:
            updated[name] = _remove_duplicates(np.stack(descriptors), np.array(verdicts, np.int8))
    return {name: value for name, value in updated.items() if (value.verdicts == REJECTED).any()}


def _limit_samples(items: Sequence, verdict: int) -> Sequence:
    if verdict == UNREVIEWED:
        return items[:: 1 + (len(items) - 1) // MAX_UNREVIEWED_SAMPLES] if len(items) else items
    return items[:MAX_SAMPLES_PER_VERDICT]


def _remove_duplicates(descriptors: np.ndarray, verdicts: np.ndarray) -> ListingSamples:
    """Keep one sample of each listing: a reviewed one before an unreviewed one, and otherwise the first."""
    order = np.argsort(verdicts == UNREVIEWED, kind="stable")
    rows = descriptors[order].astype(np.float32)
    is_duplicate = np.tril(compute_squared_distances(rows, rows) < VERDICT_FILTER_CONFIG.duplicate_distance, -1)
    order = order[~is_duplicate.any(axis=1)]
    order = np.concatenate([_limit_samples(order[verdicts[order] == value], value) for value in np.unique(verdicts)])
    return ListingSamples(descriptors[order], verdicts[order])


def _describe_listings(
    listings: Sequence[Listing], backbone: Backbone, progress: ProgressCallback
) -> tuple[list[Listing], list[np.ndarray]]:
    """Return those of `listings` whose images can be read, and their descriptors."""
    embedder = CellEmbedder(backbone, 1)

    def describe_files(listing: Listing) -> np.ndarray | None:
        try:
            image = read_image(listing.directory / listing.defect.picture.path)
            return describe_listing(embedder, image, read_mask(listing.directory / listing.defect.mask, image.shape))
        except InputError:
            return None

    descriptors = list(map_parallel(describe_files, listings, "Comparing the listings", progress))
    readable = [listing for listing, row in zip(listings, descriptors, strict=True) if row is not None]
    return readable, [row for row in descriptors if row is not None]
