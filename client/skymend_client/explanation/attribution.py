"""The terms that add up to an image's damage verdict, and its nearest neighbors among the local images."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from skymend_client.explanation.evidence import DamageClassifier, compute_log_odds, list_damage_classifiers
from skymend_client.imaging.images import Region
from skymend_client.inference.classification import create_ensemble, embed_images
from skymend_client.inference.detector import Detector
from skymend_client.inference.embedder import Embedder
from skymend_client.inference.mask_verdicts import uses_mask_verdict
from skymend_client.inference.prediction import Prediction, predict_files
from skymend_client.training.adaptation import get_support_examples
from skymend_client.training.dataset import Example
from skymend_common.model.fbls import sigmoid
from skymend_common.model.head import BroadHead
from skymend_common.model.kmeans import compute_squared_distances
from skymend_common.model.labels import UNKNOWN
from skymend_common.model.model import Model
from skymend_common.utils.errors import InputError
from skymend_common.utils.progress import ProgressCallback, no_op_progress

_MAX_RULE_COUNT = 5
_MAX_NEIGHBOUR_COUNT = 5
_MAX_OBJECT_COUNT = 3


@dataclass(frozen=True)
class Rule:
    """A fuzzy rule of one object's FBLS."""

    object: str
    name: str
    """The subsystem and the rule, each numbered from 1, as in "2.5". The transformer head's start with "T"."""
    strength: float
    """The firing strength, normalized within the subsystem."""
    damage_probability: float
    """The rule's output for this image."""
    damaged: bool
    example: Path | None
    """The local image of this object that is nearest to the rule's center."""
    example_region: Region | None = None
    """If that image is a scene: the part that is nearest, as left, top, right and bottom in pixels."""
    log_odds: float = 0.0
    """What the rule adds to the verdict's log odds of damage."""
    typical_probability: float | None = None
    """The output of the FBLS at the rule's center, which is a typical image of the pattern."""

    def __str__(self) -> str:
        example_text = f" (as does {self.example.name})" if self.example else ""
        return (
            f"IF the {self.object} looks like pattern {self.name}{example_text} THEN this image is "
            f"{'damaged' if self.damaged else 'intact'}, with a {self.damage_probability:.0%} chance of damage"
        )


@dataclass(frozen=True)
class Contribution:
    """One term of the verdict's log odds of damage. A positive term speaks for damage."""

    name: str
    log_odds: float


@dataclass(frozen=True)
class Neighbour:
    """A local image that is similar to the explained one."""

    path: Path
    label: str
    likeness: float
    """The cosine similarity under the meta-learner's metric."""
    region: Region | None = None
    """If the image is a scene: the part that is similar, as left, top, right and bottom in pixels."""


@dataclass(frozen=True)
class Explanation:
    """A prediction, with the terms that add up to it and the nearest local images."""

    prediction: Prediction
    objects: dict[str, float]
    """The probabilities of the most probable objects."""
    novelty: float
    """The novelty score divided by the model's limit. Above 1, the image is out-of-distribution."""
    rules: list[Rule]
    """Those that contribute most."""
    neighbours: list[Neighbour]
    contributions: list[Contribution] = field(default_factory=list)
    """The base rate, each of `rules`, the other rules and the mask, which sum to `log_odds`."""

    @property
    def log_odds(self) -> float:
        """The log odds of `prediction.damage_probability`."""
        return sum(contribution.log_odds for contribution in self.contributions)


def explain_image(
    model: Model, path: Path, examples: Sequence[Example], progress: ProgressCallback = no_op_progress
) -> Explanation:
    """Explain the prediction for the image at `path`, with neighbors from `examples` and the model's support set."""
    head = model.head
    if not isinstance(head, BroadHead):
        raise InputError(
            "a CNN has no rules to show: train a model with --preset fast or accurate", code="explain_cnn_unsupported"
        )
    [prediction] = predict_files(model, [path])
    features = Embedder(model.backbone).embed_files([path]).features
    local_examples, local_features = _embed_local_examples(model, examples, progress)
    rows = [row for row, example in enumerate(local_examples) if example.path.resolve() != path.resolve()]
    local_examples = [local_examples[row] for row in rows]
    local_features = local_features[rows]

    [embedding] = head.embed_features(features)
    similarities = head.embed_features(local_features) @ embedding
    # The nearest of a few unrelated images explains nothing. One of another object must beat the best prototype.
    is_same_object = np.array([example.object == prediction.object for example in local_examples], bool)
    is_relevant = is_same_object | (similarities > (head.prototype_embeddings @ embedding).max())
    neighbours = [
        Neighbour(
            local_examples[row].path,
            str(local_examples[row].label),
            float(similarities[row]),
            local_examples[row].region,
        )
        for row in np.argsort(-similarities)
        if is_relevant[row] and prediction.object != UNKNOWN
    ][:_MAX_NEIGHBOUR_COUNT]
    object_examples = [local_examples[row] for row in np.flatnonzero(is_same_object)]
    rules, contributions = _decompose_verdict(model, prediction, object_examples, local_features[is_same_object])
    [probabilities], [novelty] = (create_ensemble(model) or head).classify_objects(embed_images(model, [path])[1])
    top_indices = np.argsort(-probabilities)[:_MAX_OBJECT_COUNT]
    objects = {head.objects[index]: float(probabilities[index]) for index in top_indices}
    return Explanation(prediction, objects, float(novelty) / head.novelty_limit, rules, neighbours, contributions)


