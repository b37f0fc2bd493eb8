"""FedAvg training of one mask decoder for each object that the federation holds masks of."""

import logging
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from skymend_common.model import mask_network
from skymend_common.model.backbone import Backbone
from skymend_common.model.limits import MIN_SAMPLE_COUNT
from skymend_common.model.mask_network import DECODER_FORMAT, Layer, MaskDecoder
from skymend_common.model.recipe import MaskRecipe
from skymend_common.model.tensors import Arrays
from skymend_common.training.exchange import Federation, PartialSum, PartialSums, Request
from skymend_common.training.steps import MaskCountSettings, MaskEvaluateSettings, MaskStatisticsSettings, Step
from skymend_common.utils.progress import ProgressCallback, no_op_progress

log = logging.getLogger(__name__)

LOGIT_THRESHOLDS = np.linspace(-2.5, 2.5, 41)
"""The candidates for each object's decision threshold."""


@dataclass(frozen=True)
class MaskScheduleConfig:
    """The server's side of mask training. Chosen on the train splits of `road-cracks` and `lawn-cover`."""

    min_step_count: int = 150
    min_crack_step_count: int = 1000
    """Before `crack_step_factor`. Generated crops are never exhausted, however few masks there are."""
    min_crack_image_fraction: float = 0.5
    """An object gets a crack decoder if more than this fraction of its masks are of cracks."""
    min_steps_per_round: int = 12
    min_relative_variance: float = 0.01
    """Added to each map channel's variance before standardization, relative to the mean variance."""
    f1_tolerance: float = 0.005
    """The F1 that the threshold may give up for a lower ratio error, since repair budgets depend on the ratio."""


SCHEDULE_CONFIG = MaskScheduleConfig()


