import pytest

from skymend.town import write_video
from tests.support.painted_scenes import CAMERA, build_small_town, inspect_painted_scene, plan_straight_flight


@pytest.fixture(scope="session")
def repaired_flight(create_once):
    """The directory of an inspection of the painted town with every defect repaired. Tests must not modify it."""

    def inspect_repaired_town(directory):
        town = build_small_town().repaired(build_small_town().defects)
        inspect_painted_scene(write_video(town, plan_straight_flight(), directory / "a.mp4", CAMERA), directory / "out")

    return create_once("repaired-flight", inspect_repaired_town) / "out"
