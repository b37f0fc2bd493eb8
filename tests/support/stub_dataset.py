"""A drone's real dataset, ledger and image copies, over text files whose features are one-hot vectors."""

import os
import zlib
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from skymend_client.federation.local_dataset import LocalDataset
from skymend_client.state.batches import BatchImage
from skymend_client.state.home import DroneHome
from skymend_client.training.dataset import Example
from skymend_common.stubs.sums_pb2 import ModelDelivery
from skymend_common.training.exchange import PartialSum, PartialSums, Request

FEATURE_COUNT = 1000
SEALED_SIZE_VARIABLE = "SKYMEND_STUB_SEALED_SIZE"
"""The environment variable with the size of the seeded vector that a sealing sums."""


@cache
def make_client_vector(name: str, size: int) -> np.ndarray:
    """Return `size` values seeded by `name`. They are multiples of 1/1024, so their sums are exact."""
    return np.random.default_rng(zlib.crc32(name.encode())).integers(-(2**20), 2**20, size) / 1024


def write_stub_images(home: DroneHome, label: str, image_ids: Iterable[int]) -> list[Path]:
    """Add one file per ID under `label` to the drone's images. An ID is the index of the image's one feature."""
    root = home.directory.with_name(f"{home.directory.name}-images")
    (root / label).mkdir(parents=True, exist_ok=True)
    paths = [root / label / f"{image_id}.jpg" for image_id in image_ids]
    for path in paths:
        path.write_text(path.stem)
    if home.settings.pictures != [root]:
        home.update_settings(pictures=[root])
    return paths


class StubClient:
    """The step "stub" gives the drone's seeded vector, with `settings["sample_counts"][block][name]` or 10 samples.

    Any other step gives the sums of the images' features, by label and over all labels, and the seeded vector.
    """

    def __init__(self, name: str, examples: Sequence[Example]) -> None:
        self.name = name
        self.examples = list(examples)
        self.file_digests = [example.path.read_bytes() for example in examples]
        self.split_values = np.ones(len(examples))
        self.sample_count = len(examples)

    def handle_request(self, request: Request) -> PartialSums:
        if request.step == "stub":
            values = make_client_vector(self.name, request.settings["size"]) + sum(request.arrays.values())
            sample_counts = request.settings.get("sample_counts", {"all": {}})
            return {
                name: PartialSum(counts.get(self.name, 10), {"x": values}) for name, counts in sample_counts.items()
            }
        labels = request.settings["labels"]
        size = int(os.environ.get(SEALED_SIZE_VARIABLE, 100))
        blocks = {label: self._sum_features([label]) for label in labels} | {"pooled": self._sum_features(labels)}
        return blocks | {"all": PartialSum(10, {"x": make_client_vector(self.name, size)})}

    def _sum_features(self, labels: Sequence[str]) -> PartialSum:
        pairs = zip(self.examples, self.file_digests, strict=True)
        image_ids = [int(content) % FEATURE_COUNT for example, content in pairs if str(example.label) in labels]
        return PartialSum(len(image_ids), {"features": np.bincount(np.array(image_ids, int), minlength=FEATURE_COUNT)})


class StubDataset(LocalDataset):
    def find_missing_blobs(self, backbone_digest: str, blobs: Mapping[str, bytes]) -> list[str]:
        return []

    def compute_response(
        self, key: str, images: Sequence[BatchImage], request: Request, is_private: bool = False
    ) -> PartialSums:
        return super().compute_response(key, images, request)

    def install_model(self, delivery: ModelDelivery) -> None:
        pass

    def _create_client(self, examples: Sequence[Example]) -> StubClient:
        return StubClient(self._home.settings.name, examples)

    def _check_memory_limit(self) -> None:
        """Stub drones may share the test's process."""
