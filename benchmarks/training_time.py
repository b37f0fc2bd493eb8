"""The time of the three-set run with empty and with warm caches, against FedAvg of ResNet-18 on the same drones.

python -m benchmarks.training_time [--no-cnn]
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import skymend
from benchmarks.accuracy import DATASETS
from benchmarks.measure import DATA_DIRECTORY, measure_skymend

TRAIN_DIRECTORIES = [DATA_DIRECTORY / "pictures" / name / "train" for name in DATASETS["fast"]]


def measure_cnn_round_s(model_path):
    """Return the mean time of two rounds, without start-up, scoring or export."""
    timestamps = {}

    def record_timestamp(stage, completed_count, total_count):
        timestamps[stage, completed_count] = time.perf_counter()

    recipe = skymend.Recipe.preset("cnn", cnn={"rounds": 2})
    skymend.simulate(TRAIN_DIRECTORIES, model_path, drones=4, skew=0.1, recipe=recipe, progress=record_timestamp)
    return (timestamps["Training the CNN", 2] - timestamps["Training the CNN", 0]) / 2


def main(work_directory, include_cnn):
    command = "simulate", *TRAIN_DIRECTORIES, "--drones", 4, "--skew", 0.1, "--out", work_directory / "model", "--json"
    cold, warm = (measure_skymend(*command, env={"SKYMEND_CACHE": str(work_directory / "cache")}) for _ in range(2))
    traffic_mb = json.loads(cold.stdout)["bytes_per_drone"] / 1e6
    print(f"simulate, cold: {cold}; warm: {warm}; {traffic_mb:.1f} MB per drone", flush=True)
    if not include_cnn:
        return
    round_s = measure_cnn_round_s(work_directory / "cnn")
    print(
        f"ResNet-18: {round_s:.0f} s per round, extrapolated to {20 * round_s:.0f} s for 20 rounds:"
        f" {20 * round_s / cold.seconds:.1f} times the cold run"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory), "--no-cnn" not in sys.argv)
