import cv2
import numpy as np
import pytest
import rasterio
from PIL import Image

from skymend_client.bootstrap.sampling import MAX_FRAME_COUNT, find_footage, sample_frames
from skymend_common.utils.progress import no_op_progress
from tests.support.errors import raises_error


def write_noise(path, level=100, size=(160, 128)):
    cv2.imwrite(str(path), np.random.default_rng(0).integers(level, level + 30, (*size[::-1], 3), np.uint8))
    return path


def sample_sources(*sources):
    return sample_frames(find_footage(sources), no_op_progress)


def test_sample_frames_spreads_over_many_photos(tmp_path):
    for index in range(100):
        write_noise(tmp_path / f"{index:03}.bmp", 2 * index)
    indices = [frame.image.min() // 2 for frame in sample_sources(tmp_path, tmp_path / "000.bmp")]
    assert len(indices) == MAX_FRAME_COUNT and indices[0] <= 2 and set(np.diff(indices)) == {3, 4}


def test_sample_frames_applies_exif_orientation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(write_noise(tmp_path / "a.png", size=(1600, 400))).save(tmp_path / "a.jpg", exif=exif)
    [frame] = sample_sources(tmp_path / "a.jpg")
    assert frame.full_size == (400, 1600) == frame.read_full_image().shape[1::-1]
    assert frame.image.shape == (1344, 336, 3)


def test_sample_frames_mixes_video_and_photos(painted_video, tmp_path):
    frames = sample_sources(painted_video, write_noise(tmp_path / "a.png"))
    assert [frame.full_size for frame in frames] == [(640, 360)] * 10 + [(160, 128)]
    assert np.abs(frames[3].read_full_image().astype(int) - frames[3].image).mean() < 4


def test_sample_frames_splits_orthophoto_and_skips_blank_parts(tmp_path):
    pixels = np.random.default_rng(0).integers(60, 200, (3, 900, 2100), np.uint8)
    pixels[..., :700] = 0
    transform = rasterio.Affine(0.2, 0, 500_000, 0, -0.2, 5_000_000)
    with rasterio.open(tmp_path / "a.tif", "w", "GTiff", 2100, 900, 3, "EPSG:32615", transform, "uint8") as dataset:
        dataset.write(pixels)
    frames = sample_sources(tmp_path)
    assert len(frames) >= 2
    assert all(frame.is_window and max(frame.full_size) <= 1000 and frame.image.any() for frame in frames)


def test_sample_frames_skips_unusable_files_with_warning(tmp_path, caplog):
    write_noise(tmp_path / "good.png")
    write_noise(tmp_path / "small.png", size=(64, 64))
    cv2.imwrite(str(tmp_path / "blank.png"), np.zeros((200, 200, 3), np.uint8))
    (tmp_path / "corrupt.jpg").write_bytes(b"not an image")
    assert len(sample_sources(tmp_path)) == 1
    assert all(name in caplog.text for name in ("small.png", "blank.png", "corrupt.jpg"))
    with raises_error("bootstrap_footage_unusable", "blank.png"):
        sample_sources(tmp_path / "blank.png")


@pytest.mark.parametrize(
    ("name", "code"),
    [("missing", "source_not_found"), ("empty", "source_no_images"), ("a.txt", "source_unknown_format")],
)
def test_sample_frames_rejects_source(tmp_path, name, code):
    (tmp_path / "empty").mkdir()
    (tmp_path / "a.txt").write_text("notes")
    with raises_error(code, name):
        sample_sources(tmp_path / name)
