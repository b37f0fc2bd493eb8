"""Conversion of a `Request` to a wire `Query`, and of a response's `PartialSums` to aggregation segments."""

import hashlib
import io
import json
import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import numpy as np
from google.protobuf.message import DecodeError
from pydantic import Field, NonNegativeInt, TypeAdapter

from skymend_common.model.tensors import Arrays
from skymend_common.stubs.sums_pb2 import NamedArray, Query, RunConfig, SealingConfig
from skymend_common.training.exchange import PartialSum, PartialSums, Request
from skymend_common.utils.errors import FleetError

MAX_RESPONSE_VALUES = 15_000_000
MAX_RESPONSE_BLOCKS = 20_000

Layout = dict[str, dict[str, Annotated[list[NonNegativeInt], Field(max_length=8)]]]
"""The shape of each array, by block name and then by array name."""
_LAYOUT_ADAPTER = TypeAdapter(Layout)
_SETTINGS_ADAPTER = TypeAdapter(dict[str, Any])


def hash_blob(blob: bytes) -> str:
    return hashlib.sha256(blob).hexdigest()


def hash_query(query: Query) -> str:
    return hash_blob(query.SerializeToString(deterministic=True))


def encode_query(request: Request, run_config: RunConfig, weighted: bool = False) -> tuple[Query, dict[str, bytes]]:
    """Return the query for `request`, and its arrays as blobs by digest.

    The query holds only the digests, so a blob is sent only to the drones that have not cached it.
    """
    query = Query(
        run_config=run_config,
        step=request.step,
        settings_json=json.dumps(dict(request.settings)),
        weighted=weighted,
    )
    blobs = {}
    for name, array in request.arrays.items():
        buffer = io.BytesIO()
        np.save(buffer, array, allow_pickle=False)
        digest = hash_blob(blob := buffer.getvalue())
        blobs[digest] = blob
        query.arrays.append(NamedArray(name=name, digest=digest))
    return query, blobs


def parse_query(content: bytes) -> Query:
    try:
        return Query.FromString(content)
    except DecodeError as error:
        raise FleetError(f"a query of {len(content)} bytes is malformed", code="query_malformed") from error


def parse_sealing_config(content: bytes) -> SealingConfig:
    try:
        return SealingConfig.FromString(content)
    except DecodeError as error:
        raise FleetError(f"a sealing config of {len(content)} bytes is malformed", code="query_malformed") from error


def parse_settings(query: Query) -> dict[str, Any]:
    try:
        return _SETTINGS_ADAPTER.validate_json(query.settings_json)
    except ValueError as error:
        raise FleetError(
            "a query's settings_json is malformed: it must be a JSON object", code="query_settings_malformed"
        ) from error


def decode_query(query: Query, blobs: Mapping[str, bytes], array_cache: Arrays | None = None) -> Request:
    """Rebuild the request from `query` and its `blobs`.

    `array_cache` keeps the latest query's arrays by digest, so that a recurring array is the same object.
    """
    array_cache = {} if array_cache is None else array_cache
    digests = {array.digest for array in query.arrays}
    for digest in array_cache.keys() - digests:
        del array_cache[digest]
    array_cache |= {digest: _decode_array(blobs[digest]) for digest in digests - array_cache.keys()}
    arrays = {array.name: array_cache[array.digest] for array in query.arrays}
    return Request(query.step, parse_settings(query), arrays)


def _decode_array(blob: bytes) -> np.ndarray:
    """Parse a .npy file. The allocation is sized by `blob` itself, so a forged header cannot exhaust memory."""
    buffer = io.BytesIO(blob)
    try:
        np.lib.format.read_magic(buffer)
        shape, is_fortran_order, dtype = np.lib.format.read_array_header_1_0(buffer)
        if dtype.kind not in "biuf":
            raise ValueError(f"dtype must be numeric, got {dtype}")
        values = np.frombuffer(blob, dtype, offset=buffer.tell()).copy()
        return values.reshape(shape, order="F" if is_fortran_order else "C")
    except Exception as error:  # NumPy parses the header as Python source, which can raise many exception types.
        raise FleetError("an array of a query is malformed", code="query_array_malformed") from error


def encode_layout(blocks: PartialSums) -> str:
    return json.dumps(
        {name: {key: np.shape(array) for key, array in block.arrays.items()} for name, block in blocks.items()}
    )


def parse_layout(text: str) -> Layout:
    """Parse `text`, and enforce `MAX_RESPONSE_BLOCKS` and `MAX_RESPONSE_VALUES`."""
    try:
        layout = _LAYOUT_ADAPTER.validate_json(text)
    except ValueError as error:
        raise FleetError("the layout of a response is malformed", code="response_layout_malformed") from error
    if len(layout) > MAX_RESPONSE_BLOCKS:
        raise FleetError(
            f"a response of {len(layout)} blocks is over the limit of {MAX_RESPONSE_BLOCKS}: use fewer objects",
            code="response_too_many_blocks",
        )
    value_count = sum(math.prod(filter(None, shape)) for shapes in layout.values() for shape in shapes.values())
    if value_count > MAX_RESPONSE_VALUES:
        raise FleetError(
            f"a response of {value_count} values is over the limit of {MAX_RESPONSE_VALUES}: use a smaller recipe",
            code="response_too_many_values",
        )
    return layout


def get_segment_sizes(layout: Layout) -> list[int]:
    """Return the number of values in each block's segment, including its sample count."""
    return [sum(map(math.prod, shapes.values())) + 1 for shapes in layout.values()]


def flatten_blocks(blocks: PartialSums, weighted: bool) -> list[np.ndarray]:
    """Return one segment per block: its arrays, multiplied by its sample count if `weighted`, and then that count."""
    segments = []
    for block in blocks.values():
        segments.append(np.concatenate([*map(np.ravel, block.arrays.values()), [block.sample_count]], dtype=np.float64))
        if weighted:
            segments[-1][:-1] *= block.sample_count
    return segments


def unflatten_blocks(segments: Mapping[int, np.ndarray], layout: Layout) -> PartialSums:
    """Return the blocks of `layout` whose summed `segments` are given, by index."""
    names = list(layout)
    return {
        names[index]: PartialSum(round(values[-1]), unflatten_segment(values, layout[names[index]]))
        for index, values in segments.items()
    }


def unflatten_segment(values: np.ndarray, shapes: Mapping[str, Sequence[int]]) -> Arrays:
    """Split the start of `values` into arrays of `shapes`. Any remaining values are ignored."""
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()], dtype=int)
    return {name: part.reshape(shapes[name]) for name, part in zip(shapes, np.split(values, ends), strict=False)}
