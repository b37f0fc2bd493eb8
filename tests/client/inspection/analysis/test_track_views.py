"""Every listed outline is the mask of its own thumbnail, however many frames the defect spans."""

import cv2
import numpy as np
import pytest
import rasterio
import shapely

from skymend_client.geometry import homography
from skymend_client.imaging.mask_files import read_mask
from tests.support.painted_scenes import MAGENTA, encode_images, inspect_painted_scene

STRIPE_WIDTH_PX = 10


def paint_stripe(shape, start_x, stop_x):
    noise = np.random.default_rng(0).integers(30, 220, (shape[0] // 6, shape[1] // 6), np.uint8)
    image = cv2.cvtColor(cv2.resize(noise, shape[::-1], interpolation=cv2.INTER_NEAREST), cv2.COLOR_GRAY2RGB)
    image[170 : 170 + STRIPE_WIDTH_PX, start_x:stop_x] = MAGENTA
    return image


def assert_outlines_equal_masks(directory, defects):
    for defect in defects:
        mask = read_mask(directory / defect.mask)
        assert mask.shape == defect.picture.size[::-1]
        traced = homography.transform_geometry(defect.picture.to_plane, homography.trace_outline(mask))
        assert (traced & defect.outline).area > 0.8 * (traced | defect.outline).area


@pytest.mark.parametrize("source_type", ["photos", "video"])
def test_defect_longer_than_frame_is_partitioned_among_views(tmp_path, source_type):
    ground = paint_stripe((360, 1800), 100, 1700)
    if source_type == "video":
        source = encode_images(tmp_path / "pass.mp4", [ground[:, x : x + 640] for x in range(0, 1161, 40)])
    else:
        source = tmp_path / "photos"
        source.mkdir()
        for x in range(0, 1161, 290):
            cv2.imwrite(str(source / f"{x:04}.png"), ground[:, x : x + 640, ::-1])
    defects = inspect_painted_scene(source, tmp_path / "out").defects

    assert 3 <= len(defects) <= 5
    assert len({defect.id.partition("-")[0] for defect in defects}) == 1
    assert_outlines_equal_masks(tmp_path / "out", defects)
    total_area = sum(defect.outline.area for defect in defects)
    assert total_area == pytest.approx(1600 * STRIPE_WIDTH_PX, rel=0.15)
    assert shapely.union_all([defect.outline for defect in defects]).area == pytest.approx(total_area, rel=0.01)


def test_defect_across_orthophoto_windows_has_one_mosaic(tmp_path):
    image = paint_stripe((360, 3600), 300, 3300)
    transform = rasterio.Affine(0.08, 0, 576_000, 0, -0.08, 5_188_000)
    with rasterio.open(
        tmp_path / "a.tif", "w", "GTiff", 3600, 360, 3, "EPSG:32615", transform, "uint8", tiled=True
    ) as dataset:
        dataset.write(image.transpose(2, 0, 1))
    inspection = inspect_painted_scene(tmp_path / "a.tif", tmp_path / "out")

    assert inspection.frames_analysed > 1
    [defect] = inspection.defects
    assert defect.area_m2 == pytest.approx(3000 * STRIPE_WIDTH_PX * 0.08**2, rel=0.1)
    assert_outlines_equal_masks(tmp_path / "out", [defect])