def train_mask_decoder(
    federation: Federation,
    backbone: Backbone,
    recipe: MaskRecipe,
    objects: list[str],
    progress: ProgressCallback = no_op_progress,
) -> MaskDecoder | None:
    """Train a decoder for those `objects` that have enough masks. If none has, return None after one count."""
    if not recipe.steps:
        return None
    objects = _select_objects(federation, objects)
    if not objects:
        return None

    progress("Training the mask decoder", 0, None)
    statistics_settings = MaskStatisticsSettings(objects=objects, recipe=recipe.model_dump())
    statistics = federation.aggregate_sums(Request(Step.MASK_STATISTICS, statistics_settings))
    objects = [name for name in objects if name in statistics]
    if not objects:
        return None
    settings = MaskEvaluateSettings(
        objects=objects,
        recipe=recipe.model_dump(),
        pictures=[statistics[name].sample_count for name in objects],
        cracks=[_is_crack_object(statistics[name], recipe) for name in objects],
    )
    scaling, initial_weights = _initialize_decoders(statistics, objects, recipe)
    step_counts = [_count_steps(statistics[name], recipe) for name in objects]
    round_count = max(1, min(recipe.rounds, max(step_counts) // SCHEDULE_CONFIG.min_steps_per_round))
    steps_per_round = [math.ceil(step_count / round_count) for step_count in step_counts]

    velocity = {key: np.zeros_like(value) for key, value in initial_weights.items()}
    losses: dict[str, list[float]] = {name: [] for name in objects}

    def apply_mean_update(round_number: int, parameters: Arrays, means: PartialSums) -> Arrays:
        """Apply Nesterov momentum, which compensates for the short local runs of clients that divide the steps."""
        parameters = dict(parameters)
        for index, name in enumerate(objects):
            if name in means and means[name].sample_count:
                key = f"weights{index}"
                update = means[name].arrays["update"]
                velocity[key] = recipe.server_momentum * velocity[key] + update
                parameters[key] = (parameters[key] + update + recipe.server_momentum * velocity[key]).astype(np.float32)
                losses[name].append(round(float(means[name].arrays["loss"][0]), 4))
        progress("Training the mask decoder", round_number, round_count)
        return parameters

    train_settings = {**settings, "rounds": round_count, "steps": steps_per_round}
    request = Request(Step.MASK_TRAIN, train_settings, scaling)
    arrays = scaling | federation.run_fedavg(request, initial_weights, round_count, apply_mean_update)
    evaluation = federation.aggregate_sums(Request(Step.MASK_EVALUATE, settings, arrays))
    return _export_decoder(objects, recipe, arrays, statistics, evaluation, losses, round_count)


def _select_objects(federation: Federation, objects: list[str]) -> list[str]:
    """Return those of `objects` that have at least `MIN_SAMPLE_COUNT` masks."""
    counts = federation.aggregate_sums(Request(Step.MASK_COUNT, MaskCountSettings(objects=objects)))
    for name, total in counts.items():
        if 0 < total.sample_count < MIN_SAMPLE_COUNT:
            log.warning(
                "%s has %d masks, and a decoder needs %d: morphology will measure it",
                name,
                total.sample_count,
                MIN_SAMPLE_COUNT,
            )
    return [name for name in objects if name in counts and counts[name].sample_count >= MIN_SAMPLE_COUNT]


def _compute_side_px(statistics: PartialSum) -> int:
    """Return the square root of the mean area of the images that `statistics` covers."""
    return round(math.sqrt(1e6 * float(statistics.arrays["source_megapixels"][0]) / statistics.sample_count))


def _is_crack_object(statistics: PartialSum, recipe: MaskRecipe) -> bool:
    crack_fraction = float(statistics.arrays["cracks"][0]) / statistics.sample_count
    return recipe.crack_step_factor > 0 and crack_fraction > SCHEDULE_CONFIG.min_crack_image_fraction


def _count_steps(statistics: PartialSum, recipe: MaskRecipe) -> int:
    pixel_count = 1e6 * float(statistics.arrays["megapixels"][0])
    step_count = round(recipe.passes * pixel_count / (recipe.batch * recipe.crop_px**2))
    if _is_crack_object(statistics, recipe):
        step_count = min(max(step_count, SCHEDULE_CONFIG.min_crack_step_count), recipe.steps)
        return math.ceil(recipe.crack_step_factor * step_count)
    return min(max(step_count, SCHEDULE_CONFIG.min_step_count), recipe.steps)


def _initialize_decoders(statistics: PartialSums, objects: list[str], recipe: MaskRecipe) -> tuple[Arrays, Arrays]:
    """Return each object's standardization of the backbone's feature maps, and its flat initial weights."""
    scaling = {}
    initial_weights = {}
    for index, name in enumerate(objects):
        means = {key: total / statistics[name].sample_count for key, total in statistics[name].arrays.items()}
        map_channels = {}
        for key in mask_network.MAP_STRIDES:
            mean, mean_square = means[key]
            variance = np.maximum(mean_square - mean**2, 0)
            scale = (variance + SCHEDULE_CONFIG.min_relative_variance * variance.mean() + 1e-8) ** -0.5
            scaling[f"{key}.scaling{index}"] = np.stack([mean, scale]).astype(np.float32)
            map_channels[key] = len(mean)
        layers = get_decoder_layers(recipe, _is_crack_object(statistics[name], recipe))
        weights = mask_network.initialize_weights(layers, map_channels, float(means["damaged"][0]), recipe.seed)
        initial_weights[f"weights{index}"] = np.concatenate([value.ravel() for value in weights.values()])
    return scaling, initial_weights


def get_decoder_layers(recipe: MaskRecipe, is_crack: bool) -> list[Layer]:
    return recipe.crack_layers if is_crack else recipe.layers


def unpack_decoder_arrays(arrays: Arrays, index: int, layers: list[Layer]) -> tuple[Arrays, Arrays]:
    """Return the named weights of object `index`, and each map's mean and scale [2, channels], from `arrays`."""
    scaling = {key: arrays[f"{key}.scaling{index}"] for key in mask_network.MAP_STRIDES}
    shapes = mask_network.get_weight_shapes(layers, {key: value.shape[1] for key, value in scaling.items()})
    segments = np.split(arrays[f"weights{index}"], np.cumsum([math.prod(shape) for shape in shapes.values()])[:-1])
    weights = {key: segment.reshape(shape) for (key, shape), segment in zip(shapes.items(), segments, strict=True)}
    return weights, scaling


def _export_decoder(
    objects: list[str],
    recipe: MaskRecipe,
    arrays: Arrays,
    statistics: PartialSums,
    evaluation: PartialSums,
    losses: dict[str, list[float]],
    round_count: int,
) -> MaskDecoder | None:
    """Select each object's threshold from `evaluation`, and export the decoders that trained for enough rounds."""
    decoders = []
    thresholds = []
    metrics = {}
    for index, name in enumerate(objects):
        if name not in evaluation or not evaluation[name].sample_count or 2 * len(losses[name]) < round_count:
            log.warning("the drones with masks of %s disconnected during training: morphology will measure it", name)
            continue
        sums = evaluation[name].arrays
        f1 = 2 * sums["hits"] / np.maximum(sums["marked"] + sums["truth"], 1e-9)
        ratio_error = sums["ratio_error"] / evaluation[name].sample_count
        is_candidate = f1 >= f1.max() - SCHEDULE_CONFIG.f1_tolerance
        best_index = int(np.argmin(np.where(is_candidate, ratio_error + 1e-9 * np.abs(LOGIT_THRESHOLDS), np.inf)))
        layers = get_decoder_layers(recipe, _is_crack_object(statistics[name], recipe))
        decoders.append((layers, mask_network.fold_scaling(*unpack_decoder_arrays(arrays, index, layers))))
        thresholds.append(float(LOGIT_THRESHOLDS[best_index]))
        metrics[name] = {
            "training_f1": round(float(f1[best_index]), 4),
            "training_ratio_error": round(float(ratio_error[best_index]), 4),
            "loss_by_round": losses[name],
            "mask_count": statistics[name].sample_count,
        }
    if not decoders:
        return None
    settings: dict[str, Any] = {
        "format": DECODER_FORMAT,
        "objects": list(metrics),
        "thresholds": thresholds,
        "sides_px": [_compute_side_px(statistics[name]) for name in metrics],
        "cracks": [_is_crack_object(statistics[name], recipe) for name in metrics],
        "shrink": recipe.shrink,
        "views": recipe.views,
        "metrics": metrics,
    }
    return MaskDecoder(mask_network.export_onnx(decoders), settings)
