import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from skymend_client.review.suggestions import find_similar, project_features, select_coreset, suggest_group
from skymend_common.model.labels import Label


def make_clusters(count, cluster_size=30):
    rng = np.random.default_rng(0)
    cluster_ids = np.repeat(np.arange(count), cluster_size)
    return project_features(
        rng.normal(size=(count, 40))[cluster_ids] + 0.3 * rng.normal(size=(len(cluster_ids), 40))
    ), cluster_ids


def test_suggest_group_is_pure_and_visits_every_cluster():
    embeddings, cluster_ids = make_clusters(5)
    labels = [None] * len(cluster_ids)
    visited = []
    for _ in range(5):
        group = suggest_group(embeddings, labels, np.zeros(len(cluster_ids), bool), 12)
        assert len(group) == 12
        [cluster] = set(cluster_ids[group])
        visited.append(cluster)
        for index in group:
            labels[index] = Label(str(cluster))
    assert sorted(visited) == [0, 1, 2, 3, 4]


def test_single_suggestion_lies_on_decision_boundary():
    angle = np.linspace(0, 2, 200)
    embeddings = np.column_stack([np.cos(angle), np.sin(angle)]).astype(np.float32)
    labels = [Label("roof", index > 99) if index < 20 or index >= 180 else None for index in range(200)]
    assert suggest_group(embeddings, labels, np.zeros(200, bool), 1)[0] == pytest.approx(100, abs=15)


def test_select_coreset_is_diverse_and_prefers_uncertainty():
    embeddings, cluster_ids = make_clusters(4)
    indices = np.arange(len(cluster_ids))
    order = cluster_ids[select_coreset(embeddings, np.where(cluster_ids == 2, 1, 0.8), indices, indices[:0], 4)]
    assert order[0] == 2
    assert sorted(order) == [0, 1, 2, 3]


@given(
    st.lists(st.sampled_from([None, None, "skipped", "roof", "road/intact", "road/damaged"]), min_size=1, max_size=30),
    st.booleans(),
)
def test_suggest_group_returns_unlabelled_rows_and_skipped_last(states, is_identical):
    embeddings = project_features(np.random.default_rng(0).normal(size=(len(states), 8)) * (not is_identical))
    labels = [None if state in (None, "skipped") else Label.parse(state) for state in states]
    group = suggest_group(embeddings, labels, np.array([state == "skipped" for state in states]), 5)
    expected_state = None if None in states else "skipped"
    assert np.isfinite(embeddings).all()
    assert len(set(group)) == len(group) <= 5
    assert {states[index] for index in group} == {expected_state} & set(states)


@pytest.mark.parametrize("negative_count", [0, 20])
def test_find_similar_retrieves_rare_class_from_one_label(negative_count):
    embeddings, cluster_ids = make_clusters(5)
    labels = [Label("road", False) if index < negative_count else None for index in range(len(cluster_ids))]
    labels[-1] = Label("road", True)
    assert (
        cluster_ids[find_similar(embeddings, labels, labels[-1], np.zeros(len(cluster_ids), bool), 12)].tolist()
        == [4] * 12
    )
