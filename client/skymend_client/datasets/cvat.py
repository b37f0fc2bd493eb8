"""Read CVAT's own XML, for images or for video, in which one file describes every image."""

from collections import defaultdict
from pathlib import Path, PurePath

import numpy as np
import shapely
from lxml import etree

from skymend_client.datasets.annotations import (
    LINE_WIDTH_PX,
    AnnotatedImage,
    ImageResolver,
    Shape,
    append_condition,
    build_box,
    build_ellipse,
    build_polygon,
    infer_split,
)
from skymend_client.datasets.run_length import RunLengthMask
from skymend_client.datasets.xml_files import parse_coordinate, parse_size
from skymend_client.imaging.images import MAX_IMAGE_PIXELS
from skymend_common.utils.errors import InputError

_SHAPE_TAGS = "box", "polygon", "polyline", "points", "ellipse", "mask", "tag"
_MAX_FRAME_COUNT = 1_000_000


def read_cvat(path: Path, root: etree._Element, resolver: ImageResolver, split: str) -> list[AnnotatedImage]:
    """Parse `root`, the XML of `path`."""
    try:
        if root.find("image") is None:
            return _read_tracks(path, root, resolver, split)
        return [_read_image(path, element, resolver, split) for element in root.iterfind("image")]
    except ValueError as error:
        raise InputError(f"{path}: {error}; correct it or export it again", code="cvat_annotation_invalid") from error


def _read_image(path: Path, element: etree._Element, resolver: ImageResolver, split: str) -> AnnotatedImage:
    name = element.get("name", "")
    split = infer_split(PurePath(element.get("subset", ""))) or split
    image_path = resolver.resolve_path(name, path.parent, split) or resolver.resolve_stem(name, path.parent, split)
    shapes = tuple(_parse_shape(child, child.get("label", "")) for child in element.iterchildren(*_SHAPE_TAGS))
    size = parse_size(element.get("width"), element.get("height"))
    return AnnotatedImage(image_path.name if image_path else name, image_path, shapes, size=size, split=split)


def _read_tracks(path: Path, root: etree._Element, resolver: ImageResolver, split: str) -> list[AnnotatedImage]:
    """Return the frames of a video task, which CVAT saves as `frame_000000.PNG` and so on."""
    shapes_by_frame = defaultdict(list)
    for track in root.iterfind("track"):
        for element in track.iterchildren(*_SHAPE_TAGS):
            if element.get("outside") != "1":
                frame_index = int(parse_coordinate(element.get("frame"), "frame"))
                shapes_by_frame[frame_index].append(_parse_shape(element, track.get("label", "")))
    start, stop = (int(root.findtext(f"meta/*/{name}_frame") or 0) for name in ("start", "stop"))
    images = []
    for frame_index in sorted({*range(start, min(stop + 1, _MAX_FRAME_COUNT)), *shapes_by_frame}):
        stem = f"frame_{frame_index:06d}"
        image_path = resolver.resolve_stem(stem, path.parent, split)
        if image_path or frame_index in shapes_by_frame:
            shapes = tuple(shapes_by_frame[frame_index])
            images.append(AnnotatedImage(image_path.name if image_path else stem, image_path, shapes, split=split))
    return images


def _parse_shape(element: etree._Element, name: str) -> Shape:
    def get_numbers(*names: str) -> list[float]:
        return [parse_coordinate(element.get(key), f"{key} on line {element.sourceline}") for key in names]

    if not name:
        raise ValueError(f"the {element.tag} on line {element.sourceline} has no label")
    label = append_condition(name, {entry.get("name"): entry.text for entry in element.iterfind("attribute")})
    rotation_deg = parse_coordinate(element.get("rotation", "0"), "rotation")
    match element.tag:
        case "tag":
            return Shape.from_image_label(label)
        case "box":
            return Shape(label, (build_box(get_numbers("xtl", "ytl", "xbr", "ybr"), rotation_deg),), is_outline=False)
        case "ellipse":
            x, y, radius_x, radius_y = get_numbers("cx", "cy", "rx", "ry")
            return Shape(label, (build_ellipse((x, y), (radius_x, radius_y), rotation_deg),))
        case "mask":
            left, top, width, height = map(round, get_numbers("left", "top", "width", "height"))
            lengths = [int(text) for text in element.get("rle", "").split(",")]
            if sum(lengths) != width * height or width * height > MAX_IMAGE_PIXELS:
                raise ValueError(f"the run lengths on line {element.sourceline} do not fill {width} x {height} px")
            bitmap = np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(height, width)
            return Shape.from_rle_mask(label, RunLengthMask.from_bitmap(bitmap, left, top))
    texts = element.get("points", "").replace(";", ",").split(",")
    points = np.reshape([parse_coordinate(text, f"points on line {element.sourceline}") for text in texts], (-1, 2))
    if element.tag == "polygon":
        return Shape(label, (build_polygon(points),))
    is_line = element.tag == "polyline" and len(points) > 1
    geometry = shapely.LineString(points) if is_line else shapely.MultiPoint(points)
    return Shape(label, (geometry.buffer(LINE_WIDTH_PX / 2),), is_outline=is_line)
