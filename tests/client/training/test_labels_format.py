"""A labelled directory that the first release's review wrote still opens. The sample is generated."""

from pathlib import Path

from skymend_client.imaging.mask_files import read_mask
from skymend_client.review.labels import LabelStore, compute_content_key, infer_tile_m
from skymend_client.training.dataset import scan

SAMPLE = Path(__file__).with_name("labels-1")


def test_format_1_labels_are_readable_and_editable():
    examples = scan([SAMPLE])
    store = LabelStore(SAMPLE)
    ratios = {str(example.label): example.mask and read_mask(example.mask).mean() for example in examples}
    assert ratios == {"other": None, "roof/damaged": 0.25, "roof/intact": None}
    assert infer_tile_m(examples) is None
    for example in examples:
        key = compute_content_key(example.path.read_bytes())
        assert store.get_label(key) == example.label
        assert store.is_editable(key)
