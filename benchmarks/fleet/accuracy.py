"""Balanced accuracy on the test splits: `python -m benchmarks.fleet.accuracy sixteen` or `... privacy`."""

import sys
import tempfile
from pathlib import Path

from benchmarks.fleet.real_run import DATASET_NAMES, TRAIN_DIRECTORIES
from skymend.api.learning import evaluate
from skymend.api.simulation import Simulation, simulate


def print_accuracy(title: str, result: Simulation, dataset_names: tuple[str, ...]) -> None:
    scores = {
        name: evaluate(result.model, TRAIN_DIRECTORIES[DATASET_NAMES.index(name)].with_name("test"))
        for name in dataset_names
    }
    accuracies = ", ".join(f"{name} {100 * score['balanced_accuracy']:.1f}" for name, score in scores.items())
    traffic_mb = result.bytes_per_drone / 1e6
    print(f"{title}: {accuracies}; {result.rounds} rounds, {traffic_mb:.1f} MB per drone", flush=True)


def main(benchmark_name: str) -> None:
    with tempfile.TemporaryDirectory() as directory:
        model_path = Path(directory) / "fleet.model"
        if benchmark_name == "sixteen":
            print_accuracy(
                "16 drones, skew 0.5",
                simulate(TRAIN_DIRECTORIES[0], model_path, drones=16, skew=0.5),
                DATASET_NAMES[:1],
            )
        else:
            for epsilon in (0, 16, 8, 4, 2):
                print_accuracy(
                    f"epsilon {epsilon or 'off'}",
                    simulate(TRAIN_DIRECTORIES, model_path, drones=4, skew=0.1, epsilon=epsilon),
                    DATASET_NAMES,
                )


if __name__ == "__main__":
    main(sys.argv[1])
