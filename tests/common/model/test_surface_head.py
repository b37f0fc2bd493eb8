"""Mathematical properties of the surface head and of its federated training, on generated cells."""

import hashlib
from dataclasses import astuple, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from skymend_client.training.dataset import Example
from skymend_client.training.local_federation import LocalFederation
from skymend_client.training.sample_index import SampleIndex
from skymend_client.training.surface_trainer import LabelledCells, SurfaceTrainer
from skymend_client.training.training_set import TrainingSet
from skymend_common.model.backbone import Backbone
from skymend_common.model.config import SURFACE_HEAD_CONFIG
from skymend_common.model.labels import Label
from skymend_common.model.projection import Projection
from skymend_common.model.recipe import Recipe
from skymend_common.model.surface_head import (
    CellNetwork,
    SurfaceHead,
    compute_cell_gradient,
    factorize_network,
    project_cells,
)
from skymend_common.model.tensors import flatten_record, restore_record
from skymend_common.training import surface_rounds
from skymend_common.training.context import TrainingContext
from skymend_common.training.moments import Space, load_moments
from skymend_common.training.sealing import build_sealing_request
from skymend_common.training.steps import Step
from skymend_common.training.surface_rounds import (
    TOTAL_CELL_WEIGHT,
    AdamW,
    SurfaceFit,
    compute_class_weights,
    train_surface_network,
)
from tests.support.training_protocol import RecordingClient, assert_pinned_keys

FEATURE_COUNT = 96
OBJECTS = ["road", "roof"]
CLASS_COUNT = len(OBJECTS) + 1
SEEDS = st.integers(0, 2**32 - 1)


class FixedCellTrainer(SurfaceTrainer):
    """A client with `sample_count` images of each object, whose views have the given `cells`."""

    def __init__(self, cells, sample_count):
        examples = [Example(Path(f"{index}.jpg"), name) for name in OBJECTS for index in range(sample_count)]
        digests = [hashlib.sha256(str(index).encode()).digest() for index in range(len(examples))]
        index = SampleIndex.from_digests([example.label for example in examples], digests)
        super().__init__(TrainingSet(examples, digests, index, Backbone(32, 1, b"", b""), 1))
        self._cells = cells

    def _embed_views(self, rows, objects, settings):
        return self._cells


def generate_cells(rng, cell_count):
    """Return separable cells, each with one exact or weak label, and their class indices."""
    class_indices = rng.integers(CLASS_COUNT, size=cell_count)
    means = 2 * np.random.default_rng(0).standard_normal((CLASS_COUNT, FEATURE_COUNT))
    labels = np.zeros((cell_count, 2, CLASS_COUNT), np.float32)
    labels[np.arange(cell_count), rng.integers(2, size=cell_count), class_indices] = rng.uniform(0.1, 1, cell_count)
    features = means[class_indices] + rng.standard_normal((cell_count, FEATURE_COUNT))
    return LabelledCells(features.astype(np.float16), labels), class_indices


def create_clients(cells, split_indices, sample_counts):
    parts = map(LabelledCells, np.split(cells.features, split_indices), np.split(cells.labels, split_indices))
    return list(map(FixedCellTrainer, parts, sample_counts))


def train_on_cells(online_clients, absent_clients=(), rounds=30):
    """Return the head of one batch per client, which is the closed form if none is online."""
    recipe = Recipe.preset("fast", surfaces={"rounds": rounds, "components": 8, "hidden": 8, "rate": 0.03})
    request = build_sealing_request(recipe, list(map(Label, OBJECTS)), 1)
    batches = [LocalFederation([client]).aggregate_sums(request) for client in (*online_clients, *absent_clients)]
    fit = SurfaceFit.from_moments(load_moments(batches, Space.CELLS), OBJECTS, recipe.surfaces)
    if not online_clients:
        return fit.build_head(fit.solve_closed_form())
    context = TrainingContext(LocalFederation(online_clients), recipe, dict.fromkeys(map(Label, OBJECTS), 1))
    return fit.build_head(train_surface_network(context, fit, batches[len(online_clients) :]))


def measure_recalls(head, rng):
    cells, class_indices = generate_cells(rng, 300)
    is_correct = head.classify_cells(cells.features.astype(np.float32)).argmax(axis=1) == class_indices
    return [is_correct[class_indices == index].mean() for index in range(CLASS_COUNT)]


@given(SEEDS, st.integers(1, 30), st.integers(2, 6))
def test_cell_gradient_matches_autograd(seed, cell_count, class_count):
    rng = np.random.default_rng(seed)
    shapes = (5, 7), (7,), (7, class_count), (class_count,)
    network = CellNetwork(*(0.5 * rng.standard_normal(shape) for shape in shapes))
    components = rng.standard_normal((cell_count, 5))
    exact, weak = rng.random((2, cell_count, class_count)) * (rng.random((2, cell_count, class_count)) < 0.5)
    gradient, loss, _ = compute_cell_gradient(network, components, exact, weak)

    parameters = [torch.tensor(array, requires_grad=True) for array in astuple(network)]
    logits = (torch.tensor(components) @ parameters[0] + parameters[1]).relu() @ parameters[2] + parameters[3]
    smoothing = SURFACE_HEAD_CONFIG.label_smoothing
    noise = SURFACE_HEAD_CONFIG.weak_label_noise
    weak_weights = torch.tensor(weak)
    expected = (
        torch.nn.functional.cross_entropy(logits, torch.tensor(exact) * (1 - smoothing), reduction="sum")
        - (1 - smoothing) * (weak_weights * ((1 - noise) * logits.softmax(1) + noise / class_count).log()).sum()
        - smoothing * (torch.tensor(exact + weak).sum(1) * logits.log_softmax(1).mean(1)).sum()
    )
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-6)
    for actual, parameter in zip(astuple(gradient), parameters, strict=True):
        np.testing.assert_allclose(actual, parameter.grad.numpy(), rtol=1e-5, atol=1e-7)


