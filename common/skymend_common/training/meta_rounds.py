"""The server's side of meta-learning: FedAvg on episode gradients.

The episodes adapt the public reference's metric to the fleet's images, so that it ignores heading, scale and lighting.
The prototypes of all batches are negatives, so absent batches take part too.
"""

from dataclasses import replace

import numpy as np

from skymend_common.model.config import META_LEARNER_CONFIG
from skymend_common.model.head import BroadHead
from skymend_common.model.meta_learner import MetricNetwork
from skymend_common.model.tensors import Arrays, as_float32, flatten_record, restore_record
from skymend_common.training.context import TrainingContext
from skymend_common.training.exchange import PartialSums
from skymend_common.training.release_noise import ReleaseNoise
from skymend_common.training.steps import Step


def train_meta_learner(context: TrainingContext, head: BroadHead, noise: ReleaseNoise) -> BroadHead:
    """Return `head` with its metric network and the gain of each public direction trained on episodes."""
    recipe = context.recipe
    arrays = flatten_record("projection", head.projection) | flatten_record("prototypes", head.prototypes)
    request = context.build_batch_request(Step.EPISODES, arrays | {"reference_basis": head.metric_basis})
    parameters = flatten_record("network", head.network) | {"log_gains": np.log(head.whitening.diagonal())}
    optimizer = _ServerAdam(recipe.meta_rate, recipe.meta_rounds)
    parameters = context.run_fedavg(request, parameters, recipe.meta_rounds, optimizer)
    network = restore_record(MetricNetwork, "network", parameters)
    noise_ratio = noise.get_weight_noise_ratio(sum(context.label_counts.values()))
    feature_scale = network.feature_scale[:, None]
    feature_scale = noise.perturb_weights(feature_scale, noise_ratio, np.ones_like(feature_scale), "feature scale")
    network = replace(network, feature_scale=as_float32(feature_scale[:, 0]))
    return replace(head, network=network, whitening=as_float32(np.diag(np.exp(parameters["log_gains"]))))


class _ServerAdam:
    """The server optimizer on the mean gradient (Reddi et al. 2021), with one second moment per array.

    Its `learning_rate` falls linearly to zero over `round_count` rounds.
    """

    def __init__(self, learning_rate: float, round_count: int) -> None:
        self._learning_rate = learning_rate
        self._round_count = round_count
        self._step_count = 0
        self._velocity: Arrays = {}
        self._squared_sums: dict[str, float] = {}

    def __call__(self, parameters: Arrays, means: PartialSums) -> Arrays:
        if "all" not in means:
            return parameters
        config = META_LEARNER_CONFIG
        learning_rate = self._learning_rate * (1 - self._step_count / self._round_count)
        self._step_count += 1
        updated = {}
        for key, value in parameters.items():
            gradient = means["all"].arrays[key]
            velocity = config.server_momentum * self._velocity.get(key, 0) + config.server_gradient_weight * gradient
            self._velocity[key] = velocity
            self._squared_sums[key] = self._squared_sums.get(key, 0) + float(np.mean(gradient**2))
            rms = np.sqrt(self._squared_sums[key] / self._step_count)
            updated[key] = value - learning_rate * velocity / (rms + 1e-5)
        return updated
