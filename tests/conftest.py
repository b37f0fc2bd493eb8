import os
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

from tests.support.json_keys import assert_json_keys

pytest_plugins = ["tests.support.browser"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    """The directory of real images and logs, which is not part of the repository."""
    directory = Path(os.environ.get("SKYMEND_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip("the real data is absent: set SKYMEND_DATA to its directory")
    return directory


@pytest.fixture(scope="session")
def skymend():
    """Run `skymend` in a subprocess, and check its exit status against `ok`, its `--json` keys, and for a traceback."""

    def run_command(*arguments, ok=True, **options):
        command = [sys.executable, "-m", "skymend", *map(str, arguments)]
        process = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
        assert "Traceback" not in process.stderr, process.stderr
        assert (process.returncode == 0) == ok, process.stderr
        if "--json" in arguments:
            assert_json_keys(arguments, process.stdout)
        return process

    return run_command


@pytest.fixture(scope="session")
def create_once(tmp_path_factory):
    """`create_once(name, create)` calls `create(path)` once for all of the run's workers, and returns the path."""
    base_directory = tmp_path_factory.getbasetemp()
    base_directory = base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory

    def get_or_create(name, create):
        with FileLock(base_directory / f"{name}.lock"):
            if not (base_directory / f"{name}.done").exists():
                create(base_directory / name)
                (base_directory / f"{name}.done").touch()
        return base_directory / name

    return get_or_create


@pytest.fixture(scope="session")
def town_data(create_once):
    """A labelled directory with masks, from two generated towns. Tests must not change it."""
    from skymend.town import Town, write_labelled

    def write_towns(directory):
        for seed in (1, 2):
            write_labelled(Town.generate(seed), directory, per_class=20, seed=seed)

    return create_once("town-data", write_towns)


@pytest.fixture(scope="session")
def town_model(create_once, town_data):
    """The path of a fast model trained on `town_data`."""
    from skymend.api.learning import train
    from skymend.town import TILE_M
    from skymend_common.model.recipe import Recipe

    return create_once("town.model", lambda path: train(town_data, path, recipe=Recipe.preset("fast", tile_m=TILE_M)))
