"""The representation that all export formats are parsed into, and the utilities that their parsers share."""

import io
import json
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path, PurePath, PureWindowsPath
from typing import Annotated, Self, TypeVar

import numpy as np
import shapely
import shapely.affinity
from PIL import Image
from pydantic import BaseModel, Field, ValidationError

from skymend_client.datasets.run_length import RunLengthMask
from skymend_client.imaging.images import MAX_IMAGE_PIXELS, walk_images
from skymend_common.model.labels import CONDITIONS
from skymend_common.utils.errors import InputError

MAX_JSON_BYTES = 1 << 30
MAX_COORDINATE_PX = 1_000_000
LINE_WIDTH_PX = 10
"""The width at which LabelMe rasterises a line."""

Coordinate = Annotated[float, Field(ge=-MAX_COORDINATE_PX, le=MAX_COORDINATE_PX, allow_inf_nan=False)]

_Schema = TypeVar("_Schema", bound=BaseModel)
_SPLIT_PATTERN = re.compile(r"(?<![a-z])(train|val|test)(?:ing|id|idation)?(?![a-z])")
_MASK_DIRECTORY = re.compile(
    r"(.*[_ -])?(masks?|labels?|lab|gts?|ground[_ -]?truths?|annotations?|annot|ann(_dir)?|seg(mentations?)?|targets?)"
    r"([_ -](train|val|test|png)\w*)?|SegmentationClass(PNG)?|(train|val|test)annot",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Shape:
    """One labelled annotation."""

    label: str
    geometries: tuple[shapely.Geometry, ...]
    """With x to the right and y down from the image's top left corner."""
    is_outline: bool = True
    """False for a bounding box or a point, which localises an instance without segmenting it."""
    rle_mask: RunLengthMask | None = None
    """The exact pixels, if the export provides them. `geometries` is then their bounding box."""

    @classmethod
    def from_image_label(cls, label: str) -> Self:
        """Return a box that covers any image."""
        return cls(label, (shapely.box(0, 0, MAX_COORDINATE_PX, MAX_COORDINATE_PX),), is_outline=False)

    @classmethod
    def from_rle_mask(cls, label: str, rle_mask: RunLengthMask) -> Self:
        bounds = rle_mask.get_bounds()
        return cls(label, (shapely.box(*bounds),) if bounds else (), rle_mask=rle_mask)


@dataclass(frozen=True)
class AnnotatedImage:
    name: str
    """The image's name in the export."""
    source: Path | bytes | None
    """The file's path, its content if the export embeds it, or None if it is missing."""
    shapes: tuple[Shape, ...]
    size: tuple[int, int] | None = None
    """The width and height that the export declares."""
    is_normalized: bool = False
    """Whether the coordinates of `shapes` are fractions of the image size rather than pixels."""
    split: str = ""


def infer_split(relative_path: PurePath) -> str:
    """Return the last of "train", "val" and "test" that `relative_path` names, or ""."""
    splits = _SPLIT_PATTERN.findall(relative_path.as_posix().lower())
    return splits[-1] if splits else ""


def is_mask_directory(name: str) -> bool:
    return bool(_MASK_DIRECTORY.fullmatch(name))


def append_condition(label: str, attributes: object) -> str:
    """Append to `label` any condition in `attributes`, such as {"damaged": true} or {"state": "damaged"}."""
    items = attributes.items() if isinstance(attributes, dict) else ()
    words = [str(key if value is True or value in ("true", "True") else value).lower() for key, value in items]
    return " ".join([label, *(word for word in CONDITIONS if word in words and word not in label.lower())])


def open_embedded_image(content: bytes) -> Image.Image:
    """Decode `content`. Raises ValueError if it is corrupt or has more than `MAX_IMAGE_PIXELS`."""
    try:
        image = Image.open(io.BytesIO(content))
        if image.width * image.height <= MAX_IMAGE_PIXELS:
            image.load()
            return image
    except (OSError, SyntaxError, ValueError) as error:
        raise ValueError("an embedded image is corrupt") from error
    raise ValueError(f"an embedded image has over {MAX_IMAGE_PIXELS:,} pixels")


def build_polygon(coordinates: object) -> shapely.Geometry:
    """Build a polygon from flat or nested x, y `coordinates`. Fewer than three points become a line 1 px wide."""
    points = np.reshape(np.asarray(coordinates, float), (-1, 2))
    return shapely.Polygon(points) if len(points) > 2 else shapely.MultiPoint(points).convex_hull.buffer(0.5)


def build_box(bounds: Sequence[float], rotation_deg: float = 0, origin: tuple | str = "center") -> shapely.Geometry:
    """Build the box with `bounds` (left, top, right, bottom), turned clockwise on the screen about `origin`."""
    box = shapely.box(*bounds)
    return shapely.affinity.rotate(box, rotation_deg, origin) if rotation_deg else box


def build_ellipse(centre: Sequence[float], radii: Sequence[float], rotation_deg: float) -> shapely.Geometry:
    return shapely.affinity.rotate(shapely.affinity.scale(shapely.Point(centre).buffer(1), *radii), rotation_deg)


def read_json(path: Path) -> object:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise InputError(f"{path} is over 1 GB: export the data set in parts", code="import_json_too_large")
    try:
        return json.loads(path.read_bytes())
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not valid UTF-8 at byte {error.start}: save it again in that encoding",
            code="import_json_encoding",
        ) from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}): export it again", code="import_json_invalid") from error


