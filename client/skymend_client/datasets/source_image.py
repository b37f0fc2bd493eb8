"""The image that an export's shapes refer to. A JPEG is fully decoded only if its file cannot simply be copied."""

import shutil
from pathlib import Path, PureWindowsPath

import numpy as np
from PIL import Image, ImageOps

from skymend_client.datasets.annotations import AnnotatedImage, open_embedded_image
from skymend_client.datasets.run_length import Window
from skymend_client.imaging.file_names import IMAGE_SUFFIXES
from skymend_client.imaging.images import read_image
from skymend_client.imaging.metadata import read_header
from skymend_common.utils.errors import InputError


class SourceImage:
    def __init__(self, annotated_image: AnnotatedImage) -> None:
        """Raises InputError if the image is missing or corrupt, or if its size differs from the declared one."""
        name = annotated_image.name
        source = annotated_image.source
        declared_size = annotated_image.size
        if source is None:
            raise InputError(f"{name} cannot be found: give its directory with --pictures", code="import_image_missing")
        self._suffix = PureWindowsPath(name).suffix.lower()
        self._pixels: np.ndarray | None = None
        self._path: Path | None = None
        """Set if `read_image` on it returns exactly the pixels that were annotated."""
        if isinstance(source, bytes):
            try:
                self._pixels = np.asarray(ImageOps.exif_transpose(open_embedded_image(source)).convert("RGB"))
            except ValueError as error:
                raise InputError(
                    f"{name} is missing, and {error}: restore it", code="import_embedded_image_invalid"
                ) from error
            self.size = self._pixels.shape[1], self._pixels.shape[0]
        else:
            self._open_file(source, declared_size)
        if declared_size and declared_size != self.size:
            raise InputError(
                f"{name} is {self.size[0]} x {self.size[1]} px but was labelled at"
                f" {declared_size[0]} x {declared_size[1]} px: restore the image that was labelled",
                code="import_image_size_mismatch",
            )

    def save_crop(self, window: Window, directory: Path, stem: str) -> Path:
        """Write `window` to `directory` and return its path. A whole image file is copied byte for byte."""
        if self._path and window == (0, 0, *self.size) and self._suffix in IMAGE_SUFFIXES:
            return shutil.copyfile(self._path, directory / f"{stem}{self._suffix}")
        if self._pixels is None:
            assert self._path
            self._pixels = read_image(self._path)
        left, top, right, bottom = window
        path = directory / f"{stem}{'.jpg' if self._suffix in ('.jpg', '.jpeg') else '.png'}"
        Image.fromarray(self._pixels[top:bottom, left:right]).save(path, quality=95, subsampling=0, compress_level=3)
        return path

    def _open_file(self, path: Path, declared_size: tuple[int, int] | None) -> None:
        # This reads the whole file, which detects corruption. Only a JPEG is decoded at a reduced scale.
        preview = read_image(path, min_side_px=1)
        header = read_header(path)
        self._path = path
        if header and header.format in ("JPEG", "MPO"):
            self.size = header.upright_size
        else:
            self.size = preview.shape[1], preview.shape[0]
            self._pixels = preview
        # Some tools ignore the EXIF orientation, which shows as a transposed declared size.
        if declared_size == self.size[::-1] != self.size and header and header.is_transposed:
            self._path = None
            self._pixels = read_image(path, apply_orientation=False)
            self.size = header.size
