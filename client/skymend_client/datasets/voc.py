"""Read a Pascal VOC export, which has one XML file per image: boxes, rotated boxes and polygons."""

import math
from pathlib import Path, PureWindowsPath

from lxml import etree

from skymend_client.datasets.annotations import (
    AnnotatedImage,
    ImageResolver,
    Shape,
    append_condition,
    build_box,
    build_polygon,
)
from skymend_client.datasets.xml_files import parse_coordinate, parse_size
from skymend_common.utils.errors import InputError
from skymend_common.utils.text import decode_text


def read_voc(path: Path, root: etree._Element, resolver: ImageResolver, split: str) -> list[AnnotatedImage]:
    """Parse `root`, the XML of `path`."""
    try:
        shapes = tuple(_parse_shape(item) for item in root.iterfind("object") if item.findtext("deleted") != "1")
        size = parse_size(root.findtext("size/width"), root.findtext("size/height"))
    except ValueError as error:
        raise InputError(f"{path}: {error}; correct it or export it again", code="voc_annotation_invalid") from error
    # After both files are renamed, `filename` is stale and may name another image, so the stem has priority.
    name = (root.findtext("filename") or "").strip() or path.stem
    resolutions = [(resolver.resolve_path, name), (resolver.resolve_stem, path.stem)]
    resolutions = resolutions if PureWindowsPath(name).stem == path.stem else resolutions[::-1]
    image_path = next(filter(None, (resolve(key, path.parent, split) for resolve, key in resolutions)), None)
    return [AnnotatedImage(image_path.name if image_path else name, image_path, shapes, size=size, split=split)]


def read_image_sets(directory: Path) -> dict[str, str]:
    """Return the split of each image's stem, from the lists in the `ImageSets` below `directory`."""
    return {
        line.strip(): split
        for split in ("train", "val", "test")
        for path in sorted(directory.rglob(f"ImageSets/*/{split}.txt"))
        for line in decode_text(path.read_bytes(), path).splitlines()
    }


def _parse_shape(item: etree._Element) -> Shape:
    def get_numbers(parent: etree._Element, *names: str) -> list[float]:
        return [parse_coordinate(parent.findtext(name), name) for name in names]

    if not (name := (item.findtext("name") or "").strip()):
        raise ValueError(f"the object on line {item.sourceline} has no name")
    attributes = {entry.findtext("name"): entry.findtext("value") for entry in item.iterfind("attributes/attribute")}
    label = append_condition(name, attributes)
    if (polygon := item.find("polygon")) is not None and len(polygon):
        # Roboflow writes x1, y1, x2 and so on, and LabelMe's web tool writes `pt` elements with x and y.
        values = [parse_coordinate(child.text, child.tag) for child in polygon.iter("*") if child.tag[0] in "xy"]
        return Shape(label, (build_polygon(values),))
    if (box := item.find("robndbox")) is not None:
        x, y, width, height, angle_rad = get_numbers(box, "cx", "cy", "w", "h", "angle")
        bounds = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
        return Shape(label, (build_box(bounds, math.degrees(angle_rad)),), is_outline=False)
    if (box := item.find("bndbox")) is None:
        raise ValueError(f"the object {name!r} has neither a bndbox nor a polygon")
    rotation_deg = parse_coordinate(attributes.get("rotation") or "0", "rotation")
    return Shape(label, (build_box(get_numbers(box, "xmin", "ymin", "xmax", "ymax"), rotation_deg),), is_outline=False)
