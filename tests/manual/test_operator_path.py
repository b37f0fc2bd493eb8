import shutil

from skymend_common.model.model import Model
from skymend_server.state.home import ServerHome
from tests.support.shell import read_code_blocks, run_page

PAGE = "docs/paths/operator.md"


def test_operator_page_enrols_trains_revokes_and_rolls_back(town_data, tmp_path):
    for index, image_path in enumerate(sorted(town_data.glob("roof/*/*.jpg"))):
        batch = "later" if index % 8 < 3 else "images"
        directory = tmp_path / batch / f"north-{index % 3 + 1}" / image_path.parent.relative_to(town_data)
        directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(image_path, directory)
    output = run_page(PAGE, tmp_path)
    assert dict(read_code_blocks(PAGE))["console"] in output
    assert "Waiting: secure aggregation needs 3 drones, and the fleet has 2" in output
    home = ServerHome(tmp_path / "server")
    assert [home.registry.get_record(version).batches for version in (1, 2)] == [[1], [1, 2]]
    assert [batch.state for batch in home.batches.list_batches()] == ["active", "dropped"]
    assert home.registry.get_current_version() == 1
    assert Model.load(tmp_path / "fleet.model").lineage["cohort"] == ["north-1", "north-2", "north-3"]
    assert Model.load(tmp_path / "fleet.model").lineage["version"] == 1
    assert (tmp_path / "server.log").read_text().count('"action": "was refused"') <= 1
    assert "north-3 was revoked" in (tmp_path / "north-3.log").read_text()
