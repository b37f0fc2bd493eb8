"""The requests that the review page makes."""

import base64
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cv2
import httpx
import numpy as np

from skymend.api.review import review


class ReviewClient:
    def __init__(self, client: httpx.Client) -> None:
        self._client = client

    def fetch_json(self, path: str, body: dict[str, Any] | None = None) -> Any:
        response = self._client.get(path) if body is None else self._client.post(path, json=body)
        if response.is_error:
            raise RuntimeError(f"{path}: {response.text}")
        return response.json()

    def wait_until_idle(self) -> dict[str, Any]:
        while (state := self.fetch_json("/api/state"))["working"]:
            time.sleep(0.5)
        if failure := state["learning"]["failure"]:
            raise RuntimeError(failure)
        return state

    def run_job(self, path: str) -> dict[str, Any]:
        """Start the job at `path`, which learns or inspects, and return the result that the Learn view shows."""
        self.fetch_json(path, {})
        return self.wait_until_idle()["learning"]["result"]


@contextmanager
def open_review(source: Path, label_directory: Path, model_path: Path | None = None) -> Iterator[ReviewClient]:
    with (
        review(source, label_directory, model=model_path) as page,
        httpx.Client(base_url=page.origin, trust_env=False, timeout=600) as http_client,
    ):
        http_client.headers["Authorization"] = f"Bearer {page.guard.token}"
        client = ReviewClient(http_client)
        client.wait_until_idle()
        yield client


def copy_photos(paths: Sequence[Path], directory: Path) -> Path:
    directory.mkdir()
    for path in paths:
        shutil.copyfile(path, directory / path.name)
    return directory


def decode_png_uri(uri: str) -> np.ndarray:
    return cv2.imdecode(np.frombuffer(base64.b64decode(uri.partition(",")[2]), np.uint8), cv2.IMREAD_GRAYSCALE)
