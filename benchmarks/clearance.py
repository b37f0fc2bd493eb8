"""How far the clearance check underestimates obstacle heights: python -m benchmarks.clearance survey|woods"""

import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np
from scipy.spatial import KDTree

from benchmarks.measure import DATA_DIRECTORY
from skymend.api.mapping import Map, make_map
from skymend.town import Camera, Town
from skymend.town.houses import ExtrudedTown, plan_mapping_flight
from skymend.town.town import GROUND_ALTITUDE_M, SOUTH_WEST
from skymend_client.fusion.clearance import HeightSource, ObstacleMap
from skymend_client.geometry.camera import View
from skymend_client.geometry.vectors import normalize_vectors
from skymend_client.imaging.images import read_resized_image
from skymend_client.mapping.poses.reconstruction import Reconstruction
from tests.support.wooded_town import WoodedTown, generate_tree


def print_scores(title: str, site_map: Map, true_points: np.ndarray) -> None:
    """Compare, at each cell within 5 m of [n, 3] `true_points`, the highest of them with the check's altitude."""
    obstacles = ObstacleMap(site_map)
    grid = obstacles.grid
    max_true_altitudes = np.full(grid.shape, np.nan, np.float32)
    columns, rows = grid.to_pixels(true_points).clip(0, np.subtract(grid.shape[::-1], 1)).astype(int).T
    np.fmax.at(max_true_altitudes, (rows, columns), true_points[:, 2])
    expected = obstacles.dilate_heights(max_true_altitudes)
    mask = np.isfinite(expected)
    checked_altitudes = obstacles.max_altitudes.max(axis=0)
    print(f"{title}: {len(true_points):,} points, {mask.sum() * grid.cell_size**2:,.0f} m2")
    for name, altitudes in (
        ("surface alone", obstacles.max_altitudes[HeightSource.SURFACE]),
        ("as checked", checked_altitudes),
    ):
        errors_m = expected[mask] - altitudes[mask]
        print(
            f"  {name}: over 1 m too low at {(errors_m > 1).mean():.1%}, over 5 m at {(errors_m > 5).mean():.1%}, "
            f"at worst {errors_m[errors_m < np.inf].max(initial=-np.inf):.1f} m; median {-np.median(errors_m):+.1f} m"
        )
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * round(3 / grid.cell_size) + 1,) * 2)
    near_errors_m = cv2.dilate(np.nan_to_num(max_true_altitudes, nan=-1e9), kernel) - checked_altitudes
    print(f"  for obstacles within 3 m: at worst {near_errors_m.max():.1f} m too low")
    assumed = obstacles.max_altitudes[HeightSource.NONE][mask]
    print(f"  {np.isfinite(assumed).mean():.0%} at the flight's level, {(assumed == np.inf).mean():.0%} rejected")
    errors_m = (expected[mask] - obstacles.max_altitudes[HeightSource.CEILING][mask])[assumed == -np.inf]
    if len(errors_m):
        print(f"  under the ceiling: median {-np.median(errors_m):+.1f} m, at worst {errors_m.max():.1f} m too low")


