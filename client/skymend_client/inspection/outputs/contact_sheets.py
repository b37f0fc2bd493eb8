"""Pack a page's images into contact sheets (sprites) that fit a byte budget, so that one file holds all of them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import shapely

from skymend_client.imaging.crops import encode_jpeg
from skymend_client.imaging.images import fit_size
from skymend_client.inspection.outputs.svg_paths import format_svg_paths
from skymend_client.inspection.results.record import Defect
from skymend_client.utils.parallel import map_parallel
from skymend_common.utils.progress import no_op_progress
from skymend_common.web.rendering import encode_jpeg_data_uri

_CELL_UNITS = 400
"""The side of one image in a sheet's SVG coordinates, whatever the sheet's resolution."""
_LARGE_SHEETS = ((1, 800),) * 12 + ((2, 480),) * 12
"""The cells per side, and the greatest cell side in pixels, of the sheets for the highest ranks."""
_MAX_SMALL_CELL_PX = 320
_MAX_LARGE_BUDGET_FRACTION = 0.15
_BYTES_PER_PIXEL = 0.2
_JPEG_QUALITIES = 78, 55
_MAX_ENLARGEMENT = 1.25
_BACKGROUND_LEVEL = 236
_MAX_VERTEX_COUNT = 120_000
_REDUCED_DECODING = {
    8: cv2.IMREAD_REDUCED_GRAYSCALE_8,
    4: cv2.IMREAD_REDUCED_GRAYSCALE_4,
    2: cv2.IMREAD_REDUCED_GRAYSCALE_2,
}
"""Despite their names, these flags select only the reduction."""


@dataclass(frozen=True, eq=False)
class Figure:
    """An image of `size`, with an outline to draw over it."""

    read_image: Callable[[float], np.ndarray | None]
    """Returns the image as RGB, reduced by the given factor at most, or None if it is missing."""
    size: tuple[int, int]
    outline: shapely.Geometry
    to_plane: Sequence[float] | np.ndarray
    """The homography from the image's pixels to the plane of `outline`."""


def build_defect_figure(directory: Path, defect: Defect) -> Figure:
    image = defect.picture
    return Figure(partial(_read_thumbnail, directory, image.path), image.size, defect.outline, image.to_plane)


class ContactSheets:
    """Assigns each of `figures`, most important first, a square cell on a sheet."""

    def __init__(self, figures: Sequence[Figure]) -> None:
        self._figures = figures
        self._sheets: list[tuple[range, int, int]] = []
        self._cells: list[tuple[int, int, int]] = []
        small_sheet = 4 if len(figures) <= 1000 else 10, _MAX_SMALL_CELL_PX
        while (start := len(self._cells)) < len(figures):
            index = len(self._sheets)
            grid_side, max_cell_px = _LARGE_SHEETS[index] if index < len(_LARGE_SHEETS) else small_sheet
            members = range(start, min(len(figures), start + grid_side**2))
            self._sheets.append((members, grid_side, max_cell_px))
            self._cells += [(index, *divmod(position, grid_side)) for position in range(len(members))]

    def format_figures(self) -> list[str]:
        """Return one SVG element per figure, which shows its cell and its outline."""
        figures = self._figures
        sizes = np.reshape([figure.size for figure in figures], (-1, 2))
        scales = _CELL_UNITS / sizes.max(axis=1, keepdims=True)
        corners = np.reshape(self._cells, (-1, 3))[:, :0:-1] * _CELL_UNITS
        offsets = corners + (_CELL_UNITS - sizes * scales) / 2
        to_images = np.linalg.inv(np.reshape([np.ravel(figure.to_plane) for figure in figures], (-1, 3, 3)))
        outlines = np.array([figure.outline for figure in figures], object)
        points, owners = shapely.get_coordinates(outlines, return_index=True)
        homogeneous = np.einsum("nij,nj->ni", to_images[owners, :, :2], points) + to_images[owners, :, 2]
        points = (homogeneous[:, :2] / homogeneous[:, 2:] * scales[owners]).clip(-_CELL_UNITS, 2 * _CELL_UNITS)
        paths = format_svg_paths(shapely.set_coordinates(outlines, points + offsets[owners]), 0.6, _MAX_VERTEX_COUNT)
        return [
            f'<svg viewBox="{x} {y} {_CELL_UNITS} {_CELL_UNITS}"><use href="#s{index}"/><path d="{path}"/></svg>'
            for (index, _, _), (x, y), path in zip(self._cells, corners.tolist(), paths, strict=True)
        ]

    def format_sheets(self, max_bytes: int) -> str:
        """Return the SVG images that the figures refer to, in at most about `max_bytes`."""
        jpeg_bytes = (max_bytes - 120 * len(self._sheets)) * 3 / 4
        needs = np.array([len(members) * side_px**2 * _BYTES_PER_PIXEL for members, _, side_px in self._sheets])
        large, small = np.split(needs, [len(_LARGE_SHEETS)])
        large_bytes = max(_MAX_LARGE_BUDGET_FRACTION * jpeg_bytes, jpeg_bytes * large.sum() / max(needs.sum(), 1))
        budgets = [*(large * large_bytes / large.sum()), *(small * (jpeg_bytes - large_bytes) / small.sum())]

        def format_sheet(index: int) -> str:
            members, grid_side, max_cell_px = self._sheets[index]
            figures = [self._figures[member] for member in members]
            jpeg = _encode_sheet(figures, grid_side, max_cell_px, budgets[index])
            size = f'width="{grid_side * _CELL_UNITS}" height="{math.ceil(len(members) / grid_side) * _CELL_UNITS}"'
            return f'<image id="s{index}" {size} preserveAspectRatio="none" href="{encode_jpeg_data_uri(jpeg)}"/>'

        return "\n".join(map_parallel(format_sheet, range(len(self._sheets)), "Packing images", no_op_progress))