def validate_schema(schema: type[_Schema], content: object, path: Path) -> _Schema:
    """Validate `content`, which was read from `path`. The error names the first invalid field."""
    try:
        return schema.model_validate(content)
    except ValidationError as error:
        details = error.errors()[0]
        # Parts with brackets are the type names of union members.
        location = ".".join(str(part) for part in details["loc"] if "[" not in str(part))
        raise InputError(
            f"{path}: {location}: {details['msg'].lower()}; correct it or export it again", code="import_schema_invalid"
        ) from error


class ImageResolver:
    """Finds the images of an export under `root`. Exports often contain paths from another machine."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def resolve_path(self, name: str, annotation_directory: Path, split: str = "") -> Path | None:
        """Return the file that `name` refers to, or None.

        `name` is tried as a path first. Otherwise files of the same base name are ranked by matching path components,
        then by lying in `split`, and then by their nearness to `annotation_directory`. A tie is an error.
        """
        directories = [self.root, annotation_directory]
        if annotation_directory.is_relative_to(self.root):
            directories.reverse()
        for directory in directories:
            path = directory / name.replace("\\", "/")
            if os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises on an overlong name.
                return path

        candidates = self._paths_by_name.get(PureWindowsPath(name).name.lower(), [])
        return self._choose_candidate(candidates, name, annotation_directory, split)

    def resolve_stem(self, stem: str, annotation_directory: Path, split: str = "") -> Path | None:
        """Return the image called `stem` with any suffix, ranked as by `resolve_path`. Masks are not candidates."""
        candidates = self._paths_by_stem.get(PureWindowsPath(stem).name.lower(), [])
        return self._choose_candidate(candidates, stem, annotation_directory, split)

    def _choose_candidate(
        self, candidates: list[Path], name: str, annotation_directory: Path, split: str
    ) -> Path | None:
        name_parts = PureWindowsPath(name).parts

        def score_candidate(path: Path) -> tuple[int, bool, bool, int]:
            part_pairs = zip(reversed(name_parts), reversed(path.parts), strict=False)
            return (
                sum(expected.lower() == actual.lower() for expected, actual in part_pairs),
                infer_split(path.parent.relative_to(self.root)) == split,
                path.is_relative_to(annotation_directory),
                sum(annotation_directory.is_relative_to(parent) for parent in path.parents),
            )

        candidates = sorted(candidates, key=score_candidate, reverse=True)
        if len(candidates) > 1 and score_candidate(candidates[0]) == score_candidate(candidates[1]):
            raise InputError(
                f"{name} could be {candidates[0]} or {candidates[1]}: give the right directory with --pictures",
                code="import_image_ambiguous",
            )
        return candidates[0] if candidates else None

    @cached_property
    def _paths_by_name(self) -> dict[str, list[Path]]:
        paths_by_name = defaultdict(list)
        for path in walk_images(self.root):
            paths_by_name[path.name.lower()].append(path)
        return paths_by_name

    @cached_property
    def _paths_by_stem(self) -> dict[str, list[Path]]:
        paths_by_stem = defaultdict(list)
        for path in chain.from_iterable(self._paths_by_name.values()):
            directory_name = path.parent.name
            is_mask = is_mask_directory(directory_name) and path.suffix.lower() == ".png" and path.parent != self.root
            if not (is_mask or directory_name.startswith("Segmentation") or directory_name.endswith("Visualization")):
                paths_by_stem[path.stem.lower()].append(path)
        return paths_by_stem
