"""The coordinator of a training run. One site seals its images as one batch, and then runs the same code as a fleet."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from skymend_common.model.backbone import Backbone
from skymend_common.model.config import DISCRIMINANT_CONFIG, TRANSFORMER_HEAD_CONFIG
from skymend_common.model.head import BroadHead, LabelHead
from skymend_common.model.labels import Label, enumerate_labels
from skymend_common.model.limits import MAX_OBJECT_COUNT, MIN_SAMPLE_COUNT
from skymend_common.model.model import Model
from skymend_common.model.recipe import Recipe
from skymend_common.model.surface_head import SurfaceHead
from skymend_common.model.tensors import Arrays
from skymend_common.training import scores
from skymend_common.training.cnn import train_cnn
from skymend_common.training.context import TrainingContext
from skymend_common.training.exchange import Federation, PartialSums, Request, ServerUpdate
from skymend_common.training.fbls_rounds import refine_solutions
from skymend_common.training.head_fit import HeadFit
from skymend_common.training.mask_rounds import train_mask_decoder
from skymend_common.training.meta_rounds import train_meta_learner
from skymend_common.training.moments import Space, get_classes, load_moments, merge_classes, select_sums
from skymend_common.training.release_noise import ReleaseNoise
from skymend_common.training.sealing import bind_batch_settings, build_sealing_request, sum_label_counts
from skymend_common.training.steps import CnnScoreSettings, LabelSettings, ScoreSettings, Step
from skymend_common.training.surface_rounds import SurfaceFit, train_surface_network
from skymend_common.utils.errors import FleetError, InputError
from skymend_common.utils.progress import ProgressCallback, no_op_progress

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OnlineBatches:
    """The whole batches whose drones can compute gradients now."""

    federation: Federation
    """Sums over those batches, and passes each request through `bind_batch_settings` for each."""
    indices: Sequence[int]
    """Their positions among all batches of the run."""
    enforces_minimums: bool = True
    """Whether `federation` withholds a batch's sum below its `min_sample_count`."""


@dataclass(frozen=True)
class BatchFederation:
    """The `Federation` of one batch, whose clients are those of `federation`."""

    federation: Federation
    sealing_settings: Mapping[str, Any]

    def aggregate_sums(self, request: Request) -> PartialSums:
        return self.federation.aggregate_sums(bind_batch_settings(request, self.sealing_settings))

    def run_fedavg(
        self, request: Request, initial_parameters: Arrays, round_count: int, server_update: ServerUpdate
    ) -> Arrays:
        request = bind_batch_settings(request, self.sealing_settings)
        return self.federation.run_fedavg(request, initial_parameters, round_count, server_update)


def train_model(
    federation: Federation,
    backbone: Backbone,
    recipe: Recipe,
    objects: list[str],
    progress: ProgressCallback = no_op_progress,
) -> Model:
    """Seal one batch of the images of `objects` in `federation`, whose clients are in one process, and train on it."""
    labels = list(count_labels(federation, objects, recipe.held_out))
    request = build_sealing_request(recipe, labels, len(getattr(federation, "clients", [federation])))
    progress("Summing the features", 0, 1)
    totals = federation.aggregate_sums(request)
    progress("Summing the features", 1, 1)
    enforces_minimums = getattr(federation, "min_sample_count", MIN_SAMPLE_COUNT) > 1
    online = OnlineBatches(BatchFederation(federation, request.settings), [0], enforces_minimums)
    return train_from_batches([totals], backbone, recipe, online, progress)


