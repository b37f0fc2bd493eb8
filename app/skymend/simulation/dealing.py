"""Partition pooled examples among simulated drones."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from skymend_client.training.dataset import Example
from skymend_common.model.limits import MIN_SAMPLE_COUNT
from skymend_common.utils.errors import InputError


def partition_dirichlet(
    examples: Sequence[Example], drone_count: int, skew: float, seed: int = 0
) -> list[list[Example]]:
    """Return a non-IID partition of `examples` into `drone_count` lists.

    Scenes are dealt whole and evenly. Each drone is filled up to `MIN_SAMPLE_COUNT` examples with random images. The
    remaining images of each label are divided in fractions drawn from a symmetric Dirichlet distribution with the
    concentration `skew`.
    """
    if not 0 < skew < float("inf"):
        raise InputError(
            f"skew must be positive and finite, got {skew}: use 0.1 (very uneven) to 100 (even)",
            code="simulation_invalid_skew",
        )
    if len(examples) < drone_count * MIN_SAMPLE_COUNT:
        raise InputError(
            f"{drone_count} drones need at least {MIN_SAMPLE_COUNT} images each, got {len(examples)} in total: "
            "add images, or use fewer drones",
            code="simulation_too_few_images",
        )
    rng = np.random.default_rng(seed)
    images = [example for example in examples if not example.scene_labels]
    shuffled = [images[index] for index in rng.permutation(len(images))]
    partitions = _deal_scenes(examples, drone_count, rng)
    guaranteed_count = 0
    for min_count in range(1, MIN_SAMPLE_COUNT + 1):
        for partition in partitions:
            if len(partition) < min_count:
                partition += shuffled[guaranteed_count : guaranteed_count + 1]
                guaranteed_count += 1
    if guaranteed_count > len(images):
        raise InputError(
            f"{drone_count} drones need at least {MIN_SAMPLE_COUNT} images or regions each, but a scene is not divided "
            f"and there are {len({example.path for example in examples})} files: add images, or use fewer drones",
            code="simulation_too_few_scenes",
        )
    for group in deal_by_class(shuffled[guaranteed_count:]):
        ends = np.rint(np.cumsum(rng.dirichlet([skew] * drone_count)) * len(group)).astype(int)
        for partition, start, end in zip(partitions, [0, *ends], [*ends[:-1], len(group)], strict=False):
            partition += group[start:end]
    return partitions


def _deal_scenes(examples: Sequence[Example], drone_count: int, rng: np.random.Generator) -> list[list[Example]]:
    """Give each scene in `examples`, in random order, to the drone with the fewest regions so far."""
    regions_by_path = defaultdict(list)
    for example in examples:
        if example.scene_labels:
            regions_by_path[example.path].append(example)
    scenes = list(regions_by_path.values())
    partitions: list[list[Example]] = [[] for _ in range(drone_count)]
    for index in rng.permutation(len(scenes)):
        min(partitions, key=len).extend(scenes[index])
    return partitions


def deal_by_class(examples: Sequence[Example]) -> list[list[Example]]:
    """Partition `examples` with one drone per label, such as `roof/damaged`, in the order of the sorted labels."""
    groups = defaultdict(list)
    for example in examples:
        groups[str(example.label)].append(example)
    return [groups[label] for label in sorted(groups)]
