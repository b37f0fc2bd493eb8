import csv
import re
import shutil

from skymend.town import Camera, Pose, Town, write_video
from tests.support.shell import run_page


def test_integrator_page_streams_same_defects_as_report(town_model, tmp_path):
    shutil.copy(town_model, tmp_path / "fleet.model")
    poses = [Pose(index / 2, 28 + index, 24, 45, 90) for index in range(8)]
    write_video(Town.generate(1, blocks=(1, 1)), poses, tmp_path / "flight.mp4", Camera(960, 720))
    output = run_page("docs/paths/integrator.md", tmp_path)
    with (tmp_path / "trial" / "defects.csv").open(encoding="utf-8-sig") as file:
        reported_ids = {row["id"] for row in csv.DictReader(file)}
    assert reported_ids
    assert set(re.findall(r"^(\S+): \w+, grade \d, at -?\d", output, re.MULTILINE)) == reported_ids
    assert "ms late" in output
