"""Flat representations of array records and symmetric matrices, for requests, sums and the model file."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

Arrays = dict[str, np.ndarray]
Record = TypeVar("Record")


def flatten_record(prefix: str, record: Any) -> Arrays:
    """Return the fields of the dataclass `record` under the names "<prefix>.<key>".

    Each field declares its key as `metadata={"key": ...}`. Keys are stored and sent, so they must not change. A field
    that is None is omitted.
    """
    values = {field.metadata["key"]: getattr(record, field.name) for field in dataclasses.fields(record)}
    return {f"{prefix}.{key}": value for key, value in values.items() if value is not None}


def restore_record(record_type: type[Record], prefix: str, arrays: Mapping[str, Any]) -> Record:
    """Invert `flatten_record`. A field whose default is None may be absent from `arrays`."""
    values = {}
    for field in dataclasses.fields(record_type):  # type: ignore[arg-type]
        key = f"{prefix}.{field.metadata['key']}"
        values[field.name] = arrays.get(key) if field.default is None else arrays[key]
    return record_type(**values)


def as_float32(values: Any) -> np.ndarray:
    """Return `values` as a contiguous float32 array with at least one dimension."""
    return np.ascontiguousarray(values, np.float32)


def pack_lower_triangle(symmetric: np.ndarray) -> np.ndarray:
    return symmetric[np.tri(len(symmetric), dtype=bool)]


def unpack_lower_triangle(packed: np.ndarray) -> np.ndarray:
    size = math.isqrt(2 * len(packed))
    symmetric = np.empty((size, size))
    lower = np.tri(size, dtype=bool)
    symmetric[lower] = symmetric.T[lower] = packed
    return symmetric
