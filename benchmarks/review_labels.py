"""Measure the label efficiency of review, with a simulated annotator that knows the ground truth.

python -m benchmarks.review_labels [actions|order]
"""

import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import fmean
from typing import Any

import httpx

from benchmarks.measure import DATA_DIRECTORY
from skymend.api.learning import evaluate, train
from skymend.api.review import review
from skymend_client.training.dataset import Example, scan
from skymend_common.model.labels import Label

RUN_COUNT = 5
ACTION_BUDGETS = 30, 60
LABEL_COUNTS = 20, 40, 80, 160, 320


class SimulatedAnnotator:
    """Drives the page's HTTP interface. Each image is named by its index in `ground_truth`."""

    def __init__(self, address: str, ground_truth: list[Example]) -> None:
        origin, token = address.split("/?token=")
        self.client = httpx.Client(base_url=origin, params={"token": token}, trust_env=False, timeout=60)
        self.ground_truth = ground_truth
        self.prefetched_group: dict[str, Label] = {}
        self.wait_until_idle()

    def wait_until_idle(self) -> dict[str, Any]:
        while (state := self.client.get("/api/state").json())["working"]:
            time.sleep(0.2)
        return state

    def show_group(self, size: int, group: dict[str, Label] | None = None) -> dict[str, Label]:
        """Return `group`, or else the next group. Like the page, prefetch the following one before it is labelled."""
        group = group or self.prefetched_group or self.fetch_group(size, [])
        self.prefetched_group = self.fetch_group(size, list(group))
        return group

    def fetch_group(self, size: int, displayed_ids: list[str]) -> dict[str, Label]:
        tiles = self.client.post("/api/tiles/next", json={"size": size, "shown": displayed_ids}).json()["tiles"]
        return {tile["id"]: self.ground_truth[int(tile["name"])].label for tile in tiles}

    def label_tiles(self, tile_ids: list[str], label: Label) -> None:
        changes = [{"id": tile_id, "was": None, "now": label._asdict()} for tile_id in tile_ids]
        self.client.post("/api/tiles/label", json={"changes": changes}).raise_for_status()

    def train_model(self) -> str | None:
        if self.client.post("/api/learn", json={}).is_error:
            return None
        return self.wait_until_idle()["learning"]["result"]["model"]


def write_unlabelled_images(dataset: str, run: int, directory: Path) -> list[Example]:
    """Use the whole training split in run 0. Review is deterministic, so other runs use a random four fifths."""
    examples = scan([DATA_DIRECTORY / "pictures" / dataset / "train"])
    examples = random.Random(run).sample(examples, len(examples) * 4 // 5 if run else len(examples))
    directory.mkdir()
    for index, example in enumerate(examples):
        shutil.copy(example.path, directory / f"{index}.jpg")
    return examples


def evaluate_accuracy(model: Any, dataset: str) -> float:
    return 100 * evaluate(model, DATA_DIRECTORY / "pictures" / dataset / "test")["balanced_accuracy"]


def measure_actions(run: int, work_directory: Path) -> None:
    """Deselecting a tile, labelling the selection and requesting a model each count as one action."""
    ground_truth = write_unlabelled_images("objects", run, work_directory / "photos")
    action_count = 1
    label_count = 0
    with review(work_directory / "photos", work_directory / "labels") as page:
        annotator = SimulatedAnnotator(page.address, ground_truth)
        group: dict[str, Label] = {}
        for budget in ACTION_BUDGETS:
            while True:
                group = annotator.show_group(8, group)
                [(label, count)] = Counter(group.values()).most_common(1)
                if action_count + len(group) - count + 1 > budget:
                    break
                annotator.label_tiles([tile_id for tile_id in group if group[tile_id] == label], label)
                action_count += len(group) - count + 1
                label_count += count
                # The page shows the deselected tiles next.
                group = {tile_id: group[tile_id] for tile_id in group if group[tile_id] != label}
            model = annotator.train_model()
            accuracy = f"{evaluate_accuracy(model, 'objects'):.1f}" if model else "no model yet"
            print(f"objects, run {run}: {action_count} actions, {label_count} labels, {accuracy}", flush=True)


def measure_order(run: int, work_directory: Path) -> dict[tuple[str, int], float]:
    ground_truth = write_unlabelled_images("roof-collapse", run, work_directory / "photos")
    scores = {}
    with review(work_directory / "photos", work_directory / "suggested") as page:
        annotator = SimulatedAnnotator(page.address, ground_truth)
        for count, example in enumerate(ground_truth[: LABEL_COUNTS[-1]], 1):
            (directory := work_directory / "random" / str(example.label)).mkdir(parents=True, exist_ok=True)
            shutil.copy(example.path, directory / f"{count}.jpg")
            if count <= LABEL_COUNTS[-2]:
                [(tile_id, label)] = annotator.show_group(1).items()
                annotator.label_tiles([tile_id], label)
            for strategy in ("suggested", "random")[count > LABEL_COUNTS[-2] :] if count in LABEL_COUNTS else ():
                scores[strategy, count] = evaluate_accuracy(
                    train(work_directory / strategy, work_directory / "model"), "roof-collapse"
                )
    return scores


def main(parts: list[str]) -> None:
    order_scores = []
    for part in parts:
        for run in range(RUN_COUNT):
            with tempfile.TemporaryDirectory() as work_directory:
                if part == "actions":
                    measure_actions(run, Path(work_directory))
                else:
                    order_scores.append(measure_order(run, Path(work_directory)))
    for strategy, count in sorted(order_scores[0]) if order_scores else ():
        scores = [run_scores[strategy, count] for run_scores in order_scores]
        print(
            f"roof-collapse, {strategy}, {count} labels: {fmean(scores):.1f} ({min(scores):.1f} to {max(scores):.1f})"
        )


if __name__ == "__main__":
    main(sys.argv[1:] or ["actions", "order"])
