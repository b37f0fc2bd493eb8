"""Batches of generated features, sealed and trained in one process."""

import numpy as np

from skymend_client.training.feature_client import FeatureClient
from skymend_client.training.local_federation import LocalFederation
from skymend_common.model.backbone import Backbone
from skymend_common.model.limits import MIN_SAMPLE_COUNT
from skymend_common.model.recipe import Recipe
from skymend_common.training.schedule import OnlineBatches, train_from_batches
from skymend_common.training.sealing import build_sealing_request

RECIPE = Recipe.preset("fast", components=24, enhancement_nodes=16, meta_rounds=0, masks={"steps": 0})


def create_backbone(feature_count):
    return Backbone(32, feature_count, b"", b"")


def partition_samples(features, labels, client_ids):
    """Return one client for each value of `client_ids`, which has one entry per sample."""
    groups = [np.flatnonzero(np.array(client_ids) == client_id) for client_id in dict.fromkeys(client_ids)]
    return [FeatureClient(features[rows], [labels[row] for row in rows]) for rows in groups]


def seal_batch(client, recipe=RECIPE):
    """Return the totals that a fleet would release of the batch whose samples `client` holds."""
    request = build_sealing_request(recipe, sorted(set(client.labels), key=str), 1)
    return LocalFederation([client], MIN_SAMPLE_COUNT).aggregate_sums(request)


def train_on_batches(clients, online_indices=(), recipe=RECIPE):
    """Return the model of one batch per entry of `clients`, refined over those at `online_indices`."""
    federation = LocalFederation([clients[index] for index in online_indices], MIN_SAMPLE_COUNT)
    online = OnlineBatches(federation, online_indices) if online_indices else None
    batches = [seal_batch(client, recipe) for client in clients]
    return train_from_batches(batches, create_backbone(clients[0].features.shape[1]), recipe, online)
