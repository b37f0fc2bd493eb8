"""One run of `skymend bootstrap` on generated photos, with a stub of SigLIP and a short schedule."""

import shlex
from dataclasses import replace
from functools import cache

import pytest
from typer.testing import CliRunner

from skymend.cli.main import app
from skymend.town import Pose, Town, write_photos
from skymend_client.bootstrap import crack_decoder, pipeline, pseudo_labels
from tests.support.json_keys import assert_json_keys
from tests.support.shell import read_code_blocks
from tests.support.stub_siglip import write_stub_siglip

PAGE = "docs/paths/inspector.md"
POSES = [Pose(number, east_m, 24, 36, 90) for number, east_m in enumerate((14, 23, 32, 41, 50))]


@cache
def generate_town():
    return Town.generate(7, blocks=(1, 1))


def shorten_schedule(monkeypatch):
    monkeypatch.setattr(pseudo_labels, "_CONFIG", replace(pseudo_labels._CONFIG, total_cell_count=3000))
    monkeypatch.setattr(crack_decoder, "_CONFIG", replace(crack_decoder._CONFIG, step_count=4, learning_rate=1e-4))
    counts = {"scene_view_count": 25, "image_view_count": 2, "tiles_per_object": 10, "background_count": 16}
    monkeypatch.setattr(pipeline, "_CONFIG", replace(pipeline._CONFIG, **counts))


def get_bootstrapped_town(create_once):
    """Return a directory with `photos`, and the `site.model` that the first command of `PAGE` made of them."""

    def run_bootstrap(directory):
        write_photos(generate_town(), POSES, directory / "photos")
        command = next(text for language, text in read_code_blocks(PAGE) if language == "console")
        arguments = [*shlex.split(command)[1:], "--json", "--vision-language-model", "siglip"]
        write_stub_siglip(directory / "siglip")
        with pytest.MonkeyPatch.context() as monkeypatch:
            shorten_schedule(monkeypatch)
            monkeypatch.chdir(directory)
            monkeypatch.setattr("skymend.cli.main.log_warnings_to_stderr", lambda: None)
            result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        assert_json_keys(arguments, result.stdout)

    return create_once("bootstrapped-town", run_bootstrap)
