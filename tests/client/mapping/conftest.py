import numpy as np
import pytest

from skymend.api.mapping import Map, make_map
from skymend.town import Pose
from skymend.town.houses import plan_mapping_flight
from skymend_client.fusion import viewer
from tests.support.mapping_scene import CAMERA, SMALL_CAMERA, TREE, get_raised_town, make_lane_poses
from tests.support.wooded_town import WoodedTown, generate_tree


@pytest.fixture(scope="session")
def town_map(create_once):
    """A map from ten nadir photos and four from a second, oblique camera. Tests must not modify it."""

    def write_files(directory):
        town = get_raised_town()
        town.write_photos(plan_mapping_flight(town.town, 34, 12, 32)[:10], directory / "photos" / "nadir", CAMERA, 0.2)
        oblique_poses = [Pose(0, east_m, -8, 34, 0, -48) for east_m in (14, 25, 36, 47)]
        town.write_photos(oblique_poses, directory / "photos" / "oblique", CAMERA, 0.2, seed=1)
        make_map(directory / "photos", directory / "map")

    return Map.load(create_once("town-map", write_files) / "map")


@pytest.fixture(scope="session")
def lane_map(create_once):
    """A map from one lane of small photos over a tree that moves in the wind. Tests must not modify it."""

    def write_files(directory):
        leaves = generate_tree(np.random.default_rng(0), *TREE, 300)
        leaves[:, 4] = 0.5
        town = WoodedTown(get_raised_town().town, leaves)
        make_map(town.write_photos(make_lane_poses(5), directory / "photos", SMALL_CAMERA, 0.1), directory / "map")

    return Map.load(create_once("lane-map", write_files) / "map")


@pytest.fixture
def coarse_view(monkeypatch):
    """Reduce the 3D view's mesh, since a browser without a GPU takes seconds to draw the default one."""
    monkeypatch.setattr(viewer, "_CELLS", 15_000)
    monkeypatch.setattr(viewer, "_TEXTURE_PX", 512)


@pytest.fixture(scope="session")
def later_flight(create_once):
    """A video from another height and heading whose subtitles have a 3.6 m error, and its true poses."""
    poses = [Pose(time_s, 10 + 8 * time_s, 20 + 2 * time_s, 30, 75, -80) for time_s in np.arange(0, 5, 0.2)]

    def write_files(directory):
        directory.mkdir()
        get_raised_town().write_video(poses, directory / "later.mp4", CAMERA, gps_offset_m=(3, -2))

    return create_once("later-flight", write_files) / "later.mp4", poses


@pytest.fixture
def photos(tmp_path):
    """A directory with one short lane of small photos."""
    return get_raised_town().write_photos(make_lane_poses(), tmp_path / "photos", SMALL_CAMERA, 0.1)