@given(SEEDS, st.lists(st.integers(1, 50), min_size=2, max_size=5))
def test_federated_gradient_equals_pooled_gradient(seed, sample_counts):
    """The clients' image counts, which weight FedAvg, are unrelated to their cell counts. A client may have no cell."""
    rng = np.random.default_rng(seed)
    cells, _ = generate_cells(rng, 120)
    clients = create_clients(cells, np.sort(rng.integers(0, 7, len(sample_counts) - 1)) * 20, sample_counts)
    recorder = RecordingClient(clients[0])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(surface_rounds, "SURFACE_HEAD_CONFIG", replace(SURFACE_HEAD_CONFIG, input_noise=0))
        train_on_cells([recorder, *clients[1:]], rounds=1)
        request, _ = recorder.exchanges[-1]
        mean = LocalFederation(clients).run_fedavg(request, {}, 1, lambda number, parameters, means: means["all"])
    assert assert_pinned_keys(recorder) == {Step.SEAL, Step.CELL_GRADIENT}

    label_weights = cells.labels * compute_class_weights(cells.labels.sum(axis=(0, 1), dtype=np.float64))
    standardized = restore_record(Projection, "projection", request.arrays).standardize_features(cells.features)
    network = restore_record(CellNetwork, "network", request.arrays)
    inputs = SURFACE_HEAD_CONFIG.input_scale * standardized
    gradient, _, _ = compute_cell_gradient(network, inputs, *label_weights.swapaxes(0, 1))
    for key, expected in flatten_record("network", gradient).items():
        np.testing.assert_allclose(mean.sample_count * mean.arrays[key], expected, atol=1e-5 * TOTAL_CELL_WEIGHT)


@given(st.lists(st.just(0.0) | st.floats(1, 1e6), min_size=3, max_size=8))
def test_class_weights_balance_objects_by_confidence(count_list):
    config = SURFACE_HEAD_CONFIG
    counts = np.array(count_list)
    weights = compute_class_weights(counts)
    assert not weights[counts == 0].any()
    expected = counts / (counts + config.class_prior_cell_count)
    expected[-1] *= config.background_weight
    np.testing.assert_allclose(weights * counts, TOTAL_CELL_WEIGHT * expected / (expected.sum() or 1), rtol=1e-5)


@given(SEEDS, st.integers(1, 30), st.integers(1, 30))
def test_factorized_network_keeps_logits(seed, hidden_count, min_component_count):
    rng = np.random.default_rng(seed)
    network = CellNetwork.initialize(FEATURE_COUNT, hidden_count, CLASS_COUNT, rng)
    basis, factorized = factorize_network(network, min_component_count)
    cells = rng.standard_normal((5, FEATURE_COUNT))
    components = project_cells(Projection(np.zeros(1), np.ones(1), basis), cells)
    np.testing.assert_allclose(basis.T @ basis, np.eye(basis.shape[1]), atol=1e-5)
    expected = network.compute_activations(cells)[1]
    np.testing.assert_allclose(factorized.compute_activations(components)[1], expected, atol=1e-5)


@given(SEEDS)
def test_adamw_matches_torch(seed):
    config = SURFACE_HEAD_CONFIG
    initial, *gradients = np.random.default_rng(seed).standard_normal((6, 4))
    parameter = torch.tensor(initial, requires_grad=True)
    reference = torch.optim.AdamW([parameter], betas=config.adam_betas, eps=1e-6, weight_decay=config.weight_decay)
    optimizer = AdamW(0.1, len(gradients))
    parameters = {"x": initial}
    for step_index, gradient in enumerate(gradients):
        reference.param_groups[0]["lr"] = 0.1 * (1 - step_index / len(gradients))
        parameter.grad = torch.tensor(gradient)
        reference.step()
        parameters = optimizer.update_parameters(parameters, {"x": gradient})
    np.testing.assert_allclose(parameters["x"], parameter.detach().numpy(), atol=1e-5)


@pytest.mark.parametrize("is_online", [False, True], ids=["closed form", "FedAvg"])
def test_head_classifies_new_cells_and_rejects_outliers(is_online):
    rng = np.random.default_rng(0)
    clients = create_clients(generate_cells(rng, 900)[0], [100, 500], [30, 10, 20])
    metadata, arrays = (train_on_cells(clients) if is_online else train_on_cells([], clients)).get_state()
    head = SurfaceHead.from_state(metadata, arrays)
    assert "projection.basis" not in arrays
    assert min(measure_recalls(head, rng)) > 0.95
    outliers = 8 * rng.standard_normal((100, FEATURE_COUNT), np.float32)
    assert (head.classify_cells(outliers).argmax(axis=1) == len(head.objects)).all()


def test_fedavg_keeps_class_of_absent_batch():
    rng = np.random.default_rng(0)
    cells, class_indices = generate_cells(rng, 900)
    online, absent = (
        FixedCellTrainer(LabelledCells(cells.features[mask], cells.labels[mask]), 20)
        for mask in (class_indices > 0, class_indices == 0)
    )
    assert min(measure_recalls(train_on_cells([online], [absent]), rng)) > 0.95
