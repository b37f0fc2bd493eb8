"""Differential privacy: the sensitivity bound, the noise that is actually added, the accounting, and the utility."""

from copy import deepcopy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chi2, norm

from skymend.api.drone import Drone
from skymend.api.learning import evaluate
from skymend.simulation.dealing import partition_dirichlet
from skymend.simulation.loopback import LoopbackFleet
from skymend.town import Town, write_labelled
from skymend_client.training.client import LocalClient
from skymend_client.training.dataset import scan
from skymend_common.model.backbone import load_backbone
from skymend_common.model.limits import MIN_SAMPLE_COUNT
from skymend_common.model.model import Model
from skymend_common.model.recipe import Recipe
from skymend_common.privacy.accounting import compute_epsilon
from skymend_common.privacy.statistics import compute_bounded_sums
from skymend_common.training.exchange import Request
from skymend_common.training.steps import Step
from skymend_common.transport.queries import decode_query
from skymend_common.utils.errors import FleetError
from skymend_server.operator.client import Operator
from skymend_server.rounds.aggregation import AggregationRunner
from skymend_server.rounds.status import WaitingError
from tests.support.errors import raises_error
from tests.support.stub_dataset import make_client_vector

EPSILON = 8
DELTA = 1e-5
BOUNDED_STEPS = [
    Step.PRIVATE_LABEL_COUNTS,
    Step.PRIVATE_CENTER,
    Step.PRIVATE_SCALE,
    Step.PRIVATE_PROTOTYPES,
    Step.PRIVATE_GRADIENT,
]
ARRAY_SHAPES = {
    "mean": 6,
    "gain": 6,
    "prototypes": (3, 6),
    "judges": (2, 7),
    "siblings": (3, 3),
    "signs": (3, 2),
    "weights": 3,
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("step", BOUNDED_STEPS)
@given(seed=st.integers(0, 10**6), scale=st.sampled_from([1e-9, 0.1, 1, 1e4, 1e30]))
def test_bounded_sums_have_unit_sensitivity(step, seed, scale):
    rng = np.random.default_rng(seed)
    arrays = {name: rng.choice([1, scale]) * rng.standard_normal(shape) for name, shape in ARRAY_SHAPES.items()}
    request = Request(step, {"labels": list("abc")}, arrays)
    features = rng.standard_normal((5, 6))
    labels = rng.integers(3, size=5)
    sums = compute_bounded_sums(request, features, labels)
    neighbour_sums = compute_bounded_sums(request, features[1:], labels[1:])
    assert sum(np.sum((sums[key] - neighbour_sums[key]) ** 2) for key in sums) <= 1 + 1e-9


def test_bounded_sums_reject_unbounded_step():
    request = Request(Step.SEAL, {"labels": ["a"]}, {"mean": np.zeros(2), "gain": np.ones(2)})
    with raises_error("privacy_step_unbounded", error_type=FleetError):
        compute_bounded_sums(request, np.ones((1, 2)), np.zeros(1, int))


def test_noise_is_complete_and_owner_budget_is_enforced(make_fleet):
    fleet = make_fleet(3)
    fleet.drones["d000"].update_settings(epsilon_budget=2.5)
    totals = fleet.aggregate_vectors(20_000, noise_multiplier=2).blocks["all"].arrays["x"]
    noise = totals - sum(make_client_vector(name, 20_000) for name in fleet.names)
    assert noise.std() == pytest.approx(2, rel=0.04)
    assert np.mean(np.abs(noise) < 2) == pytest.approx(0.683, abs=0.02)
    with raises_error("batch_not_whole", "d000: its owner's privacy budget of 2.5 is spent", error_type=WaitingError):
        fleet.aggregate_vectors(10, noise_multiplier=2)
    fleet.cohort.exclusion_reasons = {}
    with raises_error("batch_not_whole", "admitted labels", error_type=WaitingError):
        fleet.aggregate_vectors(10)


def test_drone_with_budget_joins_no_exact_batch(make_fleet):
    fleet = make_fleet()
    fleet.drones["d000"].update_settings(epsilon_budget=8)
    assert fleet.aggregate_vectors(10).contributors == set(fleet.names[1:])
    assert "requires differential privacy" in fleet.cohort.exclusion_reasons["d000"]
    fleet.drones["d001"].update_settings(epsilon_budget=8)
    with raises_error("batch_not_whole", "d001: its owner requires differential privacy", error_type=WaitingError):
        fleet.aggregate_vectors(10)


def measure_noise(request, is_weighted, totals, feature_client):
    """Return `totals` minus the noiseless response to `request` on the pooled images of `feature_client`."""
    index_by_label = {label: index for index, label in enumerate(request.settings["labels"])}
    labels = np.array([index_by_label.get(str(label), -1) for label in feature_client.labels])
    is_training = (labels >= 0) & (feature_client.split_values >= request.settings["held_out"])
    expected = compute_bounded_sums(request, feature_client.features[is_training], labels[is_training])
    weight = MIN_SAMPLE_COUNT if is_weighted else 1  # A private response declares this constant as its sample count.
    return np.concatenate([np.ravel(totals[key] / weight - expected[key]) for key in expected])


def compute_exact_delta(noise_multipliers, epsilon):
    """Return delta at `epsilon` for composed Gaussian mechanisms, in closed form and independent of the accountant."""
    mu = np.linalg.norm(1 / np.array(noise_multipliers))
    return norm.cdf(mu / 2 - epsilon / mu) - np.exp(epsilon) * norm.cdf(-mu / 2 - epsilon / mu)


def test_private_run_adds_calibrated_noise_and_generalizes(town_data, tmp_path, monkeypatch):
    for seed in (3, 4, 5):  # `town_data`, the test set, is generated from other towns.
        write_labelled(Town.generate(seed), tmp_path / "data", per_class=60, seed=seed)
    examples = scan([tmp_path / "data"])
    recipe = Recipe.preset("fast", held_out=0.15)
    releases = []
    run_job = AggregationRunner.run_job

    def record_release(runner, job):
        totals = run_job(runner, job)
        releases.append((job, deepcopy(totals["all"].arrays)))
        return totals

    monkeypatch.setattr(AggregationRunner, "run_job", record_release)
    partitions = partition_dirichlet(examples, drone_count=4, skew=1)
    with LoopbackFleet(tmp_path, partitions, recipe, epsilon_per_run=EPSILON, epsilon_budget=10) as fleet:
        fleet.server.run_training()
        home = fleet.server.home
        reported_epsilon = Operator(home.directory).status()["privacy"]["epsilon_spent"]
        with raises_error("privacy_budget_exceeded", "epsilon_budget of 10", error_type=WaitingError):
            fleet.server.run_training()

    # Every upload is accounted for, and the declared noise gives the requested epsilon without much slack.
    messages = Drone(tmp_path / "drones" / "drone-1").sent(every_message=True)
    accounted = home.runs.count_noise_multipliers()
    upload_steps = [message["step"] for message in messages if message["kind"] == "upload"]
    assert (upload_steps[0], home.batches.load_totals(1)) == (Step.SEAL, None)
    assert len(upload_steps[1:]) == sum(accounted.values()) == len(releases)
    assert 0.85 * EPSILON < reported_epsilon == compute_epsilon(accounted, DELTA) <= EPSILON
    multipliers = [job.query.noise_multiplier for job, _ in releases]
    assert compute_exact_delta(multipliers, EPSILON) <= DELTA < compute_exact_delta(multipliers, 0.85 * EPSILON)

    # Each total has the declared noise. Three drones, the threshold, supply all of it, and four take part.
    feature_client = LocalClient(examples, load_backbone(recipe)).feature_client
    checked_steps = set()
    for job, totals in releases:
        if job.query.step == Step.SCORE:
            counts = np.concatenate([totals["correct"], totals["wrong"]])
            assert not np.allclose(counts, np.round(counts), atol=0.1)
        else:
            noise = measure_noise(decode_query(job.query, job.blobs), job.query.weighted, totals, feature_client)
            expected_variance = job.query.noise_multiplier**2 * 4 / 3
            lower, upper = chi2.interval(1 - 1e-7, noise.size)
            assert lower < np.sum(noise**2) / expected_variance < upper, job.query.step
        checked_steps.add(job.query.step)
    assert checked_steps == {*BOUNDED_STEPS, Step.SCORE}

    model = Model.load(home.registry.get_model_path(1))
    assert (model.surface_head, model.image_sides_px) == (None, {})

    # The noise cannot be seeded, so the bound leaves a margin. Chance level over the seven labels is 0.14.
    assert evaluate(home.registry.get_model_path(1), town_data)["balanced_accuracy"] > 0.8
