"""Learn from everything in a review: labelled images, clicks on surfaces, verdicts on listings, and outlines."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from skymend_client.datasets.scene_regions import centre_square, get_grid_side
from skymend_client.imaging.images import read_image, read_image_size
from skymend_client.imaging.mask_files import read_mask
from skymend_client.inference.click_correction import ClickedSurfaceHead
from skymend_client.inference.verdict_filter import VerdictFilter
from skymend_client.inspection.results.record import Inspection
from skymend_client.inspection.results.storage import load_inspection
from skymend_client.review import retraining
from skymend_client.review.click_store import Click, ClickStore
from skymend_client.review.defects import find_label_key
from skymend_client.review.labels import LabelStore
from skymend_client.review.listings import Listing, update_listing_samples
from skymend_client.training.dataset import Example
from skymend_client.training.decoder_fine_tuning import (
    FINE_TUNING_CONFIG,
    MaskedImage,
    can_fine_tune,
    fine_tune_decoder,
)
from skymend_common.model.corrections import CONFIRMED, REJECTED, UNREVIEWED, Corrections, SurfaceClick
from skymend_common.model.labels import Label
from skymend_common.model.model import Model
from skymend_common.utils.errors import InputError
from skymend_common.utils.progress import ProgressCallback

log = logging.getLogger(__name__)

_Anchor = tuple[str, Path, tuple[int, int] | None]
"""An object, an image that shows it, and the point at which it does."""
_MAX_MASK_COUNT = 300
"""Per object. The newest are used."""


@dataclass(frozen=True)
class Score:
    """One measure on held-out labels, where more is better. `before` is None without a base model."""

    name: str
    count: int
    before: float | None
    after: float


@dataclass(frozen=True)
class LearningResult:
    scores: list[Score]
    images: retraining.RetrainingResult | None
    notes: list[str]
    damage_objects: list[str]

    @property
    def is_improved(self) -> bool:
        """Whether the scores rose in sum. A first model improves on none."""
        return sum(score.after - (score.before or 0) for score in self.scores) > 1e-9

    def to_json(self) -> dict[str, Any]:
        return {
            "scores": list(map(asdict, self.scores)),
            "images": self.images and self.images.to_json(),
            "notes": self.notes,
            "judged": self.damage_objects,
            "improved": self.is_improved,
        }


def describe_missing_labels(labels: LabelStore, clicks: Sequence[Click], has_model: bool) -> str | None:
    """Return what must be labelled before learning can start, or None if `labels` and `clicks` suffice."""
    if has_model:
        has_labels = clicks or labels.get_examples()
        return None if has_labels else "Learning needs a correction: a verdict, an outline, a click or a label."
    mask_counts = Counter(example.object for example in labels.get_examples().values() if example.mask)
    has_masks = max(mask_counts.values(), default=0) >= FINE_TUNING_CONFIG.min_mask_count
    if has_masks or len({click.object for click in clicks}) > 1:
        return None
    message = retraining.describe_missing_labels(labels.count_labels(), has_model)
    return message and f"{message} Clicks on two surfaces are enough too."


def learn_model(
    base_model: Model | None,
    labels: LabelStore,
    clicks: Sequence[SurfaceClick],
    reviews: Mapping[Path, Inspection],
    progress: ProgressCallback,
) -> tuple[Model, LearningResult]:
    """Return `base_model`, or a first model, with `labels`, `clicks` and the verdicts of `reviews`, newest first."""
    examples = labels.get_examples()
    has_cell_network = bool(base_model and base_model.backbone.cell_network)
    listings, verdict_keys = _collect_listings(reviews, labels) if has_cell_network else ([], set())
    # A thumbnail is not at the scale of the classifier's images, so a verdict or an outline does not adapt it.
    image_examples = {
        key: example
        for key, example in examples.items()
        if not (base_model and example.object in base_model.objects and (key in verdict_keys or example.mask))
    }
    model, image_result = _learn_images(base_model, image_examples, labels.directory, progress)
    scores = []
    if image_result:
        accuracies = image_result.balanced_accuracy_before, image_result.balanced_accuracy_after
        scores.append(Score("Images: balanced accuracy", image_result.held_out_count, *accuracies))
    corrections = model.corrections or Corrections()
    if clicks:
        before, after = ClickedSurfaceHead(model.surface_head, clicks).score_clicks()
        scores.append(Score("Surfaces: clicks predicted", len(clicks), before if base_model else None, after))
    samples = update_listing_samples(corrections.listings, listings, model.backbone, progress)
    for name in sorted(samples.keys() & {listing.defect.object for listing in listings}):
        verdicts = samples[name].verdicts
        is_suppressed = VerdictFilter(samples[name]).is_held_out_suppressed
        for verdict, measure, before in ((REJECTED, "false listings removed", 0.0), (CONFIRMED, "true ones kept", 1.0)):
            if (is_selected := verdicts == verdict).any():
                after = np.mean(is_suppressed[is_selected] == (verdict == REJECTED))
                scores.append(Score(f"Verdicts on {name}: {measure}", int(is_selected.sum()), before, float(after)))
    paths = tuple(dict.fromkeys([*map(str, reviews), *corrections.inspections]))
    if clicks or samples or paths:
        model = replace(model, corrections=Corrections(tuple(clicks) or corrections.clicks, samples, paths))
    model, outline_scores, notes = _learn_outlines(model, list(examples.values()), progress)
    return model, LearningResult(scores + outline_scores, image_result, notes, list_damage_objects(model))


def list_damage_objects(model: Model) -> list[str]:
    """Return the objects on which `model` finds damage."""
    anomaly_objects = model.anomalies.banks if model.anomalies else ()
    return sorted({*model.head.damage_objects, *(model.masks.objects if model.masks else ()), *anomaly_objects})


def _collect_listings(reviews: Mapping[Path, Inspection], labels: LabelStore) -> tuple[list[Listing], set[str]]:
    """Return the model's listings in `reviews` with their verdicts, and the keys of the labels that hold only those.

    A listing is described as the model made it, since that is how it would return.
    """
    listings = []
    verdict_keys = set()
    for directory, inspection in reviews.items():
        original = load_inspection(directory, reviewed=False)
        original_defects = {defect.id: defect for defect in (*original.suppressed, *original.defects)}
        for defect in inspection.defects:
            if defect.confidence is None or not (listed := original_defects.get(defect.id)):
                continue
            key = find_label_key(directory, defect)
            is_same_object = defect.object == listed.object
            if key and is_same_object:
                verdict_keys.update(labels.list_keys(key))
            if defect.review == "unreviewed":
                listings.append(Listing(directory, listed, UNREVIEWED))
            elif defect.review != "rejected":
                listings.append(Listing(directory, listed, CONFIRMED))
            elif key and labels.find_label(key):  # A dismissed listing has no label, and may be true.
                listings.append(Listing(directory, listed, REJECTED))
    return listings, verdict_keys


def _learn_images(
    base_model: Model | None, examples: Mapping[str, Example], label_directory: Path, progress: ProgressCallback
) -> tuple[Model, retraining.RetrainingResult | None]:
    """Return a model of the labelled images `examples`, and its scores if there are enough to hold some out."""
    counts = Counter(example.label for example in examples.values())
    if not retraining.describe_missing_labels(counts, bool(base_model)):
        try:
            return retraining.retrain_model(examples, base_model, progress)
        except InputError as error:
            if error.code != "review_no_new_labels":
                raise
    unmasked = [replace(example, mask=None) for example in examples.values()]
    if base_model:
        return retraining.fit_model(unmasked, base_model, progress) if unmasked else base_model, None
    # A first model needs a classifier of whole images, which crops around the clicks and the outlines then train.
    anchors: list[_Anchor] = [(example.object, example.path, None) for example in examples.values() if example.mask]
    for path, clicks in ClickStore(label_directory).read_clicks().items():
        anchors += [(click.object, path, (click.x, click.y)) for click in clicks]
    examples_without_masks = [example for example in examples.values() if not example.mask]
    recipe = retraining.select_first_recipe(unmasked)
    return retraining.fit_model(examples_without_masks + _sample_crops(anchors), recipe, progress, True), None


def _sample_crops(anchors: Sequence[_Anchor]) -> list[Example]:
    """Return enough crops of each object, around the points of `anchors`, or anywhere in an image without a point."""
    rng = np.random.default_rng(0)
    anchors_by_object = defaultdict(list)
    for name, path, point in anchors:
        anchors_by_object[name].append((path, point))
    examples = []
    for name, items in anchors_by_object.items():
        for index in range(max(len(items), retraining.MIN_LABELS_PER_OBJECT)):
            path, point = items[index % len(items)]
            size = read_image_size(path)
            side_px = get_grid_side(size) * rng.uniform(0.35, 0.7) * (1 if point else 3)
            x, y = point + rng.normal(0, side_px / 10, 2) if point else rng.uniform(0, size)
            examples.append(Example(path, name, region=centre_square(x, y, side_px, size)))
    return examples


def _learn_outlines(
    model: Model, examples: Sequence[Example], progress: ProgressCallback
) -> tuple[Model, list[Score], list[str]]:
    """Return `model` with its decoder fine-tuned on the masks of `examples`, the scores, and notes for the user."""
    scores = []
    notes = []
    for name in sorted({example.object for example in examples if example.mask} & set(model.objects)):
        if not can_fine_tune(model):
            return model, [], ["This model's outlines are from an earlier release. `skymend train` learns your masks."]
        samples: list[MaskedImage] = []
        intact_images: list[np.ndarray] = []
        for example in reversed(examples):
            try:
                if example.object == name and example.mask and len(samples) < _MAX_MASK_COUNT:
                    image = read_image(example.path)
                    samples.append((image, read_mask(example.mask, image.shape)))
                elif (
                    example.label == Label(name, False) and not example.region and len(intact_images) < _MAX_MASK_COUNT
                ):
                    intact_images.append(read_image(example.path))
            except InputError as error:
                log.warning("%s", error)
        if not (result := fine_tune_decoder(model, name, samples, intact_images, progress)):
            notes.append(f"There are too few outlines of {name} to learn from ({len(samples)}). Outline more.")
            continue
        is_adopted = result.decoder is not model.masks
        f1_after = result.f1_after if is_adopted else result.f1_before
        scores.append(Score(f"Outlines on {name}: pixel F1", result.held_out_count, result.f1_before, f1_after))
        if not is_adopted:
            notes.append(f"Your outlines of {name} did not improve the model's, so it keeps its own.")
        model = replace(model, masks=result.decoder)
    return model, scores, notes