def _embed_local_examples(
    model: Model, examples: Sequence[Example], progress: ProgressCallback
) -> tuple[list[Example], np.ndarray]:
    """Return the readable `examples` followed by the model's support set, and the features of both."""
    embedded = Embedder(model.backbone).embed_examples(examples, progress)
    local_examples = [examples[index] for index in embedded.readable_indices]
    features = embedded.features
    if support_set := model.lessons:
        example_digests = {digest.hex() for digest in embedded.digests}
        rows = [row for row, digest in enumerate(support_set.digests) if digest not in example_digests]
        support_examples = list(get_support_examples(support_set).values())
        local_examples += [support_examples[row] for row in rows]
        features = np.vstack([features, support_set.features[rows]])
    return local_examples, features


def _decompose_verdict(
    model: Model, prediction: Prediction, examples: list[Example], example_features: np.ndarray
) -> tuple[list[Rule], list[Contribution]]:
    """Return the rules that contribute most to `prediction`, and all of its terms. `examples` illustrate the rules."""
    if prediction.damage_probability is None:
        return [], []
    rules: list[Rule] = []
    contributions = []
    if classifiers := list_damage_classifiers(model, prediction.object):
        rules = _list_rules(classifiers[0], "", prediction, examples, example_features)
        for classifier in classifiers[1:]:  # Embedding every local image with the transformer would take minutes.
            rules += _list_rules(classifier, "T", prediction, [], example_features)
        rules.sort(key=lambda rule: -abs(rule.log_odds))
        rules, other_rules = rules[:_MAX_RULE_COUNT], rules[_MAX_RULE_COUNT:]
        contributions = [
            Contribution("Base rate of damage in training", classifiers[0].prior_log_odds),
            *(Contribution(f"Rule {rule.name}", rule.log_odds) for rule in rules),
            Contribution(f"The other {len(other_rules)} rules", sum(rule.log_odds for rule in other_rules)),
        ]
    if uses_mask_verdict(Detector(model), prediction.object):
        classifier_log_odds = sum(contribution.log_odds for contribution in contributions)
        mask_log_odds = compute_log_odds(prediction.damage_probability) - classifier_log_odds
        contributions.append(Contribution("Size of the damage mask", mask_log_odds))
    return rules, contributions


def _list_rules(
    classifier: DamageClassifier,
    name_prefix: str,
    prediction: Prediction,
    examples: list[Example],
    example_features: np.ndarray,
) -> list[Rule]:
    """Return every rule of `classifier` for the image of `prediction`, each with the nearest of `examples`."""
    features = Embedder(classifier.backbone).embed_files([prediction.path]).features
    [strengths], [evidence] = classifier.compute_rule_evidence(features)
    expansion = classifier.fbls.expansion
    example_components = classifier.head.projection.project_features(example_features) if examples else None
    rules = []
    for index, strength in np.ndenumerate(strengths):
        center = expansion.centers[index]
        typical_components = np.concatenate([center, expansion.mean[len(center) :]])
        example = None
        if example_components is not None:
            example = examples[compute_squared_distances(example_components[:, : len(center)], center[None]).argmin()]
        rule_weight = max(classifier.weight * strength / len(strengths), np.finfo(float).tiny)
        rules.append(
            Rule(
                object=prediction.object,
                name=f"{name_prefix}{index[0] + 1}.{index[1] + 1}",
                strength=float(strength),
                damage_probability=float(sigmoid(classifier.prior_log_odds + evidence[index] / rule_weight)),
                damaged=bool(evidence[index] > 0),
                example=example.path if example else None,
                example_region=example.region if example else None,
                log_odds=float(evidence[index]),
                typical_probability=float(classifier.fbls.predict_probability(typical_components[None])[0]),
            )
        )
    return rules
