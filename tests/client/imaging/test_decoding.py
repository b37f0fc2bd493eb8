import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image

from skymend_client.imaging.images import read_image, read_resized_image
from skymend_client.imaging.metadata import ImageHeader, read_geotag, read_header, read_image_size
from tests.support.errors import raises_error

RGB = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
GRAYSCALE_READERS = [
    lambda path: read_image(path, grayscale=True),
    lambda path: read_resized_image(path, (64, 48), grayscale=True),
]


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
@pytest.mark.parametrize("read", [read_image, *GRAYSCALE_READERS])
def test_readers_reject_32_bit_tiff(tmp_path, read, dtype):
    Image.fromarray(RGB[..., 0].astype(dtype)).save(tmp_path / "heights.tif")
    with raises_error("image_bit_depth", "heights.tif"):
        read(tmp_path / "heights.tif")


@pytest.mark.parametrize("read", GRAYSCALE_READERS)
def test_readers_scale_16_bit_samples(tmp_path, read):
    Image.fromarray(RGB[..., 0] * np.uint16(257)).save(tmp_path / "a.tif")
    np.testing.assert_array_equal(read(tmp_path / "a.tif"), RGB[..., 0])


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
def test_read_image_reduction_matches_opencv(tmp_path, name):
    Image.fromarray(RGB).save(tmp_path / name)
    expected = cv2.imread(str(tmp_path / name), cv2.IMREAD_REDUCED_COLOR_4)[..., ::-1]
    np.testing.assert_allclose(read_image(tmp_path / name, reduction=4), expected, atol=1)


def test_readers_agree_on_exif_orientation(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.BodySerialNumber: "A1"}
    Image.fromarray(RGB).save(path := tmp_path / "a.png", exif=exif)
    assert read_header(path) == ImageHeader((64, 48), "PNG", 6)
    assert read_header(path).upright_size == read_image(path).shape[1::-1] == (48, 64)
    assert read_image_size(path) == read_geotag(path).size == (64, 48)
    assert read_geotag(path).serial_number == "A1"
    np.testing.assert_array_equal(read_image(path, apply_orientation=False), RGB)
    np.testing.assert_array_equal(read_resized_image(path, (64, 48)), RGB)


@pytest.mark.parametrize("read", [read_header, read_image_size, read_geotag])
def test_metadata_readers_return_none_for_unreadable_file(tmp_path, read):
    (tmp_path / "text.jpg").write_text("not an image")
    assert read(tmp_path / "text.jpg") is None
    assert read(tmp_path / "missing.jpg") is None
