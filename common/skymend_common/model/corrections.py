"""What `review` adds to a model on one machine: clicks on surfaces, and descriptors of reviewed listings.

Both are stored as samples, not as fitted weights, so that they apply to any head on the same cell network.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import safetensors.numpy

from skymend_common.model.tensors import flatten_record, restore_record

REJECTED = -1
UNREVIEWED = 0
CONFIRMED = 1


@dataclass(frozen=True)
class SurfaceClick:
    object: str
    image_key: str
    """The content key of the clicked image."""
    features: np.ndarray
    """float16 [scales, features]: the clicked cell at each scale, from the coarsest."""


@dataclass(frozen=True)
class ListingSamples:
    """The listings of one object."""

    descriptors: np.ndarray = field(metadata={"key": "descriptors"})
    """float16 [n, dimensions]."""
    verdicts: np.ndarray = field(metadata={"key": "verdicts"})
    """int8 [n]: `REJECTED`, `UNREVIEWED` or `CONFIRMED`."""


@dataclass(frozen=True)
class Corrections:
    clicks: tuple[SurfaceClick, ...] = ()
    listings: dict[str, ListingSamples] = field(default_factory=dict)
    """By object."""
    inspections: tuple[str, ...] = ()
    """The paths of the reviewed inspections, whose decisions carry over. The model holds no positions."""

    def serialize_samples(self) -> tuple[dict[str, Any], bytes]:
        """Return JSON metadata and safetensors bytes."""
        arrays = {f"clicks.{index}": click.features for index, click in enumerate(self.clicks)}
        for index, samples in enumerate(self.listings.values()):
            arrays |= flatten_record(f"listings.{index}", samples)
        metadata = {
            "clicks": [[click.object, click.image_key] for click in self.clicks],
            "listings": list(self.listings),
            "inspections": self.inspections,
        }
        return metadata, safetensors.numpy.save({key: np.ascontiguousarray(value) for key, value in arrays.items()})

    @classmethod
    def restore_samples(cls, metadata: dict[str, Any], content: bytes) -> "Corrections":
        arrays = safetensors.numpy.load(content)
        clicks = [
            SurfaceClick(name, key, arrays[f"clicks.{row}"]) for row, (name, key) in enumerate(metadata["clicks"])
        ]
        listings = {
            name: restore_record(ListingSamples, f"listings.{index}", arrays)
            for index, name in enumerate(metadata["listings"])
        }
        return cls(tuple(clicks), listings, tuple(metadata["inspections"]))