def _encode_sheet(figures: Sequence[Figure], grid_side: int, max_cell_px: int, max_bytes: float) -> bytes:
    affordable_px = math.sqrt(max_bytes / len(figures) / _BYTES_PER_PIXEL)
    native_px = max(max(figure.size) for figure in figures)
    cell_px = 8 * max(2, round(min(max_cell_px, affordable_px, 2 * native_px) / 8))
    row_count = math.ceil(len(figures) / grid_side)
    sheet: np.ndarray = np.full((row_count * cell_px, grid_side * cell_px, 3), _BACKGROUND_LEVEL, np.uint8)
    for position, figure in enumerate(figures):
        reduction = max(figure.size) / cell_px
        width, height = (max(1, round(side / reduction)) for side in figure.size)
        top = position // grid_side * cell_px + (cell_px - height) // 2
        left = position % grid_side * cell_px + (cell_px - width) // 2
        if (image := figure.read_image(reduction * _MAX_ENLARGEMENT)) is None:
            origin = left, top + height // 4
            cv2.putText(sheet, "image missing", origin, cv2.FONT_HERSHEY_SIMPLEX, cell_px / 260, (90, 90, 90))
        else:
            interpolation = cv2.INTER_AREA if image.shape[1] > 2 * width else cv2.INTER_LINEAR
            sheet[top : top + height, left : left + width] = cv2.resize(
                image, (width, height), interpolation=interpolation
            )
    while True:
        for quality in _JPEG_QUALITIES:
            if len(jpeg := encode_jpeg(sheet, quality)) <= max_bytes or max(sheet.shape[:2]) <= 8 * grid_side:
                return jpeg
        size = fit_size(sheet.shape[1::-1], max(sheet.shape[:2]) * min(0.9, math.sqrt(max_bytes / len(jpeg))))
        sheet = cv2.resize(sheet, size, interpolation=cv2.INTER_AREA)


def _read_thumbnail(directory: Path, path: str, max_reduction: float) -> np.ndarray | None:
    """Decode with OpenCV, which takes half the time of `read_image` for a small JPEG, and holds no interpreter lock."""
    flag = next((flag for reduction, flag in _REDUCED_DECODING.items() if reduction <= max_reduction), 0)
    try:
        content = np.fromfile(f"{directory}/{path}", np.uint8)
        return cv2.imdecode(content, flag | cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION)
    except (OSError, cv2.error):
        return None
