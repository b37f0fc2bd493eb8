"""Georeferencing consistency on the real photos: `python -m benchmarks.inspection.survey`.

The error is the distance between one keypoint's ground positions in two photos. The keypoints are SIFT matches, which
inspection does not use. The publisher's point cloud tells which of them lie on open ground.
"""

import itertools
import logging
from unittest.mock import patch

import cv2
import laspy
import numpy as np
import pyproj
from scipy.spatial import KDTree

from benchmarks.measure import DATA_DIRECTORY
from skymend_client.sources.frame import Rig
from skymend_client.sources.photos import PhotoSource
from skymend_common.utils.progress import no_op_progress

DOWNSCALE_FACTOR = 4


def match_keypoints(first_features, second_features) -> np.ndarray | None:
    """Return the [n, 2, 2] pixel pairs that pass the ratio test and RANSAC, or None if there are too few matches."""
    first_keypoints, first_descriptors = first_features
    second_keypoints, second_descriptors = second_features
    neighbours = cv2.BFMatcher().knnMatch(first_descriptors, second_descriptors, k=2)
    matches = [best for best, second in neighbours if best.distance < 0.7 * second.distance]
    if len(matches) < 25:
        return None
    pairs = np.array([(first_keypoints[match.queryIdx].pt, second_keypoints[match.trainIdx].pt) for match in matches])
    inlier_mask = cv2.findFundamentalMat(pairs[:, 0].copy(), pairs[:, 1].copy(), cv2.FM_RANSAC, 1.0)[1].ravel() > 0
    return pairs[inlier_mask]


def main() -> None:
    logging.disable(logging.WARNING)
    directory = DATA_DIRECTORY / "survey" / "photos"
    paths = sorted(directory.glob("*.JPG"))
    adjusted = PhotoSource(directory, paths, Rig(), 2, no_op_progress)
    with patch.object(PhotoSource, "_adjust_cameras"):
        unadjusted = PhotoSource(directory, paths, Rig(), 2, no_op_progress)
    sources = {"tags alone": unadjusted, "as inspected": adjusted}
    cloud = laspy.read(DATA_DIRECTORY / "survey" / "reference-cloud.laz").xyz
    lon, lat = pyproj.Transformer.from_crs(32615, 4326, always_xy=True).transform(*cloud[:, :2].T)
    tree = KDTree(adjusted.origin.to_metres(lat, lon))
    ground_level_m = np.percentile(cloud[:, 2], 40)

    sift = cv2.SIFT.create(2500)
    features = {
        path: sift.detectAndCompute(cv2.imread(str(path), cv2.IMREAD_REDUCED_GRAYSCALE_4), None) for path in paths
    }
    errors_m = {name: [] for name in sources}
    for path_pair in itertools.combinations(paths, 2):
        if (pixel_pairs := match_keypoints(*(features[path] for path in path_pair))) is None:
            continue
        pixel_pairs = (pixel_pairs + 0.5) * DOWNSCALE_FACTOR
        positions_m = {
            name: [source.cameras[path].to_plane(pixel_pairs[:, index]) for index, path in enumerate(path_pair)]
            for name, source in sources.items()
        }
        neighbourhoods = tree.query_ball_point(np.mean(positions_m["as inspected"], axis=0), 3)
        is_on_ground = np.array(
            [len(rows) > 200 and np.abs(cloud[rows, 2] - ground_level_m).max() < 2 for rows in neighbourhoods], bool
        )
        for name, (first, second) in positions_m.items():
            errors_m[name] += np.linalg.norm(first - second, axis=1)[is_on_ground].tolist()
    for name, errors in errors_m.items():
        median, p95 = np.percentile(errors, (50, 95))
        fraction = np.mean(np.less(errors, 3))
        print(f"{name}: {len(errors)} keypoints, median {median:.2f} m, 95% {p95:.2f} m, {fraction:.1%} within 3 m")


if __name__ == "__main__":
    main()
