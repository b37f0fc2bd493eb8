"""A drone's responses in a private run, before noise. One image file changes each by at most 1 in L2 norm."""

from collections.abc import Mapping

import numpy as np

from skymend_client.training.client import LocalClient
from skymend_client.training.dataset import Example
from skymend_common.privacy.statistics import compute_bounded_sums, count_correct_predictions
from skymend_common.training.exchange import PartialSum, PartialSums, Request
from skymend_common.training.steps import Step


def select_private_examples(examples: Mapping[str, Example]) -> list[Example]:
    """Return the whole images of `examples`, and of each scene the region with the highest sample ID."""
    regions = {example.path: example for _, example in sorted(examples.items()) if example.region}
    return [*(example for example in examples.values() if not example.region), *regions.values()]


def compute_bounded_response(client: LocalClient, request: Request) -> PartialSums:
    """Return a response to `request` whose L2 sensitivity to one image is at most 1."""
    if request.step == Step.SCORE:
        confusion = client.handle_request(request)["all"].arrays["confusion"]
        return {"all": PartialSum(0, count_correct_predictions(request, confusion))}
    feature_client = client.feature_client
    index_by_label = {label: index for index, label in enumerate(request.settings["labels"])}
    label_indices = np.array([index_by_label.get(str(label), -1) for label in feature_client.labels])
    is_training = (label_indices >= 0) & (feature_client.split_values >= request.settings["held_out"])
    sums = compute_bounded_sums(request, feature_client.features[is_training], label_indices[is_training])
    return {"all": PartialSum(0, sums)}