def detect_root_sift(view: View) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the pixels, rays and RootSIFT descriptors of `view`."""
    gray = read_resized_image(view.path, view.intrinsics.fit_size(1000), grayscale=True)
    keypoints, descriptors = cv2.SIFT.create(9000, enable_precise_upscale=True).detectAndCompute(gray, None)
    pixels = (np.array([keypoint.pt for keypoint in keypoints]) + 0.5) * view.intrinsics.size[0] / gray.shape[1]
    rays = view.cast_rays(pixels).astype(np.float32)
    return pixels, rays, np.sqrt(descriptors / descriptors.sum(axis=1, keepdims=True))


def triangulate_crown_points(site_map: Map) -> np.ndarray:
    """Return points over 3 m above the median ground, from epipolar SIFT matches, which the map does not use."""
    views = site_map.views
    features = [detect_root_sift(view) for view in views]
    batches = []
    for first, second in sorted(KDTree([view.position for view in views]).query_pairs(16)):
        first_pixels, first_rays, first_descriptors = features[first]
        second_pixels, second_rays, second_descriptors = features[second]
        baseline = (views[second].position - views[first].position).astype(np.float32)
        is_epipolar = np.abs(normalize_vectors(np.cross(first_rays, baseline)) @ second_rays.T) < 0.002
        similarities = (first_descriptors @ second_descriptors.T) * is_epipolar
        best_indices = similarities.argmax(axis=1)
        best_similarities = similarities.max(axis=1)
        similarities[np.arange(len(best_indices)), best_indices] = 0
        matched_indices = np.flatnonzero(1 - best_similarities < 0.8**2 * (1 - similarities.max(axis=1)))
        match_count = len(matched_indices)
        tracks = Reconstruction(
            views=[views[first], views[second]],
            points=np.zeros((match_count, 3)),
            view_indices=np.repeat([0, 1], match_count),
            point_indices=np.tile(np.arange(match_count), 2),
            pixels=np.vstack([first_pixels[matched_indices], second_pixels[best_indices[matched_indices]]]),
        )
        batches.append(np.unique(tracks.triangulate_points(0.2).points.round(1), axis=0))
    points = np.vstack(batches)
    points = points[points[:, 2] > np.nanmedian(site_map.relief().measured_heights) + 3]
    return points[KDTree(points).query(points, 4)[0][:, -1] < 1]  # A false match gives an isolated point.


def benchmark_survey(directory: Path) -> None:
    """Score against the publisher's cloud, after one vertical offset, and against separately triangulated crowns."""
    import laspy

    site_map = make_map(DATA_DIRECTORY / "survey" / "photos", directory)
    cloud = laspy.read(DATA_DIRECTORY / "survey" / "reference-cloud.laz").xyz - (*site_map.site.origin, 0)
    cloud[:, 2] += np.median(site_map.relief().sample_heights(cloud) - cloud[:, 2])
    print_scores("publisher's cloud", site_map, cloud)
    print_scores("crowns", site_map, triangulate_crown_points(site_map))


def benchmark_woods(directory: Path) -> None:
    """Score generated towns with 12 trees each, 6 to 28 m high and from sparse to dense, flown at 40 to 60 m."""
    for seed, height_m, photo_spacing_m, lane_spacing_m in (
        (51, 40, 12, 22),
        (52, 50, 15, 30),
        (53, 60, 18, 32),
        (42, 60, 18, 32),
    ):
        rng = np.random.default_rng(seed)
        town = Town.generate(seed, blocks=(2, 2), defects_per_block=0)
        trees = rng.uniform((8, 8, 6, 1.5), (*np.subtract(town.size_m, 8), 28, 6), (12, 4))
        leaves = np.vstack([generate_tree(rng, *tree, int(rng.uniform(10, 60) * tree[3] ** 2)) for tree in trees])
        poses = plan_mapping_flight(town, height_m, photo_spacing_m, lane_spacing_m)
        photo_directory = WoodedTown(town, leaves).write_photos(poses, directory / f"{seed}", Camera(800, 600))
        site_map = make_map(photo_directory, directory / f"map-{seed}")
        positions = np.mgrid[0 : town.size_m[0] : 0.5, 0 : town.size_m[1] : 0.5].reshape(2, -1).T
        surface_points = np.column_stack([positions, ExtrudedTown(town).get_heights(positions)])
        offset = (*np.subtract(SOUTH_WEST, site_map.site.origin), GROUND_ALTITUDE_M)
        true_points = np.vstack([leaves[:, :3], surface_points]) + offset
        print_scores(f"from {height_m} m, {site_map.quality.placed} photos", site_map, true_points)


BENCHMARKS = {"survey": benchmark_survey, "woods": benchmark_woods}


def main() -> None:
    for name in sys.argv[1:] or BENCHMARKS:
        with tempfile.TemporaryDirectory() as directory:
            BENCHMARKS[name](Path(directory))


if __name__ == "__main__":
    main()
