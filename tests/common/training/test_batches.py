"""Sealed totals, the model that follows from them, and its refinement, on generated features."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from skymend_client.training.feature_client import FeatureClient
from skymend_client.training.local_federation import LocalFederation
from skymend_client.training.sample_index import divide_budget
from skymend_common.model.config import DISCRIMINANT_CONFIG
from skymend_common.model.labels import Label
from skymend_common.model.limits import MIN_SAMPLE_COUNT
from skymend_common.model.recipe import Recipe
from skymend_common.model.reference import load_reference
from skymend_common.training.context import TrainingContext
from skymend_common.training.covariance_blocks import BlockLayout, BlockMatrix
from skymend_common.training.fbls_rounds import refine_solutions
from skymend_common.training.head_fit import OBJECT_PROBLEM, HeadFit
from skymend_common.training.moments import Space, load_moments
from skymend_common.training.release_noise import ReleaseNoise
from skymend_common.training.schedule import OnlineBatches, train_from_batches
from skymend_common.training.sealing import bind_batch_settings, build_sealing_request
from skymend_common.utils.errors import FleetError
from tests.support.errors import raises_error
from tests.support.feature_batches import RECIPE, create_backbone, partition_samples, seal_batch, train_on_batches
from tests.support.training_protocol import FEATURE_COUNT, generate_samples

COUNTS = {"roof/intact": 90, "roof/damaged": 60, "lawn": 45, "road": 45}
SEEDS = st.integers(0, 2**32 - 1)


def generate_correlated_samples(label_counts, seed=0):
    """Return `generate_samples` plus six strong factors, which a small covariance block cannot cancel."""
    features, labels = generate_samples(label_counts, seed)
    factors = np.random.default_rng([seed, 1]).standard_normal((len(labels), 6))
    return features + factors @ np.random.default_rng(0).normal(0, 2, (6, FEATURE_COUNT)), labels


def measure_accuracy(head, label_counts=COUNTS):
    features, labels = generate_correlated_samples({name: 10 * count for name, count in label_counts.items()}, 99)
    predictions = head.predict_features(features)
    is_condition_correct = [label.damaged in (None, predictions.get_damaged(row)) for row, label in enumerate(labels)]
    return np.mean((predictions.object == [label.object for label in labels]) & is_condition_correct)


def assert_equal_heads(actual, expected):
    actual_arrays, expected_arrays = actual.get_state()[1], expected.get_state()[1]
    assert actual_arrays.keys() == expected_arrays.keys()
    for key, value in expected_arrays.items():
        np.testing.assert_allclose(actual_arrays[key], value, rtol=1e-4, atol=1e-5, err_msg=key)


@given(SEEDS, st.integers(1, 70), st.integers(1, 70), st.data())
def test_released_levels_form_blocks_within_their_size(seed, feature_count, max_block_size, data):
    layout = BlockLayout.from_block_size(feature_count, max_block_size)
    first_level = data.draw(st.integers(0, layout.level_count - 1))
    vectors = np.random.default_rng(seed).standard_normal((feature_count, 3))
    matrix = BlockMatrix.from_outer_products(layout, vectors)
    levels = {level: matrix.get_level(level) for level in range(first_level, layout.level_count)}
    dense = BlockMatrix.from_levels(layout, np.sum(vectors**2, axis=1), levels) @ np.eye(feature_count)
    is_in_block = np.subtract.outer(*[np.arange(feature_count)] * 2) % (layout.block_count * 2**first_level) == 0
    np.testing.assert_allclose(dense, is_in_block * (vectors @ vectors.T), atol=1e-12)
    assert is_in_block.sum(axis=1).max() <= layout.get_level_size(first_level) <= max_block_size


@given(st.integers(MIN_SAMPLE_COUNT, 120), st.integers(MIN_SAMPLE_COUNT, 120))
def test_no_matrix_is_released_over_fewer_images_than_twice_its_size(lawn_count, roof_count):
    client = FeatureClient(*generate_samples({"lawn": lawn_count, "roof/intact": roof_count}))
    moments = load_moments([seal_batch(client, RECIPE.model_copy(update={"components": 48}))], Space.TILES)
    for group, count in (("", lawn_count), ("roof", roof_count)):
        size = np.count_nonzero(moments[group].scatter @ np.eye(FEATURE_COUNT), axis=1).max()
        assert 2 * size <= count
        assert count < 12 or size == FEATURE_COUNT or 4 * size > count


def test_sealing_has_equal_layout_on_client_without_samples():
    request = build_sealing_request(RECIPE.model_copy(update={"held_out": 0.2}), list(map(Label.parse, COUNTS)), 3)
    full, empty = (
        {
            name: (total.min_sample_count, {key: value.shape for key, value in total.arrays.items()})
            for name, total in FeatureClient(*generate_samples(counts)).handle_request(request).items()
        }
        for counts in (COUNTS, {"pond": 1})
    )
    assert full == empty


@given(SEEDS)
def test_merged_batches_equal_one_batch(seed):
    features, labels = generate_correlated_samples({"lawn": 200, "road": 200}, seed)
    batch_ids = np.random.default_rng(seed).integers(3, size=len(labels))
    features += batch_ids[:, None]
    merged = load_moments(map(seal_batch, partition_samples(features, labels, batch_ids)), Space.TILES)[""]
    pooled = load_moments([seal_batch(FeatureClient(features, labels))], Space.TILES)[""]
    np.testing.assert_allclose(merged.scatter.blocks, pooled.scatter.blocks, atol=1e-6)
    np.testing.assert_allclose(merged.classes["road"].variance, features[200:].var(axis=0), rtol=1e-6)


def test_model_depends_on_neither_order_nor_dropped_batch():
    first, second, third = (seal_batch(FeatureClient(*generate_samples(COUNTS, seed))) for seed in range(3))
    backbone = create_backbone(FEATURE_COUNT)
    expected = train_from_batches([first, third], backbone, RECIPE)
    assert train_from_batches([first, second, third], backbone, RECIPE).to_bytes() != expected.to_bytes()
    assert train_from_batches([first, third], backbone, RECIPE).to_bytes() == expected.to_bytes()
    assert_equal_heads(train_from_batches([third, first], backbone, RECIPE).head, expected.head)


def test_conditions_from_different_batches_give_verdict():
    clients = [FeatureClient(*generate_correlated_samples({name: count})) for name, count in COUNTS.items()]
    assert train_on_batches(clients).head.damage_objects == ("roof",)


def test_rounds_converge_to_exact_discriminants():
    features, labels = generate_correlated_samples({"lawn": 100, "road": 100, "roof": 100})
    clients = partition_samples(features, labels, np.arange(len(labels)) % 3)
    recipe = RECIPE.model_copy(update={"components": 8, "fbls_rounds": 24})
    batches = [seal_batch(client, recipe) for client in clients]
    fit = HeadFit.from_moments(load_moments(batches, Space.TILES), recipe, ReleaseNoise(None), DISCRIMINANT_CONFIG)
    context = TrainingContext(LocalFederation(clients), recipe, dict.fromkeys(labels, 100))
    actual = refine_solutions(context, {Space.TILES: fit}, batches, False)[Space.TILES][OBJECT_PROBLEM].weights

    problem = fit.problems[OBJECT_PROBLEM]
    offsets = fit.projection.standardize_features(features).reshape(3, 100, -1)
    offsets = (offsets - offsets.mean(axis=1, keepdims=True)).reshape(300, -1)
    expected = np.linalg.solve(offsets.T @ offsets + problem.penalty * np.eye(FEATURE_COUNT), problem.targets)
    assert np.linalg.norm(actual - expected) < 0.01 * np.linalg.norm(expected)


def test_refinement_keeps_labels_of_absent_batch():
    absent_counts = {"lawn": 90, "road/intact": 90, "road/damaged": 90}
    online_counts = {"roof/intact": 150, "roof/damaged": 150}
    clients = [FeatureClient(*generate_correlated_samples(counts)) for counts in (absent_counts, online_counts)]
    closed_form, refined = (train_on_batches(clients, indices).head for indices in ([], [1]))
    assert measure_accuracy(refined, absent_counts) > measure_accuracy(closed_form, absent_counts) - 0.01
    assert measure_accuracy(refined, online_counts) > measure_accuracy(closed_form, online_counts)


def test_small_online_batch_does_not_block_refinement():
    small_counts = {"lawn": 10, "road": 10}
    clients = [FeatureClient(*generate_correlated_samples(counts)) for counts in (COUNTS, small_counts)]
    batches = list(map(seal_batch, clients))

    class PerBatchFederation(LocalFederation):
        def _sum_responses(self, request, weighted):
            released = [LocalFederation([client], MIN_SAMPLE_COUNT).aggregate_sums(request) for client in clients]
            assert ["tiles/" in totals for totals in released] == [request.step == "least-squares", False]
            return LocalFederation(clients[:1])._sum_responses(request, weighted)

    online = OnlineBatches(PerBatchFederation(clients), [0, 1])
    model = train_from_batches(batches, create_backbone(FEATURE_COUNT), RECIPE, online)
    assert_equal_heads(model.head, train_on_batches(clients, [0]).head)


def test_rounds_without_expected_batch_leave_closed_form():
    clients = [FeatureClient(*generate_correlated_samples(COUNTS, seed)) for seed in range(2)]
    online = OnlineBatches(LocalFederation(clients[:1]), [0, 1])
    model = train_from_batches(list(map(seal_batch, clients)), create_backbone(FEATURE_COUNT), RECIPE, online)
    assert_equal_heads(model.head, train_on_batches(clients).head)


def test_requests_take_settings_of_their_batch():
    sealing = build_sealing_request(RECIPE.model_copy(update={"held_out": 0.2}), [Label("roof")], 4)
    request = TrainingContext(None, RECIPE, {Label("lawn"): 10}).build_batch_request("episodes", {})
    expected = {**request.settings, "held_out": 0.2, "client_count": 4, "transformer_budget": 32}
    assert bind_batch_settings(request, sealing.settings).settings == expected


def test_cnn_needs_online_batch():
    with raises_error("training_batches_offline", "cnn", error_type=FleetError):
        train_on_batches([FeatureClient(*generate_samples(COUNTS))], recipe=Recipe.preset("cnn"))


@given(st.lists(st.integers(0, 200), max_size=8), st.integers(0, 600))
def test_budget_is_divided_evenly(counts, budget):
    taken = divide_budget(counts, budget)
    assert min(sum(counts), budget) <= sum(taken) <= budget + len(counts)
    assert all(part == count or part == max(taken) for part, count in zip(taken, counts, strict=True))


def test_delivered_head_does_not_reveal_members():
    """The tracing test of Dwork et al. 2015, with the exact population, on the default network's feature count."""
    feature_count = 1728
    rng = np.random.default_rng(0)
    offsets = rng.standard_normal((600, feature_count)) / load_reference(feature_count).scale
    labels = [Label("roof", bool(index % 2)) for index in range(600)]
    means = rng.normal(0, 0.1, (2, feature_count)) / load_reference(feature_count).scale
    features = offsets + np.tile(means, (300, 1))
    head = train_on_batches([FeatureClient(features[:300], labels[:300])], [0]).head
    _, arrays = head.get_state()
    assert np.array_equal(arrays["reference_basis"], load_reference(feature_count).basis)
    assert not arrays.keys() & {"projection.basis", "readout0.curvature"}

    def measure_auc(vectors):
        correlations = np.sum(offsets * head.projection.scale * np.tile(vectors, (300, 1)), axis=1)
        return roc_auc_score(np.arange(600) < 300, correlations)

    population_means = head.projection.standardize_features(means)
    exact_means = head.projection.standardize_features(features[:300].reshape(150, 2, -1).mean(axis=0))
    assert measure_auc(exact_means - population_means) > 0.95
    assert measure_auc(head.prototypes.means - population_means) < 0.75
