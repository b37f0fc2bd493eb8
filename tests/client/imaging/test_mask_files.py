import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import ExifTags, Image

from skymend_client.imaging.mask_files import read_mask, write_mask
from tests.support.errors import raises_error


def make_colour_image(mask, background, foreground):
    return Image.fromarray(np.where(mask[..., None], foreground, background).astype(np.uint8))


def make_palette_image(indices, palette):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(palette)
    return image


ENCODERS = {
    "one bit": Image.fromarray,
    "0 and 1": lambda mask: Image.fromarray(mask.astype(np.uint8)),
    "0 and 255": lambda mask: Image.fromarray(mask.astype(np.uint8) * 255),
    "16 bits": lambda mask: Image.fromarray(mask.astype(np.uint16) * 256),
    "dim blue": lambda mask: make_colour_image(mask, (0, 0, 0), (0, 0, 1)),
    "opaque RGBA": lambda mask: make_colour_image(mask, (0, 0, 0, 255), (255, 0, 0, 255)),
    "red on a transparent white layer": lambda mask: make_colour_image(mask, (255, 255, 255, 0), (255, 0, 0, 128)),
    "VOC palette": lambda mask: make_palette_image(mask, [0, 0, 0, 128, 0, 0]),
    "palette with a purple background": lambda mask: make_palette_image(mask, [68, 1, 84, 253, 231, 37]),
    "palette with white first": lambda mask: make_palette_image(~mask, [255, 255, 255, 0, 0, 0]),
}


@pytest.mark.parametrize("encoding", ENCODERS)
@given(arrays(bool, st.tuples(st.integers(1, 6), st.integers(1, 6))))
@example(np.ones((2, 3), bool))
@example(np.zeros((2, 3), bool))
def test_read_mask_accepts_every_encoding(tmp_path_factory, encoding, mask):
    path = tmp_path_factory.getbasetemp() / "encoded.mask.png"
    ENCODERS[encoding](mask).save(path)
    np.testing.assert_array_equal(read_mask(path, mask.shape), mask)


def test_read_mask_accepts_black_on_transparent(tmp_path):
    mask = np.eye(4, dtype=bool)
    make_colour_image(mask, (0, 0, 0, 0), (0, 0, 0, 255)).save(tmp_path / "x.png")
    np.testing.assert_array_equal(read_mask(tmp_path / "x.png"), mask)


def test_read_mask_applies_exif_orientation(tmp_path):
    mask = np.eye(2, 3, dtype=bool)
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = 6
    Image.fromarray(mask).save(tmp_path / "x.png", exif=tags)
    np.testing.assert_array_equal(read_mask(tmp_path / "x.png"), np.rot90(mask, -1))


def test_read_mask_rejects_wrong_size(tmp_path):
    write_mask(tmp_path / "a.mask.png", np.ones((20, 30), bool))
    with raises_error("mask_size_mismatch", "a.mask.png", "mask is 30 x 20 px", "image is 20 x 30"):
        read_mask(tmp_path / "a.mask.png", (30, 20, 3))


@pytest.mark.parametrize("byte_count", [0, 10, 60])
def test_read_mask_rejects_truncated_file(tmp_path, byte_count):
    path = tmp_path / "a.mask.png"
    write_mask(path, np.random.default_rng(0).random((40, 40)) < 0.5)
    path.write_bytes(path.read_bytes()[:byte_count])
    with raises_error("mask_unreadable", "a.mask.png"):
        read_mask(path)
