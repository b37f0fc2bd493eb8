"""Cut crops of each pseudo-labelled object from the frames at full resolution, at which damage is assessed."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from skymend_client.bootstrap.pseudo_labels import PseudoLabels
from skymend_client.bootstrap.sampling import SampledFrame
from skymend_client.imaging.crops import extract_crops
from skymend_client.utils.parallel import map_parallel
from skymend_common.utils.progress import ProgressCallback

_MAX_DEPTH_PX = 12
"""In pixels of an index mask."""


@dataclass(frozen=True)
class CropRequest:
    """`count` crops of `object_name`, with sides within `side_range_px`, each resized to `output_px`."""

    object_name: str
    count: int
    side_range_px: tuple[int, int]
    output_px: int
    depth_exponent: float
    """A position is chosen in proportion to this power of its distance from the object's edge."""


def cut_object_crops(
    frames: Sequence[SampledFrame],
    labels: PseudoLabels,
    requests: Sequence[CropRequest],
    rng: np.random.Generator,
    progress: ProgressCallback,
) -> list[list[np.ndarray]]:
    """Return the RGB crops of each of `requests`. Each of `frames` is decoded at most once."""
    jobs = defaultdict(list)
    for request_index, request in enumerate(requests):
        weights = [_weight_positions(labels, index, request) for index in range(len(frames))]
        totals = np.array([frame_weights.sum() for frame_weights in weights])
        for index in rng.choice(len(frames), request.count, p=totals / totals.sum()).tolist():
            cumulative = weights[index].cumsum()
            position = np.unravel_index(cumulative.searchsorted(rng.random() * cumulative[-1]), weights[index].shape)
            centre = (np.add(position, rng.random(2)) / weights[index].shape)[::-1] * frames[index].full_size
            side_px = min(np.exp(rng.uniform(*np.log(request.side_range_px))), *frames[index].full_size)
            jobs[index].append((request_index, centre, side_px))

    def cut_frame(index: int) -> list[tuple[int, np.ndarray]]:
        image = frames[index].read_full_image()
        return [
            (request_index, extract_crops(image, centre[None], side_px, requests[request_index].output_px)[0])
            for request_index, centre, side_px in jobs[index]
        ]

    crops: list[list[np.ndarray]] = [[] for _ in requests]
    for frame_crops in map_parallel(cut_frame, sorted(jobs), "Cutting crops", progress):
        for request_index, crop in frame_crops:
            crops[request_index].append(crop)
    return crops


def _weight_positions(labels: PseudoLabels, frame_index: int, request: CropRequest) -> np.ndarray:
    mask = labels.get_object_mask(frame_index, request.object_name, labels.index_masks[frame_index].shape[::-1])
    depths = cv2.distanceTransform(mask.view(np.uint8), cv2.DIST_C, 3).clip(max=_MAX_DEPTH_PX)
    return mask * depths.astype(np.float64) ** request.depth_exponent
