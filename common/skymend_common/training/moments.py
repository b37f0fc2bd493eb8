"""The moments of classes: a drone's partial sums, and the statistics that a server reads and merges from their totals.

The classes of one group share a covariance: the two conditions of an object form a group, and so do all classes without
a condition. No two groups overlap, so subtracting released sums gives no other. The sums are stored under these names:

    <space>/class/<group>/<class>       the weight of a class, and the sums of its features and of their squares
    <space>/products/<group>/<level>    the products of different features, in one level of `covariance_blocks`
    <space>/files/<group>/              only the group's file count
    <space>/total//<block count>        only the space's file count
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

import numpy as np

from skymend_common.model.config import DISCRIMINANT_CONFIG
from skymend_common.model.labels import Label
from skymend_common.model.limits import MIN_SAMPLE_COUNT
from skymend_common.model.projection import Projection
from skymend_common.training.covariance_blocks import BlockLayout, BlockMatrix
from skymend_common.training.exchange import PartialSum, PartialSums

SAMPLES_PER_DIMENSION = 2
"""A matrix over fewer image files per dimension could span their features, so it is not released."""
MAX_PRODUCT_VALUES = 6_500_000
"""Over the groups of one space. With many groups, the widest levels are left out to stay below it."""
UNCONDITIONED_GROUP = ""
_MAX_CHUNK_ROWS = 2048


class Space(StrEnum):
    """The features that a partial sum is over. The values are stored with each batch."""

    TILES = "tiles"
    HELD_OUT = "held-out"
    """The features of `TILES`, for the images that are reserved for scoring."""
    TRANSFORMER = "transformer"
    CELLS = "cells"


@dataclass(frozen=True)
class ClassMoments:
    count: float
    """The total weight of the samples, which are images, regions of scenes or cells."""
    mean: np.ndarray
    variance: np.ndarray
    """[features]"""


@dataclass(frozen=True)
class GroupMoments:
    classes: dict[str, ClassMoments]
    scatter: BlockMatrix
    """The sum of the outer products of each sample's offset from its class's mean. Withheld entries are zero."""
    block_count: float
    """The number of released blocks, averaged over the samples."""

    @property
    def count(self) -> float:
        return sum(moments.count for moments in self.classes.values())


Moments = dict[str, GroupMoments]


def get_group_name(class_name: str) -> str:
    label = Label.parse(class_name)
    return UNCONDITIONED_GROUP if label.damaged is None else label.object


def get_class_sum_name(space: Space, class_name: str) -> str:
    return f"{space}/class/{get_group_name(class_name)}/{class_name}"


def get_variance_inflation(block_count: float) -> float:
    """Return the factor by which `block_count` blocks underestimate the variance of a score that was fitted to them."""
    return 1 + DISCRIMINANT_CONFIG.block_correlation * (block_count - 1)


def sum_moments(
    space: Space,
    features: np.ndarray,
    weights: np.ndarray,
    class_files: Mapping[str, set[int]],
    max_block_size: int,
) -> PartialSums:
    """Return a drone's sums over `features` [n, features], whose classes have the sample `weights` [n, classes].

    `class_files` identifies, by class name, the image files that its samples come from. With a `max_block_size` of 0,
    no products of different features are summed.
    """
    names = list(class_files)
    groups = np.array(list(map(get_group_name, names)))
    layout = BlockLayout.from_block_size(features.shape[1], max_block_size or 1)
    sums = {}
    if max_block_size:
        sums[f"{space}/total//{layout.block_count}"] = PartialSum(len(set().union(*class_files.values())))
    for group in dict.fromkeys(groups.tolist()):
        columns = np.flatnonzero(groups == group)
        group_weights = weights[:, columns].astype(np.float64)
        power_sums = np.zeros((2, len(columns), features.shape[1]))
        products = BlockMatrix.from_outer_products(layout, np.empty((features.shape[1], 0)))
        group_rows = np.flatnonzero(group_weights.any(axis=1))
        for start in range(0, len(group_rows), _MAX_CHUNK_ROWS):
            rows = group_rows[start : start + _MAX_CHUNK_ROWS]
            chunk = features[rows].astype(np.float64)
            power_sums += group_weights[rows].T @ chunk, group_weights[rows].T @ chunk**2
            products += BlockMatrix.from_outer_products(layout, chunk.T * np.sqrt(group_weights[rows].sum(axis=1)))
        for index, column in enumerate(columns):
            arrays = {"count": group_weights[:, index].sum(keepdims=True)}
            arrays |= {"sum": power_sums[0, index], "squares": power_sums[1, index]}
            sums[get_class_sum_name(space, names[column])] = PartialSum(len(class_files[names[column]]), arrays)
        if max_block_size:
            file_count = len(set().union(*(class_files[names[column]] for column in columns)))
            sums[f"{space}/files/{group}/"] = PartialSum(file_count)
            for level in range(layout.level_count):
                size = layout.get_level_size(level)
                if len(set(groups)) * layout.feature_count * size / 2 <= MAX_PRODUCT_VALUES:
                    min_file_count = max(SAMPLES_PER_DIMENSION * size, MIN_SAMPLE_COUNT)
                    arrays = {"products": products.get_level(level)}
                    sums[f"{space}/products/{group}/{level}"] = PartialSum(file_count, arrays, min_file_count)
    return sums


def select_sums(totals: PartialSums, space: Space, kind: str) -> dict[tuple[str, str], PartialSum]:
    """Return the entries of `totals` of `space` and `kind`, by group and detail."""
    parts = {tuple(name.split("/", 3)): total for name, total in totals.items() if name.startswith(f"{space}/{kind}/")}
    return {(group, detail): total for (_, _, group, detail), total in parts.items()}


def get_file_count(totals: PartialSums, space: Space, group: str | None = None) -> int:
    """Return the number of image files of `group` in the batch `totals`, or by default of all its groups."""
    sums = select_sums(totals, space, "total" if group is None else "files")
    return sum(total.sample_count for (name, _), total in sums.items() if group in (None, name))


def read_class_moments(totals: PartialSums, space: Space) -> dict[str, ClassMoments]:
    """Return the moments of each class of `space` that has samples in the batch `totals`."""
    classes = {}
    for (_, name), total in select_sums(totals, space, "class").items():
        if "sum" in total.arrays and (count := float(total.arrays["count"][0])) > 1e-3:
            mean = total.arrays["sum"] / count
            classes[name] = ClassMoments(count, mean, (total.arrays["squares"] / count - mean**2).clip(min=0))
    return classes


def read_moments(totals: PartialSums, space: Space) -> Moments:
    """Return the moments of `space` in the batch `totals`."""
    classes = read_class_moments(totals, space)
    products = select_sums(totals, space, "products")
    block_counts = [int(detail) for _, detail in select_sums(totals, space, "total")]
    moments = {}
    for group in dict.fromkeys(map(get_group_name, classes)):
        members = {name: value for name, value in classes.items() if get_group_name(name) == group}
        scaled_means = np.column_stack([value.count**0.5 * value.mean for value in members.values()])
        layout = BlockLayout(len(scaled_means), *block_counts)
        mean_products = BlockMatrix.from_outer_products(layout, scaled_means)
        levels = {
            level: products[group, str(level)].arrays["products"] - mean_products.get_level(level)
            for level in range(layout.level_count)
            if (group, str(level)) in products
        }
        diagonal = np.sum([value.count * value.variance for value in members.values()], axis=0)
        released_count = layout.block_count * 2 ** min(levels) if levels else layout.feature_count
        moments[group] = GroupMoments(members, BlockMatrix.from_levels(layout, diagonal, levels), released_count)
    return moments


def merge_classes(parts: Sequence[ClassMoments]) -> ClassMoments:
    """Return the moments of the union of the samples of `parts`."""
    counts = [part.count for part in parts]
    mean = np.average([part.mean for part in parts], axis=0, weights=counts)
    variance = np.average([part.variance + (part.mean - mean) ** 2 for part in parts], axis=0, weights=counts)
    return ClassMoments(sum(counts), mean, variance)


def merge_moments(parts: Iterable[Moments]) -> Moments:
    """Return the moments of the union of the samples of `parts` (Chan et al. 1979), which are read one at a time."""
    merged: Moments = {}
    for part in parts:
        for name, group in part.items():
            merged[name] = _merge_groups(merged[name], group) if name in merged else group
    return merged


def _merge_groups(first: GroupMoments, second: GroupMoments) -> GroupMoments:
    classes = first.classes | second.classes
    scatter = first.scatter + second.scatter
    for name in sorted(first.classes.keys() & second.classes.keys()):
        left, right = first.classes[name], second.classes[name]
        classes[name] = merge_classes([left, right])
        offset = (left.mean - right.mean) * np.sqrt(left.count * right.count / classes[name].count)
        scatter += BlockMatrix.from_outer_products(scatter.layout, offset[:, None])
    block_count = np.average([first.block_count, second.block_count], weights=[first.count, second.count])
    return GroupMoments(classes, scatter, float(block_count))


def load_moments(batches: Iterable[PartialSums], space: Space) -> Moments:
    """Return the merged moments of `space` in the totals of `batches`."""
    return merge_moments(read_moments(totals, space) for totals in batches)


def get_classes(moments: Moments) -> dict[str, ClassMoments]:
    """Return the classes of all groups, by object, and then without a condition, intact and damaged."""
    classes = {name: value for group in moments.values() for name, value in group.classes.items()}
    return {name: classes[name] for name in sorted(classes, key=get_label_order)}


def get_label_order(class_name: str) -> tuple[str, int]:
    label = Label.parse(class_name)
    return label.object, (None, False, True).index(label.damaged)


def standardize_moments(moments: Moments, projection: Projection) -> Moments:
    """Return `moments` for the features that `projection` standardizes."""
    scale = projection.scale.astype(np.float64)
    return {
        group_name: replace(
            group,
            classes={
                name: ClassMoments(value.count, projection.standardize_features(value.mean), value.variance * scale**2)
                for name, value in group.classes.items()
            },
            scatter=group.scatter.scale_features(scale),
        )
        for group_name, group in moments.items()
    }
