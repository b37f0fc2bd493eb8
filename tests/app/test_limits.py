"""A command rejects input over a documented size limit in one line, without allocating the memory to read it."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from skymend.town.flights import write_flights
from tests.support.errors import assert_command_error
from tests.support.memory_limit import limit_memory

SAMPLE_MODEL_PATH = Path(__file__).parents[1] / "common" / "model" / "model-format-1" / "adapted.model"


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("limits")
    for name in ("huge.model", "huge.geojson", "huge.ulg"):
        with (directory / name).open("wb") as sparse_file:
            sparse_file.write(b"ULog\x01\x12\x35\x01" if name.endswith("ulg") else b"{")
            sparse_file.truncate(2**32)
    Image.new("RGB", (8, 8)).save(image_path := directory / "huge.bmp")
    image_path.write_bytes(
        image_path.read_bytes()[:18] + np.int32([30_000, 30_000]).tobytes() + image_path.read_bytes()[26:]
    )
    shutil.copy(SAMPLE_MODEL_PATH, directory / "small.model")
    write_flights(directory / "logs", np.array([[0, 0], [100, 0.0]]), flight_count=2)
    (directory / "images/roof").mkdir(parents=True)
    for index in range(5001):
        (directory / f"images/roof/{index}.jpg").touch()
    return directory


@pytest.mark.parametrize(
    ("line", "code", "limit"),
    [
        ("predict huge.model huge.bmp", "model_too_large", "2 GB"),
        ("predict small.model huge.bmp", "images_all_unreadable", "160,000,000 pixels"),
        ("adapt small.model images --out m", "adapt_too_many_images", "5000"),
        ("simulate images --drones 251 --out m", "simulation_invalid_drone_count", "250 drones"),
        ("track huge.ulg", "log_too_large", "2000 MB"),
        ("waypoints logs --no-fly huge.geojson --out route", "features_too_large", "100 MB"),
        ("map images --out site", "survey_too_many_photos", "3,000"),
    ],
)
def test_command_rejects_oversized_input_under_memory_limit(skymend, inputs, line, code, limit):
    env = {**os.environ, "OMP_NUM_THREADS": "1"}  # On a large machine, every thread would reserve its own buffers.
    process = skymend(*line.split(), ok=False, cwd=inputs, env=env, preexec_fn=limit_memory)
    assert_command_error(process, code)
    assert limit in process.stderr  # For an image, the limit is in the warning that skips it.
    assert process.returncode == 2
