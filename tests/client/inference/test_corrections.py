import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from skymend_client.inference.click_correction import ClickedSurfaceHead
from skymend_client.inference.verdict_filter import VerdictFilter
from skymend_common.model.corrections import CONFIRMED, REJECTED, UNREVIEWED, Corrections, ListingSamples, SurfaceClick


def sample_cluster(index, count, rng):
    return (0.5 * np.eye(32)[index] + 0.05 * rng.standard_normal((count, 32))).astype(np.float16)


@settings(max_examples=10, deadline=None)
@given(st.integers(0, 1000))
def test_click_score_equals_refitting_without_each_click(seed):
    rng = np.random.default_rng(seed)
    clicks = [SurfaceClick("abc"[i % 3], "key", sample_cluster(rng.integers(4), 1, rng)) for i in range(9)]
    is_correct = []
    for index, click in enumerate(clicks):
        head = ClickedSurfaceHead(None, clicks[:index] + clicks[index + 1 :])
        logits = head.classify_cells(click.features.astype(np.float32))[0]
        is_correct.append([*head.objects, ""][logits.argmax()] == click.object)
    assert ClickedSurfaceHead(None, clicks).score_clicks()[1] == pytest.approx(np.mean(is_correct))


@pytest.mark.parametrize("true_verdict", [UNREVIEWED, CONFIRMED])
def test_filter_suppresses_listings_like_the_rejected_ones(true_verdict):
    rng = np.random.default_rng(0)
    descriptors = np.vstack([sample_cluster(0, 10, rng), sample_cluster(1, 30, rng)])
    verdicts = np.array([REJECTED] * 5 + [UNREVIEWED] * 5 + [true_verdict] * 30, np.int8)
    verdict_filter = VerdictFilter(ListingSamples(descriptors, verdicts))
    assert verdict_filter.find_false_listings(descriptors).tolist() == [True] * 10 + [False] * 30
    assert verdict_filter.find_false_listings(sample_cluster(0, 50, rng)).all()
    assert verdict_filter.find_false_listings(sample_cluster(1, 50, rng)).mean() <= 0.1


@pytest.mark.parametrize("count", [1, 8])
def test_filter_of_rejections_alone_keeps_other_listings(count):
    rng = np.random.default_rng(0)
    descriptors = sample_cluster(0, count, rng)
    verdict_filter = VerdictFilter(ListingSamples(descriptors, np.full(count, REJECTED, np.int8)))
    assert verdict_filter.find_false_listings(descriptors).all()
    assert not verdict_filter.find_false_listings(sample_cluster(1, 50, rng)).any()


def test_corrections_round_trip_with_stable_keys():
    features = sample_cluster(0, 2, np.random.default_rng(0))
    samples = ListingSamples(features, np.array([-1, 1], np.int8))
    metadata, content = Corrections(
        (SurfaceClick("屋顶", "ab", features),), {"a.b": samples}, ("/x",)
    ).serialize_samples()
    assert metadata == {"clicks": [["屋顶", "ab"]], "listings": ["a.b"], "inspections": ("/x",)}
    assert all(key in content for key in (b'"clicks.0"', b'"listings.0.descriptors"', b'"listings.0.verdicts"'))
    restored = Corrections.restore_samples(metadata, content)
    assert np.array_equal(restored.clicks[0].features, restored.listings["a.b"].descriptors)
