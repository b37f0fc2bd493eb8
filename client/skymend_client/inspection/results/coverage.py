"""The observed cells of a plane. Each cell appears once, however many frames covered it."""

import io
import zipfile
from collections.abc import Collection
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from skymend_client.inspection.results.assessment import NON_SURFACE_OBJECTS
from skymend_client.inspection.results.record import Inspection
from skymend_common.utils.atomic import write_atomic
from skymend_common.utils.errors import InputError

_COVERAGE_FILE = "coverage.npz"


@dataclass(frozen=True, eq=False)
class Coverage:
    """Lengths are in metres if `is_georeferenced`, else in pixels. Each field's "key" names it in coverage.npz."""

    is_georeferenced: bool = field(metadata={"key": "located"})
    cell_size: float = field(metadata={"key": "cell"})
    tile_size: float = field(metadata={"key": "tile"})
    frame_size: float = field(metadata={"key": "frame"})
    """The side of a square with the area of the median frame's footprint."""
    object_names: np.ndarray = field(metadata={"key": "names"})
    cell_indices: np.ndarray = field(metadata={"key": "indices"})
    """[n, 2]. A cell spans from index * cell_size to (index + 1) * cell_size."""
    object_indices: np.ndarray = field(metadata={"key": "objects"})
    """[n] indices into `object_names`."""
    vegetation_fraction: np.ndarray = field(metadata={"key": "green"})
    """[n]."""
    finest_resolution: np.ndarray = field(metadata={"key": "detail"})
    """[n] the smallest ground sample distance at which each cell got a damage verdict, in plane units per pixel.

    It is infinite where a cell got none. Release 0.2.0 reads that as too coarse for a comparison, which is correct.
    """

    @property
    def cell_centres(self) -> np.ndarray:
        return (self.cell_indices + 0.5) * self.cell_size

    @property
    def is_assessed(self) -> np.ndarray:
        """[n] whether a cell got a damage verdict."""
        return np.isfinite(self.finest_resolution)

    @property
    def assessed_fraction(self) -> float:
        return float(self.is_assessed.mean()) if len(self.cell_indices) else 0.0

    def get_object_mask(self, object_name: str) -> np.ndarray:
        """Return [n] whether a cell shows `object_name`."""
        return (self.object_names == object_name)[self.object_indices]

    def find_cells(self, cell_indices: np.ndarray) -> np.ndarray:
        """Return the row of each of the [m, 2] `cell_indices`, or -1 where that cell was not observed."""
        sorted_keys, rows = self._sorted_keys
        keys = pack_cell_indices(cell_indices)
        positions = np.searchsorted(sorted_keys, keys)
        return np.where(sorted_keys[positions] == keys, rows[positions], -1)

    @cached_property
    def _sorted_keys(self) -> tuple[np.ndarray, np.ndarray]:
        """The cells' keys in increasing order, and their rows. Both end with a sentinel."""
        keys = pack_cell_indices(self.cell_indices)
        rows = np.argsort(keys)
        return np.r_[keys[rows], np.iinfo(np.int64).max], np.r_[rows, -1]

    def restrict_assessment(self, assessable_objects: Collection[str] | None) -> Self:
        """Return a copy in which only cells of `assessable_objects` have a verdict. None means every surface."""
        names = self.object_names.tolist()
        assessable_names = set(names if assessable_objects is None else assessable_objects) - {*NON_SURFACE_OBJECTS}
        is_assessable = np.array([name in assessable_names for name in names], bool)[self.object_indices]
        return replace(self, finest_resolution=np.where(is_assessable, self.finest_resolution, np.inf))

    def save(self, directory: Path, media_name: str) -> None:
        """Write coverage.npz to the subdirectory `media_name` of the inspection `directory`."""
        content = io.BytesIO()
        np.savez(content, **{spec.metadata["key"]: getattr(self, spec.name) for spec in fields(self)})
        write_atomic(directory / media_name / _COVERAGE_FILE, content.getvalue())

    @classmethod
    def load(cls, directory: Path, inspection: Inspection) -> Self | None:
        """Read the coverage of `inspection` from its `directory`. Return None if no frame was analysed."""
        if not inspection.frames_analysed:
            return None
        path = directory / inspection.media / _COVERAGE_FILE
        field_names = {spec.metadata["key"]: spec.name for spec in fields(cls)}
        try:
            with np.load(path) as stored:
                values = {field_names[key]: array if array.ndim else array.item() for key, array in stored.items()}
            # Release 0.2.0 stored a finite resolution for every cell, and assessed all cells of the judged objects.
            return cls(**values).restrict_assessment(inspection.judged)
        except (OSError, ValueError, LookupError, TypeError, EOFError, zipfile.BadZipFile):
            raise InputError(
                f"{path} is missing or corrupt: copy the whole inspection directory", code="coverage_corrupt"
            ) from None


def pack_cell_indices(cell_indices: np.ndarray) -> np.ndarray:
    """Return one sortable int64 key for each row of the [n, 2] array `cell_indices`."""
    return cell_indices.astype(np.int64) @ [2**32, 1]
