"""Read a YOLO export, which has one text file of bounding boxes or polygons per image.

DOTA's oriented boxes, which YOLOv5-OBB also uses, have the same layout, with named classes and corners in pixels.
"""

import logging
import re
from pathlib import Path

import shapely
import yaml

from skymend_client.datasets.annotations import MAX_COORDINATE_PX, AnnotatedImage, Shape, build_polygon, infer_split
from skymend_client.imaging.images import is_mask, walk_images
from skymend_common.utils.errors import InputError
from skymend_common.utils.text import decode_text

log = logging.getLogger(__name__)

_CLASS_NAME_FILES = ("classes.txt", "obj.names", "classes.names")
_LABEL_DIRECTORIES = "labels", "labelTxt"
_DOTA_ROW = re.compile(r"((?:[-+\d.eE]+[\s,]+){8})(.+?)(?:[\s,]+\d)?")
"""Four corners, a class and an optional difficulty."""
_DOTA_HEADER = re.compile(r"(imagesource|gsd|acquisition dates?):")


def read_yolo(directory: Path, image_directory: Path | None = None) -> list[AnnotatedImage]:
    """Read the export in `directory`, whose images may be in `image_directory`. Empty if no image has a label file."""
    image_paths = [path for path in walk_images(image_directory or directory) if not is_mask(path)]
    if image_directory:
        label_paths = {
            path: (directory / path.relative_to(image_directory)).with_suffix(".txt") for path in image_paths
        }
    else:
        label_paths = {path: _get_label_path(path) for path in image_paths}
    existing_paths = {path for path in label_paths.values() if path.is_file()}
    label_directories = {path.parent for path in existing_paths}
    if not label_directories:
        return []
    for path in sorted({path for parent in label_directories for path in parent.glob("[!.]*.txt")} - existing_paths):
        if path.name not in _CLASS_NAME_FILES and not path.name.upper().startswith("README"):
            log.warning("%s has no image, and is skipped", path)
    # An image without a label file is a negative sample, unless its whole directory has no label files.
    unlabelled_directories = {
        image_path.parent
        for image_path, label_path in label_paths.items()
        if label_path.parent not in label_directories
    }
    for parent in sorted(unlabelled_directories):
        log.warning("%s has no label files, so its images are skipped", parent)
    search_directories = [directory, *sorted(label_directories), *list(directory.resolve().parents)[:2]]
    class_names, has_keypoints = _read_class_names(search_directories)
    images = []
    for image_path, label_path in label_paths.items():
        if label_path.parent in label_directories:
            lines = _read_lines(label_path) if label_path in existing_paths else []
            is_dota = "labelTxt" in label_path.parts[-3:] or any(map(_is_named_dota_row, lines[:3]))
            shapes = _parse_shapes(label_path, lines, class_names, has_keypoints, is_dota)
            split = infer_split(image_path.parent.relative_to(image_directory or directory))
            images.append(AnnotatedImage(image_path.name, image_path, shapes, is_normalized=not is_dota, split=split))
    return images


def _get_label_path(image_path: Path) -> Path:
    """Return the sibling .txt file, or else the same path with its last `images` component replaced by `labels`."""
    sibling_path = image_path.absolute().with_suffix(".txt")
    for parent in sibling_path.parents:
        for name in _LABEL_DIRECTORIES if parent.name.lower() == "images" else ():
            if parent.with_name(name).is_dir() and not sibling_path.is_file():
                return parent.with_name(name) / sibling_path.relative_to(parent)
    return sibling_path


def _read_class_names(directories: list[Path]) -> tuple[dict[str, str] | None, bool]:
    """Return the names by class index from the first of `directories` that has any, and whether rows have keypoints."""
    for directory in directories:
        for path in sorted(directory.glob("*.y*ml")):
            try:
                # BaseLoader reads every scalar as a string, because a class may be named "no".
                config = yaml.load(path.read_bytes(), yaml.BaseLoader)
            except (yaml.YAMLError, RecursionError) as error:
                raise InputError(
                    f"{path} is not valid YAML ({' '.join(str(error).split())}): correct it", code="yolo_yaml_invalid"
                ) from error
            if isinstance(config, dict) and isinstance(names := config.get("names"), list | dict):
                items = names.items() if isinstance(names, dict) else enumerate(names)
                class_names = {str(index): name for index, name in items if name and isinstance(name, str)}
                return class_names, "kpt_shape" in config
        for path in filter(Path.is_file, (directory / name for name in _CLASS_NAME_FILES)):
            return {str(index): name for index, name in enumerate(filter(None, _read_lines(path)))}, False
    return None, False


def _read_lines(path: Path) -> list[str]:
    return [line.strip() for line in decode_text(path.read_bytes(), path).splitlines()]


def _is_named_dota_row(line: str) -> bool:
    match = _DOTA_ROW.fullmatch(line)
    return bool(_DOTA_HEADER.match(line) or (match and match[2][0].isalpha()))


def _parse_shapes(
    path: Path, lines: list[str], class_names: dict[str, str] | None, has_keypoints: bool, is_dota: bool
) -> tuple[Shape, ...]:
    shapes = []
    for line_number, line in enumerate(lines, 1):
        if not line or line.startswith("#") or _DOTA_HEADER.match(line):
            continue
        try:
            fields = line.replace(",", ".").split()[: 5 if has_keypoints else None]
            shapes.append(_parse_dota_shape(line, class_names) if is_dota else _parse_shape(fields, class_names))
        except ValueError as error:
            raise InputError(f"{path}, line {line_number}: {error}", code="yolo_annotation_invalid") from error
    return tuple(shapes)


def _parse_dota_shape(line: str, class_names: dict[str, str] | None) -> Shape:
    if not (match := _DOTA_ROW.fullmatch(line)):
        raise ValueError("write the four corners of an oriented box in pixels, then its class")
    coordinates = [float(text) for text in match[1].replace(",", " ").split()]
    if len(coordinates) != 8 or max(map(abs, coordinates)) > MAX_COORDINATE_PX:
        raise ValueError(f"an oriented box must have eight coordinates of at most {MAX_COORDINATE_PX:,} px")
    label = (class_names or {}).get(match[2], match[2])
    return Shape(label, (build_polygon(coordinates).convex_hull,), is_outline=False)


def _parse_shape(fields: list[str], class_names: dict[str, str] | None) -> Shape:
    try:
        class_index, *coordinates = map(float, fields)
    except ValueError:
        coordinates = []
    coordinates = coordinates[: len(coordinates) // 2 * 2]  # A detector's confidence may follow.
    if len(coordinates) < 4 or not class_index.is_integer():
        raise ValueError("write a class index, then a box or a polygon, with spaces between")
    if not all(-0.5 <= value <= 1.5 for value in coordinates):
        raise ValueError("coordinates must be fractions of the image size, from 0 to 1")
    label = str(int(class_index))
    if class_names is not None and label not in class_names:
        raise ValueError(f"class {label} has no name: add it to the export's list of names")
    label = class_names[label] if class_names else label
    if len(coordinates) > 4:
        return Shape(label, (build_polygon(coordinates),))
    x, y, width, height = coordinates
    return Shape(label, (shapely.box(x - width / 2, y - height / 2, x + width / 2, y + height / 2),), is_outline=False)
