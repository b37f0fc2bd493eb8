"""Draw results over their images, and lay those out in contact sheets. Images and colours are in BGR order."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

TRUTH_COLOUR = 255, 255, 0
TRUE_COLOUR = 0, 255, 255
FALSE_COLOUR = 0, 0, 255
_SHEET_SIZE = 1920, 1440


def tint_mask(image: np.ndarray, mask: np.ndarray, colour: Sequence[int], opacity: float = 0.5) -> None:
    image[mask] = (1 - opacity) * image[mask] + opacity * np.array(colour)


def draw_outline(image: np.ndarray, mask: np.ndarray, colour: Sequence[int], thickness: int = 1) -> None:
    contours, _ = cv2.findContours(mask.astype(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    cv2.drawContours(image, contours, -1, colour, thickness)


class ContactSheets:
    """Writes `sheet-N.png` files to `directory`, with `column_count` images per row of the given `aspect_ratio`."""

    def __init__(self, directory: Path, column_count: int, aspect_ratio: float) -> None:
        for path in directory.glob("sheet-*.png"):
            path.unlink()
        self._directory = directory
        self._column_count = column_count
        self._cell_width = _SHEET_SIZE[0] // column_count
        self._cell_height = round(self._cell_width / aspect_ratio)
        self._cells: list[np.ndarray] = []

    def add_image(self, image: np.ndarray, caption: str) -> None:
        scale = min(self._cell_width / image.shape[1], self._cell_height / image.shape[0])
        width, height = (int(side * scale) for side in image.shape[1::-1])
        cell = np.zeros((self._cell_height, self._cell_width, 3), np.uint8)
        cell[:height, :width] = cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)
        (text_width, _), _ = cv2.getTextSize(caption, cv2.FONT_HERSHEY_SIMPLEX, 0.5, 1)
        cell[:24, : text_width + 12] = 0
        cv2.putText(cell, caption, (6, 17), cv2.FONT_HERSHEY_SIMPLEX, 0.5, (255, 255, 255), 1, cv2.LINE_AA)
        self._cells.append(cell)

    def write_files(self) -> None:
        cells = self._cells + [np.zeros_like(self._cells[0])] * (-len(self._cells) % self._column_count)
        rows = [np.hstack(cells[start:][: self._column_count]) for start in range(0, len(cells), self._column_count)]
        row_count = max(1, _SHEET_SIZE[1] // self._cell_height)
        for number, start in enumerate(range(0, len(rows), row_count), 1):
            cv2.imwrite(str(self._directory / f"sheet-{number}.png"), np.vstack(rows[start : start + row_count]))
