from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from skymend_client.inference.leverage import LeverageEstimator
from skymend_client.training.feature_client import FeatureClient
from skymend_common.model.tensors import pack_lower_triangle
from tests.support.feature_batches import train_on_batches
from tests.support.training_protocol import generate_samples


@given(st.integers(0, 2**32), st.integers(30, 600))
def test_relative_leverage_is_one_in_distribution_and_large_outside(seed, sample_count):
    rng = np.random.default_rng(seed)
    deviations = np.r_[np.full(15, 0.25), np.full(15, 1e-3)]

    def add_constant(components):
        return np.column_stack([np.ones(len(components)), components])

    design = add_constant(rng.normal(0, deviations, (sample_count, 30)))
    gram = pack_lower_triangle(design.T @ design + 0.5 * np.eye(31))
    estimator = LeverageEstimator(
        SimpleNamespace(expansion=add_constant, readout=SimpleNamespace(regularized_gram=gram))
    )
    assert estimator.compute_relative_leverage(rng.normal(0, deviations, (500, 30))).mean() == pytest.approx(1, abs=0.3)
    assert estimator.compute_relative_leverage(rng.normal(0, 0.5, (500, 30))).mean() > 8


def test_leverage_without_gram_is_one_in_distribution_and_large_outside():
    counts = {"roof/intact": 200, "roof/damaged": 200}
    head = train_on_batches([FeatureClient(*generate_samples(counts))]).head
    estimator = LeverageEstimator(head.fbls["roof"])
    inside, outside = (
        estimator.compute_relative_leverage(head.projection.project_features(generate_samples(label_counts, 1)[0]))
        for label_counts in (counts, {"lawn": 100})
    )
    assert inside.mean() == pytest.approx(1, abs=0.1)
    assert outside.min() > 8
