"""The training algorithms on generated features, with no backbone."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge
from sklearn.metrics import balanced_accuracy_score

from skymend_client.training.adaptation import adapt_head
from skymend_client.training.episodes import Episode, run_episode
from skymend_client.training.feature_client import FeatureClient
from skymend_client.training.local_federation import LocalFederation
from skymend_common.model import fbls, kmeans, projection
from skymend_common.model.head import TilePredictions
from skymend_common.model.labels import Label
from skymend_common.model.limits import MIN_SAMPLE_COUNT
from skymend_common.model.meta_learner import MetricNetwork, compute_embedding_gradient, compute_embeddings
from skymend_common.model.tensors import pack_lower_triangle, unpack_lower_triangle
from skymend_common.training import scores
from skymend_common.training.schedule import count_labels, train_model
from skymend_common.utils.errors import InputError
from tests.support import feature_batches
from tests.support.errors import raises_error
from tests.support.feature_batches import create_backbone, partition_samples
from tests.support.training_protocol import FEATURE_COUNT, generate_samples

RECIPE = feature_batches.RECIPE.model_copy(update={"meta_rounds": 4})
TOWN_COUNTS = {"roof/intact": 150, "roof/damaged": 100, "lawn": 60, "road": 60}
seeds = st.integers(0, 2**32 - 1)


def train_on_clients(clients, recipe=RECIPE, min_sample_count=MIN_SAMPLE_COUNT):
    objects = sorted({label.object for client in clients for label in client.labels})
    model = train_model(LocalFederation(clients, min_sample_count), create_backbone(FEATURE_COUNT), recipe, objects)
    return model.head, model.metrics


@given(seeds)
def test_incremental_update_equals_full_solve(seed):
    rng = np.random.default_rng(seed)
    design = rng.standard_normal((30, 6))
    damaged = rng.random(30) < 0.5
    initial_weights = Ridge(1.0, fit_intercept=False).fit(design[:20], 2.0 * damaged[:20] - 1).coef_
    gram = pack_lower_triangle(design[:20].T @ design[:20] + np.eye(6))
    readout = fbls.Readout(initial_weights, np.array([-1, 1]), np.array([0.5]), gram)
    sample_weights = np.repeat([1, 4], [20, 10])
    expected = Ridge(1.0, fit_intercept=False).fit(design, 2.0 * damaged - 1, sample_weights).coef_
    assert readout.add_samples(design[20:], damaged[20:], weight=4).weights == pytest.approx(expected, abs=1e-4)


@given(seeds, st.floats(0.1, 10))
def test_incremental_update_without_gram_equals_isotropic_gram(seed, precision):
    rng = np.random.default_rng(seed)
    design = rng.standard_normal((4, 6))
    damaged = rng.random(4) < 0.5
    fields = rng.standard_normal(6), np.array([-1, 1]), np.array([0.5])
    expected = fbls.Readout(*fields, pack_lower_triangle(precision * np.eye(6))).add_samples(design, damaged)
    actual = fbls.Readout(*fields, prior_precision=np.array([precision])).add_samples(design, damaged)
    assert actual.weights == pytest.approx(expected.weights, abs=1e-5)
    assert actual.regularized_gram is None


@given(seeds, st.integers(1, 9))
def test_lower_triangle_round_trips(seed, size):
    matrix = np.random.default_rng(seed).standard_normal((size, size))
    symmetric = matrix + matrix.T
    assert np.array_equal(unpack_lower_triangle(pack_lower_triangle(symmetric)), symmetric)


@given(seeds, st.floats(1, 1e4))
def test_memberships_sum_to_one_at_any_distance(seed, scale):
    rng = np.random.default_rng(seed)
    memberships = kmeans.compute_memberships(scale * rng.standard_normal((5, 6)), rng.standard_normal((3, 4, 6)), 0.01)
    assert memberships.sum(axis=2) == pytest.approx(1)


@given(seeds)
def test_embedding_gradient_equals_autograd(seed):
    rng = np.random.default_rng(seed)
    weights = [rng.standard_normal(shape) for shape in (9, (4, 3), 3, (3, 4))]
    basis = np.linalg.qr(rng.standard_normal((9, 4)))[0]
    standardized, upstream = rng.standard_normal((2, 5, 9))
    tensors = [torch.tensor(array, requires_grad=True) for array in weights]
    embeddings = compute_embeddings(MetricNetwork(*tensors), None, torch.tensor(basis), torch.tensor(standardized))
    embeddings.backward(torch.tensor(upstream))
    gradients = compute_embedding_gradient(MetricNetwork(*weights), basis, standardized, upstream)
    for gradient, tensor in zip(vars(gradients).values(), tensors, strict=True):
        assert gradient == pytest.approx(tensor.grad.numpy(), abs=1e-9)


@given(seeds)
def test_episode_gradient_equals_finite_difference(seed):
    rng = np.random.default_rng(seed)
    network = MetricNetwork(*(0.3 * rng.standard_normal(shape) for shape in (9, (4, 3), 3, (3, 4))))
    log_gains, gain_delta = (scale * rng.standard_normal(4) for scale in (0.2, 1e-6))
    is_eligible = np.hstack([np.ones((4, 4), bool), rng.random((4, 2)) < 0.5])
    episode = Episode(rng.standard_normal((4, 9)), rng.standard_normal((6, 9)), is_eligible)
    scale_delta = 1e-6 * rng.standard_normal(9)

    def run_perturbed(sign):
        perturbed_network = replace(network, feature_scale=network.feature_scale + sign * scale_delta)
        return run_episode(perturbed_network, log_gains + sign * gain_delta, np.eye(9, 4), episode)

    gradients = run_perturbed(0)
    derivative = gradients["network.emphasis"] @ scale_delta
    derivative += gradients["log_gains"] @ gain_delta
    difference = (run_perturbed(1)["loss"] - run_perturbed(-1)["loss"]) / 2
    assert difference == pytest.approx(derivative, rel=1e-3, abs=1e-11)


@pytest.mark.parametrize("stride", [1, 30], ids=["many samples", "far fewer samples than features"])
def test_projection_equals_svd_with_constant_feature(stride):
    features = generate_samples(TOWN_COUNTS)[0][::stride]
    features[:, 0] = 0
    fitted = projection.fit_projection(len(features), projection.compute_moments(features), 2)
    standardized = fitted.standardize_features(features)
    assert np.mean(np.sum(standardized**2, axis=1)) == pytest.approx(1, abs=1e-3)
    assert np.abs(np.linalg.svd(standardized)[2][:2] @ fitted.basis) == pytest.approx(np.eye(2), abs=1e-3)


def test_one_class_per_client_matches_pooled_training():
    features, labels = generate_samples(TOWN_COUNTS)
    pooled_head, _ = train_on_clients([FeatureClient(features, labels)])
    federated_head, _ = train_on_clients(partition_samples(features, labels, list(map(str, labels))))
    test_features, test_labels = generate_samples(TOWN_COUNTS, seed=1)
    federated = federated_head.predict_features(test_features)
    pooled = pooled_head.predict_features(test_features)
    assert list(federated.object) == list(pooled.object) == [label.object for label in test_labels]
    assert federated.damage_probability == pytest.approx(pooled.damage_probability, abs=0.01, nan_ok=True)


def generate_views(content, rng):
    """Return `content` with new noise in six features, which stand for heading and lighting."""
    return (content + np.pad(rng.normal(0, 5, (len(content), 6)), [(0, 0), (0, FEATURE_COUNT - 6)])).astype(np.float32)


def test_episodes_improve_one_shot_matching_with_one_class_per_client():
    rng = np.random.default_rng(1)
    clients = []
    for name in "abc":
        content, labels = generate_samples({name: 100}, seed=ord(name))
        views = generate_views(content, rng)
        clients.append(FeatureClient(generate_views(content, rng), labels, embed_views=views.__getitem__))
    novel_content = 0.6 * rng.standard_normal((200, FEATURE_COUNT))
    support, queries = (generate_views(novel_content, rng) for _ in range(2))
    accuracies = []
    for round_count in (0, 12):
        head, metrics = train_on_clients(
            clients, RECIPE.model_copy(update={"meta_rounds": round_count, "meta_rate": 0.05})
        )
        cosines = head.embed_features(queries) @ head.embed_features(support).T
        accuracies.append(np.mean(cosines.argmax(axis=1) == np.arange(len(queries))))
    losses = metrics["curves"]["meta-learner"]["loss"]
    assert losses[-1] < losses[0]
    assert accuracies[1] > accuracies[0] + 0.2


def test_rare_damage_is_calibrated_and_balanced():
    client = FeatureClient(*generate_samples({"roof/intact": 1900, "roof/damaged": 100}, separation=2.5))
    head, _ = train_on_clients([client])
    test_features, test_labels = generate_samples({"roof/intact": 9500, "roof/damaged": 500}, seed=1, separation=2.5)
    predictions = head.predict_features(test_features)
    damaged = np.array([label.damaged for label in test_labels])
    labels = list(dict.fromkeys(test_labels))
    outcomes = scores.count_outcomes(predictions, test_labels, labels, head.objects)
    assert scores.summarize_scores(outcomes, labels, head.objects)["calibration_error"] < 0.02
    assert predictions.damaged[damaged].mean() > 0.78
    assert (~predictions.damaged[~damaged]).mean() > 0.78


def test_label_below_min_count_does_not_affect_model():
    features, labels = generate_samples({**TOWN_COUNTS, "road/damaged": 9})
    client_ids = [row % 3 for row in range(len(labels))]
    head, metrics = train_on_clients(partition_samples(features, labels, client_ids))
    expected_head, _ = train_on_clients(partition_samples(features[:-9], labels[:-9], client_ids[:-9]))
    _, arrays = head.get_state()
    _, expected_arrays = expected_head.get_state()
    assert "road/damaged" not in metrics["pictures"]
    assert all(np.array_equal(value, expected_arrays[key]) for key, value in arrays.items())
    assert head.prototypes.sample_counts.min() >= MIN_SAMPLE_COUNT


def test_count_labels_excludes_validation_samples():
    features, labels = generate_samples(TOWN_COUNTS)
    split_values = np.random.default_rng(0).random(len(labels))
    federation = LocalFederation([FeatureClient(features, labels, split_values)])
    assert sum(count_labels(federation, ["lawn", "road", "roof"], 0.2).values()) == np.sum(split_values >= 0.2)


def test_training_rejects_too_few_samples():
    with raises_error("training_too_few_images", MIN_SAMPLE_COUNT, error_type=InputError):
        train_on_clients([FeatureClient(*generate_samples({"roof": 5, "road": 4}))], min_sample_count=1)


@pytest.mark.parametrize("counts", [{"roof": 10}, {"roof/intact": 9, "roof/damaged": 1}, {"a": 9, "b": 1}])
@pytest.mark.parametrize("is_constant", [False, True])
def test_minimal_dataset_gives_finite_head(counts, is_constant):
    features, labels = generate_samples(counts)
    features = np.ones_like(features) if is_constant else features
    head, _ = train_on_clients([FeatureClient(features, labels)], min_sample_count=1)
    assert all(np.isfinite(value).all() for value in head.get_state()[1].values())
    assert set(head.predict_features(features).object) <= set(head.objects)


def test_adapt_adds_class_from_one_sample():
    head, _ = train_on_clients([FeatureClient(*generate_samples(TOWN_COUNTS))])
    pond_features, pond_labels = generate_samples({"pond": 31})
    assert set(head.predict_features(pond_features).object) == {"unknown"}
    assert np.isnan(head.predict_features(pond_features).damage_probability).all()
    adapted = adapt_head(head, pond_features[:1], pond_labels[:1], RECIPE)
    base_features, _ = generate_samples(TOWN_COUNTS, seed=2)
    assert set(adapted.predict_features(pond_features[1:]).object) == {"pond"}
    assert list(adapted.predict_features(base_features).object) == list(head.predict_features(base_features).object)


@pytest.mark.parametrize("shot_count", [1, 5])
def test_adapt_adds_damage_classifier(shot_count):
    head, _ = train_on_clients([FeatureClient(*generate_samples(TOWN_COUNTS))])
    support = generate_samples({"road/intact": shot_count, "road/damaged": shot_count}, separation=9)
    adapted = adapt_head(head, *support, RECIPE)
    test_features, test_labels = generate_samples({"road/intact": 100, "road/damaged": 100}, seed=3, separation=9)
    assert np.mean(adapted.predict_features(test_features).damaged == [label.damaged for label in test_labels]) > 0.9


@given(seeds)
def test_balanced_accuracy_equals_sklearn(seed):
    """`unknown`, a wrong object and a null verdict all count as errors."""
    rng = np.random.default_rng(seed)
    objects = ["lawn", "roof"]
    labels = [Label("lawn"), Label("roof", False), Label("roof", True)]
    true_labels = [labels[index] for index in rng.integers(0, 3, 60)]
    probabilities = np.where(rng.random(60) < 0.2, np.nan, rng.random(60))
    names = rng.choice([*objects, "unknown"], 60)
    damage_probabilities = np.where(names == "roof", probabilities, np.nan)
    predictions = TilePredictions(names, np.ones(60), damage_probabilities, probabilities > 0.5)
    predicted_labels = [
        str(Label(name, None if np.isnan(probability) else probability > 0.5))
        for name, probability in zip(names, damage_probabilities, strict=True)
    ]
    summary = scores.summarize_scores(scores.count_outcomes(predictions, true_labels, labels, objects), labels, objects)
    with pytest.warns(UserWarning, match="not in y_true"):
        expected = balanced_accuracy_score(list(map(str, true_labels)), predicted_labels)
    assert summary["balanced_accuracy"] == pytest.approx(expected)
    assert np.sum(summary["confusion"]["counts"]) == 60
