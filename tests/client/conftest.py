import pytest

from skymend.town import write_video
from tests.support.painted_scenes import CAMERA, build_small_town, inspect_painted_scene, plan_straight_flight


@pytest.fixture(scope="session")
def painted_video(create_once):
    """Five seconds over the small painted town, with an SRT beside it."""
    return (
        create_once(
            "painted",
            lambda directory: write_video(build_small_town(), plan_straight_flight(), directory / "a.mp4", CAMERA),
        )
        / "a.mp4"
    )


@pytest.fixture(scope="session")
def painted_flight(create_once, painted_video):
    """The directory of that video's inspection. Tests must not modify it."""
    return create_once("painted-flight", lambda directory: inspect_painted_scene(painted_video, directory))