def train_from_batches(
    batches: Sequence[PartialSums],
    backbone: Backbone,
    recipe: Recipe,
    online: OnlineBatches | None = None,
    progress: ProgressCallback = no_op_progress,
) -> Model:
    """Return the model of the sealed totals `batches`, refined by FedAvg over those that are `online`.

    Without `online` it is a pure function of `batches`, and the model has no mask decoder and no scores.
    """
    label_counts = sum_label_counts(batches)
    _check_label_counts(label_counts)
    context = TrainingContext(online.federation, recipe, label_counts, progress) if online else None
    objects = list(dict.fromkeys(label.object for label in label_counts))
    if not recipe.cnn:
        heads = _train_heads(batches, recipe, online, context)
        model = Model(backbone, heads[Space.TILES], recipe)
        if head := heads.get(Space.TRANSFORMER):
            pooled_cell_backbone = backbone.create_pooled_cell_backbone(len(head.projection.mean))
            model = replace(model, transformer=Model(pooled_cell_backbone, head, _get_transformer_recipe(recipe)))
    elif context:
        model = Model(train_cnn(context, backbone), LabelHead(tuple(label_counts)), recipe)
    else:
        raise FleetError(
            "the cnn preset has no closed form: connect all drones of a batch, or choose the fast preset",
            code="training_batches_offline",
        )
    model = replace(
        model,
        surface_head=_train_surface_head(batches, objects, recipe, online, context),
        masks=train_mask_decoder(online.federation, model.backbone, recipe.masks, objects, progress)
        if online
        else None,
        ground_resolution_m=recipe.tile_m and recipe.tile_m / backbone.tile_px,
        image_sides_px=_compute_image_sides(batches),
    )
    curves = context.curves if context else {}
    for name, metrics in (model.masks.settings["metrics"] if model.masks else {}).items():
        curves[f"masks {name}"] = {"loss": metrics["loss_by_round"]}
    summary = {"pictures": 0, "balanced_accuracy": None, "held_out": recipe.held_out > 0}
    if context:
        summary = score_model(context.federation, model, list(label_counts))
    sample_counts = {str(label): count for label, count in label_counts.items()}
    return replace(model, metrics={"pictures": sample_counts, "curves": curves, "scores": summary})


def count_labels(federation: Federation, objects: list[str], held_out: float = 0) -> dict[Label, int]:
    """Return the training sample count of each label of `objects` that `federation` releases.

    Other labels stay out of every later sum, since subtracting the released ones from a total would reveal them.
    """
    _check_object_count(len(objects))
    labels = enumerate_labels(objects)
    settings = LabelSettings(labels=list(map(str, labels)), held_out=held_out)
    totals = federation.aggregate_sums(Request(Step.LABEL_COUNTS, settings))
    counts = {label: round(totals[str(label)].arrays["count"][0]) for label in labels if str(label) in totals}
    counts = {label: count for label, count in counts.items() if count > 0}
    _check_sample_count(sum(counts.values()))
    for name in objects:
        if not any(label.object == name for label in counts):
            log.warning("%s is excluded, with under %d images: add more, or use adapt", name, MIN_SAMPLE_COUNT)
    return counts


def _check_object_count(object_count: int) -> None:
    if object_count > MAX_OBJECT_COUNT:
        raise InputError(
            f"the number of objects must be at most {MAX_OBJECT_COUNT}, got {object_count}: merge or drop some",
            code="training_too_many_objects",
        )


def _check_sample_count(sample_count: int) -> None:
    if sample_count < MIN_SAMPLE_COUNT:
        raise InputError(
            f"too few images to train on, got {sample_count}: give {MIN_SAMPLE_COUNT} or more per label",
            code="training_too_few_images",
        )


def _check_label_counts(label_counts: Mapping[Label, int]) -> None:
    _check_object_count(len({label.object for label in label_counts}))
    _check_sample_count(sum(label_counts.values()))
    for name, damaged in label_counts:
        if damaged is not None and (missing_label := Label(name, not damaged)) not in label_counts:
            log.warning("%s gets no damage verdict: add %d or more images to %s", name, MIN_SAMPLE_COUNT, missing_label)


def _get_transformer_recipe(recipe: Recipe) -> Recipe:
    """Return the recipe of the transformer head, which runs no episodes and whose rules `explain` does not show."""
    return recipe.model_copy(update={"meta_rounds": 0, "subsystems": 1, "enhancement_nodes": 0})


