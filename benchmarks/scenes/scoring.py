"""What the scene benchmarks share: their options, their figures, and the final list as masks in its source frames."""

import json
import shutil
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

import skymend


@dataclass(frozen=True)
class BenchmarkOptions:
    model_path: Path
    directory: Path
    split: str
    limit: int | None
    seed: int

    def select_evenly(self, paths: Sequence[Path]) -> list[Path]:
        """Return at most `limit` evenly spaced items of `paths`."""
        count = min(self.limit or len(paths), len(paths))
        return [paths[index * len(paths) // count] for index in range(count)]

    def create_empty_directory(self, name: str) -> Path:
        shutil.rmtree(self.directory / name, ignore_errors=True)
        (self.directory / name).mkdir()
        return self.directory / name


@dataclass(frozen=True)
class Figure:
    name: str
    value: str
    target: str = ""

    def __str__(self) -> str:
        return f"{self.name:<58}{self.value:<22}{self.target and f'target {self.target}'}".rstrip()


@dataclass(frozen=True, eq=False)
class Listing:
    """One defect of the final list. `mask` covers `box_px` (left, top, right, bottom) of its source frame."""

    object_name: str
    box_px: tuple[int, int, int, int]
    mask: np.ndarray

    def render_mask(self, frame_shape: tuple[int, ...]) -> np.ndarray:
        """Return the defect's pixels as a bool array of the frame's height and width."""
        left, top, right, bottom = self.box_px
        canvas = np.zeros((max(bottom, frame_shape[0]), max(right, frame_shape[1])), bool)
        canvas[top:bottom, left:right] = self.mask
        return canvas[: frame_shape[0], : frame_shape[1]]


def format_fraction(count: int, total: int) -> str:
    return f"{count / total:.1%} ({count}/{total})" if total else "none"


def run_inspection(options: BenchmarkOptions, source: Path) -> Path:
    """Inspect `source` with the default settings, and return the output directory."""
    output_directory = options.create_empty_directory("inspection")
    skymend.inspect(options.model_path, source, output_directory)
    return output_directory


def inspect_photos(options: BenchmarkOptions, source: Path) -> dict[str, list[Listing]]:
    """Inspect the photo or directory `source`, and return the listings of inspection.json by file name."""
    output_directory = run_inspection(options, source)
    listings = defaultdict(list)
    for defect in json.loads((output_directory / "inspection.json").read_text())["defects"]:
        left, top, right, bottom = box_px = tuple(defect["picture"]["box_px"])
        mask = cv2.imread(str(output_directory / defect["mask"]), cv2.IMREAD_GRAYSCALE)
        mask = cv2.resize((mask > 0).astype(np.float32), (right - left, bottom - top), interpolation=cv2.INTER_AREA)
        listings[defect["picture"]["frame"]].append(Listing(defect["object"], box_px, mask >= 0.5))
    return listings
