"""The paper's alternative to the meta-learner and the FBLS: one CNN over all labels, trained end to end by FedAvg."""

from dataclasses import replace
from typing import Any

import numpy as np

from skymend_common.model.backbone import Backbone
from skymend_common.model.tensors import Arrays
from skymend_common.training.context import TrainingContext
from skymend_common.training.exchange import PartialSums
from skymend_common.training.steps import Step
from skymend_common.utils.errors import FleetError

ARCHITECTURE = "resnet18"


def _get_averaged_tensors(network: Any) -> list[Any]:
    """Return the tensors that FedAvg averages: the weights and the batch normalization statistics."""
    return [tensor for tensor in network.state_dict().values() if tensor.is_floating_point()]


def get_flat_weights(network: Any) -> np.ndarray:
    return np.concatenate([tensor.numpy().ravel() for tensor in _get_averaged_tensors(network)])


def set_flat_weights(network: Any, weights: np.ndarray) -> None:
    tensors = _get_averaged_tensors(network)
    segments = np.split(weights, np.cumsum([tensor.numel() for tensor in tensors])[:-1])
    for tensor, segment in zip(tensors, segments, strict=True):
        tensor.numpy()[...] = segment.reshape(tensor.shape)


def train_cnn(context: TrainingContext, backbone: Backbone) -> Backbone:
    """Return `backbone` with its features replaced by the trained logits of the labels in `context`."""
    from skymend_common.model.backbone_export import NormalizedInput, export_onnx, load_timm_model

    recipe = context.recipe.cnn
    assert recipe
    network = load_timm_model(recipe.folder or ARCHITECTURE, num_classes=len(context.label_counts))
    for tensor in _get_averaged_tensors(network.get_classifier()):
        tensor.zero_()

    def apply_mean_update(parameters: Arrays, means: PartialSums) -> Arrays:
        if "all" not in means:
            raise FleetError(
                "the drones with images disconnected during the run: train again once they are back",
                code="training_clients_lost",
            )
        return {"weights": parameters["weights"] + means["all"].arrays["update"]}

    request = context.build_request(
        Step.CNN_TRAIN,
        recipe=recipe.model_dump(exclude={"folder"}),
        counts=list(context.label_counts.values()),
        tile_px=backbone.tile_px,
    )
    parameters = context.run_fedavg(request, {"weights": get_flat_weights(network)}, recipe.rounds, apply_mean_update)
    set_flat_weights(network, parameters["weights"])
    logit_network = export_onnx(NormalizedInput(network), "tiles", backbone.tile_px, {0: "n"})
    return replace(backbone, feature_count=len(context.label_counts), feature_network=logit_network)
