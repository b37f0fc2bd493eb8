"""The inspector's page, on generated photos. A stub replaces SigLIP, and a script the user."""

import csv
import json
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import httpx

from skymend.town import write_photos
from tests.support.bootstrapped_town import PAGE, POSES, generate_town, get_bootstrapped_town
from tests.support.ground_truth import score_inspection
from tests.support.shell import read_code_blocks, run_page


@contextmanager
def start_review(command, cwd):
    words = [sys.executable, "-m", *shlex.split(command), "--no-browser"]
    with subprocess.Popen(words, cwd=cwd, stdout=subprocess.PIPE, text=True) as process:
        try:
            origin, token = process.stdout.readline().strip().split("/?token=")
            with httpx.Client(base_url=origin, params={"token": token}, trust_env=False, timeout=120) as client:
                yield client
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0


def test_inspector_page_yields_repair_list_mission_and_comparison(tmp_path, create_once):
    shutil.copytree(get_bootstrapped_town(create_once), tmp_path, dirs_exist_ok=True)
    town = generate_town()
    write_photos(town.repaired(town.defects), POSES[::2], tmp_path / "later-photos")
    _, check_command = (text for language, text in read_code_blocks(PAGE) if language == "console")

    run_page(PAGE, tmp_path)
    score = score_inspection(tmp_path / "flight", town.defects)
    assert score.detected_count >= 5 and score.false_positive_count <= 3
    defects = json.loads((tmp_path / "flight" / "inspection.json").read_text())["defects"]
    assert {("roof", True), ("road", True), ("lawn", False)} <= {(row["object"], row["suspected"]) for row in defects}
    assert json.loads((tmp_path / "mission" / "mission.plan").read_text())["mission"]["items"]
    assert all((tmp_path / "mission" / name).exists() for name in ("map.html", "mission.waypoints", "mission.kmz"))
    with (tmp_path / "changes" / "changes.csv").open() as file:
        assert sum(row["status"] == "repaired" for row in csv.DictReader(file)) >= 3

    with start_review(check_command, tmp_path) as client:
        defect_id = client.get("/api/defects").json()["defects"][0][0]
        revision = client.get(f"/api/defects/{defect_id}").json()["revision"]
        client.post(f"/api/defects/{defect_id}", json={"revision": revision, "verdict": "reject"}).raise_for_status()
    assert defect_id not in (tmp_path / "flight" / "defects.csv").read_text()
