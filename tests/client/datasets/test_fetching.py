import hashlib
import io
import threading
import zipfile
from dataclasses import asdict, replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from PIL import Image

from skymend.api.data import fetch_data
from skymend_client.datasets.catalogue import CATALOGUE
from skymend_client.imaging.mask_files import read_mask
from skymend_client.training.dataset import scan
from tests.support.errors import assert_command_error, raises_error

SOIL_MASK = np.tri(8, dtype=bool)


def build_archive(*names):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name in names:
            Image.fromarray(np.where(SOIL_MASK, 250, 3).astype(np.uint8)).save(png := io.BytesIO(), "PNG")
            archive.writestr(name, png.getvalue())
    return content.getvalue()


LAWN_ARCHIVE = build_archive(
    *(f"EWS-Dataset/{split}/x{suffix}.png" for split in ("train", "validation") for suffix in ("", "_mask"))
)


@pytest.fixture
def serve_archive(monkeypatch):
    """Return a function that serves an archive from a local server, and points the catalogue at it."""

    class ArchiveHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, length, content = self.server.response
            self.send_response(status)
            self.send_header("Content-Length", length)
            self.end_headers()
            self.wfile.write(content)

    def set_response(name, content, status=200, length=None, **overrides):
        server.response = status, length or len(content), content
        url = f"http://127.0.0.1:{server.server_port}/set.zip"
        monkeypatch.setitem(CATALOGUE, name, replace(CATALOGUE[name], url=url, **overrides))
        return url

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), ArchiveHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield set_response
        server.shutdown()


def test_fetch_command_converts_layout_and_prints_credit(skymend, serve_archive, tmp_path):
    process = skymend(
        "data", "fetch", "lawn-cover", "--archive", serve_archive("lawn-cover", LAWN_ARCHIVE), cwd=tmp_path
    )
    for text in (process.stdout, (tmp_path / "lawn-cover/CREDIT.txt").read_text()):
        assert "Zenkl" in text and "CC BY-SA 4.0" in text
    assert sorted(path.name for path in (tmp_path / "lawn-cover").iterdir()) == ["CREDIT.txt", "train", "val"]
    (example,) = scan([tmp_path / "lawn-cover/val"])
    assert example.object == "lawn"
    np.testing.assert_array_equal(read_mask(example.mask), SOIL_MASK)


def test_fetch_scenes_writes_one_directory_per_class(serve_archive, tmp_path):
    content = build_archive("UCMerced_LandUse/Images/beach/beach00.tif", "UCMerced_LandUse/Images/river/river00.tif")
    serve_archive("scenes", content, md5=hashlib.md5(content).hexdigest())
    assert fetch_data("scenes", tmp_path / "out").pictures == 2
    assert [example.object for example in scan([tmp_path / "out"])] == ["beach", "river"]


def test_fetch_local_archive_confines_members_to_output(tmp_path):
    (tmp_path / "saved.zip").write_bytes(build_archive("set/images/DJI_1.JPG", "set/LICENSE", "../../stray.png"))
    fetch_data("survey", tmp_path / "out", archive=tmp_path / "saved.zip")
    files = sorted(path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*") if path.is_file())
    assert files == ["out/CREDIT.txt", "out/LICENSE", "out/photos/DJI_1.JPG", "saved.zip"]


@pytest.mark.parametrize(
    ("response", "code", "values"),
    [
        ({"content": b"", "status": 404}, "fetch_download_failed", ["--archive"]),
        ({"content": LAWN_ARCHIVE[:100], "length": len(LAWN_ARCHIVE)}, "fetch_download_failed", ["closed early"]),
        ({"content": LAWN_ARCHIVE, "length": 10**12}, "fetch_download_too_large", ["2000 MB"]),
        ({"content": b"<html>Sign in</html>"}, "archive_unreadable", []),
        ({"content": LAWN_ARCHIVE, "md5": "0" * 32}, "fetch_checksum_mismatch", []),
        ({"content": build_archive("other/cat.png")}, "fetch_no_images", ["lawn-cover"]),
    ],
)
def test_fetch_rejects_bad_download_without_output(serve_archive, tmp_path, response, code, values):
    url = serve_archive("lawn-cover", **response)
    with raises_error(code, url, *values):
        fetch_data("lawn-cover", tmp_path / "out")
    assert not any(tmp_path.iterdir())


def test_fetch_lists_but_rejects_unlicensed_dataset(skymend, tmp_path):
    assert "UAV-CrackX" in skymend("data", "fetch").stdout
    process = skymend("data", "fetch", "road-cracks", ok=False, cwd=tmp_path)
    assert_command_error(process, "fetch_no_licence", "road-cracks")


def test_fetch_result_keys_are_stable(serve_archive, tmp_path):
    serve_archive("lawn-cover", LAWN_ARCHIVE)
    result = asdict(fetch_data("lawn-cover", tmp_path / "out"))
    assert list(result) == ["set", "pictures", "sha256"]
    assert list(result["set"]) == ["name", "content", "credit", "licence", "page", "url", "md5"]
