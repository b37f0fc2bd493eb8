"""The samples that `adapt` adds to a model, and their stored form."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import safetensors.numpy

from skymend_common.model.head import Head, restore_head
from skymend_common.model.labels import Label
from skymend_common.model.surface_head import SurfaceHead
from skymend_common.model.tensors import Arrays

_CELL_ARRAY_KEYS = "features", "class_indices", "weights", "context_features"
_SURFACE_PREFIX = "surfaces."


@dataclass(frozen=True)
class SupportCells:
    """A sample of the cells of the views that were composed from one support image."""

    objects: tuple[str, ...]
    features: np.ndarray
    """float16 [n, features]."""
    class_indices: np.ndarray
    """[n]: indices into `objects`."""
    weights: np.ndarray
    """[n, 2]: the weight of the exact label and of the weak label."""
    context_features: np.ndarray
    """float16 [m, features]: the generated background around the image, which shows none of `objects`."""


@dataclass(frozen=True)
class SupportSet:
    """The samples that `adapt` added on this device, stored so that a newer fleet model can be adapted to them."""

    fleet_head: Head
    """The head before any adaptation."""
    features: np.ndarray
    labels: tuple[Label, ...]
    digests: tuple[str, ...]
    """The SHA-256 of each image file or region, so that an image that is added again replaces its earlier entry."""
    paths: tuple[str, ...]
    rotated_features: Arrays = field(default_factory=dict)
    """By digest, for some images of novel objects: the features [copies, features] of rotated copies."""
    scene_regions: dict[str, tuple[str, tuple[int, int, int, int]]] = field(default_factory=dict)
    """By digest, for the regions of scenes: the path of the scene's labels, and the region."""
    fleet_surface_head: SurfaceHead | None = None
    """The surface head before any adaptation."""
    cells: dict[str, SupportCells] = field(default_factory=dict)
    """By digest, for a bounded sample of the images."""


def serialize_support_set(support_set: SupportSet, head_arrays: Arrays) -> tuple[dict[str, Any], bytes]:
    """Return JSON metadata and safetensors bytes. Fleet head tensors that equal those in `head_arrays` are omitted."""
    head_metadata, fleet_arrays = support_set.fleet_head.get_state()
    arrays = {key: value for key, value in fleet_arrays.items() if not np.array_equal(value, head_arrays[key])}
    arrays |= {f"turned.{digest}": features for digest, features in support_set.rotated_features.items()}
    arrays["features"] = support_set.features
    images = zip(map(str, support_set.labels), support_set.digests, support_set.paths, strict=True)
    metadata: dict[str, Any] = {"fleet_head": head_metadata, "pictures": list(images)}
    if support_set.scene_regions:
        metadata["scene_regions"] = support_set.scene_regions
    if support_set.fleet_surface_head:
        metadata["fleet_surfaces"], surface_arrays = support_set.fleet_surface_head.get_state()
        arrays |= {_SURFACE_PREFIX + key: value for key, value in surface_arrays.items()}
        metadata["cell_objects"] = {digest: cells.objects for digest, cells in support_set.cells.items()}
        for digest, cells in support_set.cells.items():
            arrays |= {f"cells.{digest}.{key}": np.ascontiguousarray(getattr(cells, key)) for key in _CELL_ARRAY_KEYS}
    return metadata, safetensors.numpy.save(arrays)


def restore_support_set(metadata: dict[str, Any], content: bytes, head_arrays: Arrays) -> SupportSet:
    arrays = safetensors.numpy.load(content)
    labels, digests, paths = zip(*metadata["pictures"], strict=True)
    base_arrays = {key: value for key, value in head_arrays.items() if not key.startswith("newcomers.")}
    fleet_surface_head = None
    if surface_metadata := metadata.get("fleet_surfaces"):
        surface_keys = [key for key in arrays if key.startswith(_SURFACE_PREFIX)]
        surface_arrays = {key.removeprefix(_SURFACE_PREFIX): arrays[key] for key in surface_keys}
        fleet_surface_head = SurfaceHead.from_state(surface_metadata, surface_arrays)
    return SupportSet(
        restore_head(metadata["fleet_head"], base_arrays | arrays),
        arrays["features"],
        tuple(map(Label.parse, labels)),
        digests,
        paths,
        rotated_features={digest: arrays[key] for digest in digests if (key := f"turned.{digest}") in arrays},
        scene_regions={
            digest: (labels_path, tuple(region))
            for digest, (labels_path, region) in metadata.get("scene_regions", {}).items()
        },
        fleet_surface_head=fleet_surface_head,
        cells={
            digest: SupportCells(tuple(objects), *(arrays[f"cells.{digest}.{key}"] for key in _CELL_ARRAY_KEYS))
            for digest, objects in metadata.get("cell_objects", {}).items()
        },
    )
