"""Train or adapt a model on the labelled images of a review, and evaluate it on a held-out subset."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from skymend_client.review.labels import compute_content_key, infer_tile_m
from skymend_client.training.adaptation import adapt_model
from skymend_client.training.client import LocalClient
from skymend_client.training.dataset import Example
from skymend_client.training.evaluation import evaluate_examples
from skymend_client.training.local_federation import LocalFederation
from skymend_common.model.backbone import load_backbone
from skymend_common.model.labels import Label
from skymend_common.model.limits import MIN_SAMPLE_COUNT
from skymend_common.model.model import Model
from skymend_common.model.offline import remove_surface_head, select_available_recipe
from skymend_common.model.recipe import Recipe
from skymend_common.training import schedule
from skymend_common.utils.errors import InputError
from skymend_common.utils.progress import ProgressCallback

_HOLDOUT_STRIDE = 4
MIN_LABELS_PER_OBJECT = 16
"""For a first model. This leaves at least `MIN_SAMPLE_COUNT` after the held-out subset is removed."""
_MIN_LABELS_PER_CONDITION = 4
"""Damage is rare, so a condition with fewer than `MIN_SAMPLE_COUNT` labels is learned by few-shot adaptation."""


@dataclass(frozen=True)
class LabelRecall:
    """The recall of one label on its `sample_count` held-out images. `recall_before` is None without a base model."""

    label: Label
    sample_count: int
    recall_before: float | None
    recall_after: float

    def to_json(self) -> dict[str, Any]:
        return {
            "object": self.label.object,
            "damaged": self.label.damaged,
            "count": self.sample_count,
            "before": self.recall_before,
            "after": self.recall_after,
        }


@dataclass(frozen=True)
class RetrainingResult:
    recalls: list[LabelRecall]
    held_out_count: int
    sample_count: int
    damage_objects: list[str]
    """The objects for which the new model predicts a condition."""
    balanced_accuracy_before: float | None
    balanced_accuracy_after: float

    def to_json(self) -> dict[str, Any]:
        return {
            "rows": [recall.to_json() for recall in self.recalls],
            "held_out": self.held_out_count,
            "learned_from": self.sample_count,
            "judged": self.damage_objects,
            "before": self.balanced_accuracy_before,
            "after": self.balanced_accuracy_after,
        }


def describe_missing_labels(counts: Counter[Label], has_model: bool) -> str | None:
    """Return what must be labelled before training can start, or None if `counts` suffices."""
    if has_model:
        if max(counts.values(), default=0) >= 2:
            return None
        return "Training needs two images with the same label, so that one can be held out."
    object_counts = Counter(label.object for label in counts.elements())
    trainable_objects = {name for name, count in object_counts.items() if count >= MIN_LABELS_PER_OBJECT}
    if len(trainable_objects) > 1 or trainable_objects & _find_damage_objects(counts, _MIN_LABELS_PER_CONDITION):
        return None
    return f"A first model needs {MIN_LABELS_PER_OBJECT} tiles each of two objects, or of one with both conditions."


def get_labelling_advice(counts: Counter[Label], damage_objects: Collection[str]) -> list[str]:
    """Return what to label so that a model detects damage, on objects other than the current `damage_objects`."""
    min_count = _MIN_LABELS_PER_CONDITION
    pending_objects = sorted({label.object for label in counts if label.damaged} - {*damage_objects})
    if not pending_objects and not damage_objects:
        return [f"For a repair list, label {min_count} damaged and {min_count} intact tiles of one object."]
    return [
        f"To find damage on {name}, label {min_count - count} more as {'damaged' if damaged else 'intact'} {name}."
        for name in pending_objects
        for damaged in (True, False)
        if (count := counts[Label(name, damaged)]) < min_count
    ]


def retrain_model(
    examples: Mapping[str, Example], base_model: Model | None, progress: ProgressCallback
) -> tuple[Model, RetrainingResult]:
    """Adapt `base_model` to `examples`, or train a first model if it is None.

    This fits twice: without a quarter of each label, for the scores, and then on all `examples`, for the model.
    Their masks are left to `fine_tune_decoder`.
    """
    sorted_examples = [replace(examples[key], mask=None) for key in sorted(examples)]
    held_out_examples = _select_held_out(sorted_examples, base_model)
    held_out_set = set(held_out_examples)
    training_examples = [example for example in sorted_examples if example not in held_out_set]
    base = base_model or select_first_recipe(sorted_examples)
    trial_model = fit_model(
        training_examples, base, lambda stage, *steps: progress(f"Trial run: {stage}", *steps), skips_surfaces=True
    )
    scores_after = evaluate_examples(trial_model, held_out_examples)
    scores_before = (
        evaluate_examples(base_model, held_out_examples) if base_model else {"recall": {}, "balanced_accuracy": None}
    )
    counts = Counter(str(example.label) for example in held_out_examples)
    model = fit_model(sorted_examples, base, progress)
    return model, RetrainingResult(
        recalls=[
            LabelRecall(Label.parse(label), counts[label], scores_before["recall"].get(label), recall)
            for label, recall in sorted(scores_after["recall"].items())
        ],
        held_out_count=len(held_out_examples),
        sample_count=len(examples),
        damage_objects=list(model.head.damage_objects),
        balanced_accuracy_before=scores_before["balanced_accuracy"],
        balanced_accuracy_after=scores_after["balanced_accuracy"],
    )


def select_first_recipe(examples: Sequence[Example]) -> Recipe:
    return select_available_recipe(Recipe.preset("fast", tile_m=infer_tile_m(examples)))


def _find_damage_objects(counts: Counter[Label], min_count: int) -> set[str]:
    """Return the objects with at least `min_count` labels of each condition."""
    return {
        name
        for name, damaged in counts
        if damaged and min(counts[Label(name, True)], counts[Label(name, False)]) >= min_count
    }


def _select_held_out(examples: list[Example], base_model: Model | None) -> list[Example]:
    """Return every fourth example of each label, among those that `base_model` has not been fitted to."""
    support_keys = (
        {digest[:16] for digest in base_model.lessons.digests} if base_model and base_model.lessons else set()
    )
    # A model from a review was trained on every label that existed at its creation time.
    lineage = base_model.lineage if base_model else {}
    created = lineage.get("created") if lineage.get("made_by") == "review" else None
    cutoff_time_s = datetime.fromisoformat(created).timestamp() if created else 0
    examples_by_label = defaultdict(list)
    for example in examples:
        if example.path.stat().st_mtime <= cutoff_time_s:
            continue
        if not support_keys or compute_content_key(example.path.read_bytes()) not in support_keys:
            examples_by_label[example.label].append(example)
    held_out_examples = [example for group in examples_by_label.values() for example in group[1::_HOLDOUT_STRIDE]]
    if not held_out_examples:
        raise InputError(
            "The model was already trained on these labels: add two new images of one label",
            code="review_no_new_labels",
        )
    return held_out_examples


def fit_model(
    examples: list[Example], base: Model | Recipe, progress: ProgressCallback, skips_surfaces: bool = False
) -> Model:
    """Adapt the model `base`. With a recipe, train on the frequent labels and add the rare ones by adaptation.

    With `skips_surfaces`, a recipe trains no surface head.
    """
    timestamp = datetime.now(UTC).isoformat(timespec="milliseconds")
    if isinstance(base, Model):
        model = adapt_model(base, examples, progress=progress)
        return replace(model, lineage={**base.lineage, "adapted": timestamp})
    recipe = remove_surface_head(base) if skips_surfaces else base
    label_counts = Counter(example.label for example in examples)
    object_counts = Counter(example.object for example in examples)
    damage_objects = _find_damage_objects(label_counts, MIN_SAMPLE_COUNT)
    frequent_examples = [
        example if example.object in damage_objects else replace(example, damaged=None)
        for example in examples
        if object_counts[example.object] >= MIN_SAMPLE_COUNT
    ]
    backbone = load_backbone(base)
    client = LocalClient(frequent_examples, backbone, progress=progress, seed=recipe.seed)
    object_names = sorted({example.object for example in frequent_examples})
    model = schedule.train_model(LocalFederation([client]), backbone, recipe, object_names, progress)
    few_shot_objects = _find_damage_objects(label_counts, 2) - damage_objects
    covered_objects = {*few_shot_objects, *model.objects}
    rare_examples = [example for example in examples if example.object in few_shot_objects]
    rare_examples += [replace(example, damaged=None) for example in examples if example.object not in covered_objects]
    model = adapt_model(model, rare_examples, progress=progress) if rare_examples else model
    return replace(model, lineage={"made_by": "review", "created": timestamp})
