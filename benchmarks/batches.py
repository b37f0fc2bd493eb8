"""Balanced accuracy of `predict` when the same images arrive pooled, on four drones, or in three batches.

python -m benchmarks.batches

The drones run in one process, with a fleet's minimum image counts and without secure aggregation.
"""

import skymend
from benchmarks.accuracy import DATASETS, create_tile_recipe
from benchmarks.measure import DATA_DIRECTORY
from skymend.cli.terminal import print_table
from skymend.simulation.dealing import partition_dirichlet
from skymend_client.training.client import LocalClient
from skymend_client.training.dataset import scan
from skymend_client.training.local_federation import LocalFederation
from skymend_common.model.backbone import load_backbone
from skymend_common.model.limits import MIN_SAMPLE_COUNT
from skymend_common.training.schedule import BatchFederation, OnlineBatches, train_from_batches
from skymend_common.training.sealing import build_sealing_request


class Batch:
    def __init__(self, partitions, backbone, recipe, min_sample_count=MIN_SAMPLE_COUNT):
        self.clients = [LocalClient(partition, backbone) for partition in partitions]
        labels = sorted({example.label for partition in partitions for example in partition}, key=str)
        self.request = build_sealing_request(recipe, labels, len(partitions))
        self.min_sample_count = min_sample_count
        self.totals = LocalFederation(self.clients, min_sample_count).aggregate_sums(self.request)


def train_on_batches(batches, online_indices, backbone, recipe):
    """Train on `batches`, which have equal sealing settings, with those at `online_indices` online."""
    clients = [client for index in online_indices for client in batches[index].clients]
    federation = BatchFederation(LocalFederation(clients, batches[0].min_sample_count), batches[0].request.settings)
    online = OnlineBatches(federation, online_indices) if online_indices else None
    return train_from_batches([batch.totals for batch in batches], backbone, recipe, online)


def main():
    recipe = create_tile_recipe("fast")
    backbone = load_backbone(recipe)
    directories = [DATA_DIRECTORY / "pictures" / name for name in DATASETS["fast"]]
    examples = scan([directory / "train" for directory in directories])
    pooled = [Batch([examples], backbone, recipe, min_sample_count=1)]
    single = [Batch(partition_dirichlet(examples, 4, 0.1), backbone, recipe)]
    thirds = [Batch(partition_dirichlet(examples[start::3], 3, 0.1), backbone, recipe) for start in range(3)]
    cases = {
        "Pooled": (pooled, [0]),
        "Four drones, skew 0.1": (single, [0]),
        "The same, none online": (single, []),
        "Three batches, all online": (thirds, [0, 1, 2]),
        "Three batches, the last online": (thirds, [2]),
        "Three batches, none online": (thirds, []),
    }
    rows = []
    for title, (batches, online_indices) in cases.items():
        model = train_on_batches(batches, online_indices, backbone, recipe)
        scores = [skymend.evaluate(model, directory / "test")["balanced_accuracy"] for directory in directories]
        rows.append([title, *(f"{100 * score:.1f}" for score in (*scores, sum(scores) / len(scores)))])
    print_table(["", *DATASETS["fast"], "mean"], rows)


if __name__ == "__main__":
    main()
