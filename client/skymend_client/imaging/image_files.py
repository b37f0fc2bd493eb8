"""Open an image file of any supported format as a Pillow image, without decoding its pixels."""

import struct
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image, ImageFile, TiffImagePlugin

from skymend_client.imaging.file_names import HEIF_SUFFIXES, RAW_SUFFIX

_XMP_SEGMENT_PREFIX = b"http://ns.adobe.com/xap/1.0/\0"
_MAX_SUB_IFD_COUNT = 8


def open_image_file(path: Path) -> Image.Image:
    """Open `path` like `Image.open`. Its `info["xmp"]` is absent, or holds all of its XMP packets as bytes."""
    if path.suffix.lower() in HEIF_SUFFIXES:
        import pi_heif

        pi_heif.register_heif_opener()
    image = _DngImageFile(path) if path.suffix.lower() == RAW_SUFFIX else Image.open(path)
    # Pillow retains only the last packet of a JPEG, and an editor may append its own to the camera's.
    packets = [content for _, content in getattr(image, "applist", ()) if content.startswith(_XMP_SEGMENT_PREFIX)]
    if xmp := b"".join(packets) or _to_bytes(image.info.get("xmp")):
        image.info["xmp"] = xmp
    return image


def _to_bytes(value: Any) -> bytes:
    """Convert the value of a TIFF tag, whose type may be ASCII, BYTE or UNDEFINED."""
    if isinstance(value, tuple):
        return b"".join(bytes([part % 256]) if isinstance(part, int) else _to_bytes(part) for part in value)
    return value.encode(errors="replace") if isinstance(value, str) else value if isinstance(value, bytes) else b""


class _DngImageFile(ImageFile.ImageFile):
    """A raw photo, which LibRaw develops with the camera's white balance. Pillow alone would read its thumbnail."""

    format = "DNG"

    def _open(self) -> None:
        assert self.fp
        self._is_developed = False
        self._tags = Image.Exif()
        try:
            self._tags.load_from_fp(self.fp)
            for ifd in (ExifTags.IFD.Exif, ExifTags.IFD.GPSInfo):  # They are cached while the file is open.
                self._tags.get_ifd(ifd)
            raw_tags = max(self._read_ifds(), key=lambda tags: tags.get(ExifTags.Base.ImageWidth, 0))
            sensor_size = raw_tags[ExifTags.Base.ImageWidth], raw_tags[ExifTags.Base.ImageLength]
            width, height = raw_tags.get(ExifTags.Base.DefaultCropSize, sensor_size)
        except struct.error as error:
            raise SyntaxError("its TIFF structure is truncated") from error
        self._size = int(width), int(height)
        self._mode = "RGB"
        self.info["xmp"] = _to_bytes(self._tags.get(ExifTags.Base.XMLPacket))

    def _read_ifds(self) -> list[Any]:
        assert self.fp
        self.fp.seek(0)
        header = self.fp.read(8)
        offsets = self._tags.get(ExifTags.Base.SubIFDs, ())
        ifds: list[Any] = [self._tags]
        for offset in (offsets if isinstance(offsets, tuple) else (offsets,))[:_MAX_SUB_IFD_COUNT]:
            ifds.append(TiffImagePlugin.ImageFileDirectory_v2(header))
            self.fp.seek(offset)
            ifds[-1].load(self.fp)
        return ifds

    def getexif(self) -> Image.Exif:
        return self._tags

    def load(self) -> Any:
        if not self._is_developed:
            import rawpy

            try:
                with Path(str(self.filename)).open("rb") as file, rawpy.imread(file) as raw:
                    image = Image.fromarray(raw.postprocess(use_camera_wb=True, user_flip=0))
            except rawpy.LibRawError as error:
                raise OSError(f"LibRaw reports {error}") from error
            # DNG's default crop removes a margin of a few pixels, which exists only for demosaicing.
            left, top = (
                max(0, (side - cropped_side) // 2) for side, cropped_side in zip(image.size, self.size, strict=True)
            )
            self.im = image.resize(self.size, box=(left, top, image.width - left, image.height - top)).im
            self._is_developed = True
        return Image.Image.load(self)