def _train_heads(
    batches: Sequence[PartialSums], recipe: Recipe, online: OnlineBatches | None, context: TrainingContext | None
) -> dict[Space, BroadHead]:
    """Return the head of the small network, and that of the transformer if it was sealed for all labels."""
    moments = {space: load_moments(batches, space) for space in (Space.TILES, Space.TRANSFORMER)}
    classes = get_classes(moments[Space.TILES])
    if get_classes(moments[Space.TRANSFORMER]).keys() != classes.keys() or not recipe.transformer_images:
        del moments[Space.TRANSFORMER]
    feature_count = sum(next(iter(groups.values())).scatter.layout.feature_count for groups in moments.values())
    noise = ReleaseNoise.from_moments(merge_classes(list(classes.values())), feature_count)
    fits = {Space.TILES: HeadFit.from_moments(moments[Space.TILES], recipe, noise, DISCRIMINANT_CONFIG)}
    if sample := moments.get(Space.TRANSFORMER):
        # The transformer sees only a sample of the images, so it exposes the average image that much less.
        sampled_count = sum(group.count for group in sample.values())
        sampled_fraction = sampled_count / sum(value.count for value in classes.values())
        sample_noise = replace(noise, feature_count=round(sampled_fraction * feature_count))
        transformer_recipe = _get_transformer_recipe(recipe)
        config = TRANSFORMER_HEAD_CONFIG.discriminants
        fits[Space.TRANSFORMER] = HeadFit.from_moments(sample, transformer_recipe, sample_noise, config)
    if not (online and context):
        return {space: fit.build_head(fit.solve_closed_form()) for space, fit in fits.items()}
    online_batches = [batches[index] for index in online.indices]
    solutions = refine_solutions(context, fits, online_batches, online.enforces_minimums)
    heads = {space: fit.build_head(solutions[space]) for space, fit in fits.items()}
    if recipe.meta_rounds:
        heads[Space.TILES] = train_meta_learner(context, heads[Space.TILES], noise)
    return heads


def _train_surface_head(
    batches: Sequence[PartialSums],
    objects: list[str],
    recipe: Recipe,
    online: OnlineBatches | None,
    context: TrainingContext | None,
) -> SurfaceHead | None:
    if not recipe.surfaces.rounds or not (moments := load_moments(batches, Space.CELLS)):
        return None
    fit = SurfaceFit.from_moments(moments, objects, recipe.surfaces)
    if not (online and context):
        return fit.build_head(fit.solve_closed_form())
    absent_batches = [totals for index, totals in enumerate(batches) if index not in online.indices]
    return fit.build_head(train_surface_network(context, fit, absent_batches))


def _compute_image_sides(batches: Sequence[PartialSums]) -> dict[str, float]:
    """Return the geometric mean side of each label's images, which is the scale that the model learns it at."""
    log_side_sums: Counter[str] = Counter()
    for totals in batches:
        for (_, name), total in select_sums(totals, Space.TILES, "class").items():
            if "log_side" in total.arrays:
                log_side_sums[name] += total.arrays["log_side"][0]
    return {
        str(label): round(float(np.exp(log_side_sums[str(label)] / count)), 1)
        for label, count in sum_label_counts(batches).items()
        if str(label) in log_side_sums
    }


def score_model(federation: Federation, model: Model, labels: list[Label] | None = None) -> dict[str, Any]:
    """Score `model` on the images of `labels` that its recipe holds out, or on all if it holds out none."""
    labels = labels or enumerate_labels(list(model.objects))
    totals = federation.aggregate_sums(build_score_request(model, labels))
    summary = (
        scores.summarize_scores(totals["all"].arrays, labels, model.objects) if totals else {"balanced_accuracy": None}
    )
    return {"pictures": 0, **summary, "held_out": model.recipe.held_out > 0}


def build_score_request(model: Model, labels: list[Label]) -> Request:
    head_metadata, arrays = model.head.get_state()
    # Inference does not read the Gram matrices of model formats 1 and 2, which reveal their training images.
    arrays = {key: value for key, value in arrays.items() if not key.endswith(".curvature")}
    settings = ScoreSettings(labels=list(map(str, labels)), held_out=model.recipe.held_out, head=head_metadata)
    if not model.recipe.cnn:
        return Request(Step.SCORE, settings, arrays)
    # Clients have no cached features of this network, so it is sent to them.
    arrays["network"] = np.frombuffer(model.backbone.feature_network, np.uint8)
    return Request(Step.CNN_SCORE, CnnScoreSettings(**settings, tile_px=model.backbone.tile_px), arrays)
