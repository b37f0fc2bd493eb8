import hashlib
import shutil
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from skymend.simulation.dealing import partition_dirichlet
from skymend_client.federation.dataset_index import DatasetIndex, write_examples
from skymend_client.imaging.images import crop_region, read_image, resize_to_tile
from skymend_client.inference.embedder import Embedder
from skymend_client.training.client import LocalClient
from skymend_client.training.dataset import Example, scan
from skymend_client.training.local_federation import LocalFederation
from skymend_common.model.backbone import load_backbone
from skymend_common.model.labels import Label
from skymend_common.model.limits import MIN_SAMPLE_COUNT
from skymend_common.model.recipe import Recipe
from skymend_common.training.schedule import train_model
from skymend_common.training.sealing import build_sealing_request, get_label_counts
from tests.support.errors import raises_error
from tests.support.labelled_scenes import write_json, write_mask_scene, write_noise_image
from tests.support.stub_backbone import build_stub_backbone
from tests.support.training_protocol import RecordingClient

INDICES = np.ones((160, 200), np.uint8)
ROOF = Label("roof")


@pytest.fixture(scope="module")
def backbone():
    return load_backbone(Recipe.preset("fast"))


@pytest.fixture
def open_counts(monkeypatch):
    """The number of times that Pillow has opened each file, by name."""
    counts = Counter()
    open_image = Image.open

    def count_and_open(path):
        counts[path.name] += 1
        return open_image(path)

    monkeypatch.setattr(Image, "open", count_and_open)
    return counts


def scan_ids(*sources):
    return set(DatasetIndex().scan_sources(sources))


def test_embedder_embeds_regions_from_one_decoding(backbone, tmp_path, monkeypatch, open_counts):
    monkeypatch.setenv("SKYMEND_CACHE", str(tmp_path / "cache"))
    image_path = write_mask_scene(tmp_path / "scenes", INDICES)
    regions = scan([tmp_path / "scenes"])
    examples = [*regions[:5], Example(tmp_path / "absent.jpg", "roof"), *regions[5:]]
    open_counts.clear()
    embedder = Embedder(backbone, 1)
    embedded, cached = embedder.embed_examples(examples), embedder.embed_examples(examples)
    assert open_counts == {"x.jpg": 1}
    tiles = [resize_to_tile(crop_region(read_image(image_path), part.region), backbone.tile_px) for part in regions]
    assert [examples[index] for index in embedded.readable_indices] == regions
    assert np.allclose(embedded.features, embedder.embed_tiles(np.stack(tiles)), atol=1e-3)
    assert np.array_equal(cached.features, embedded.features)
    assert len(set(embedded.digests)) == len(regions)


def test_client_holds_out_whole_scenes_and_measures_regions(backbone, tmp_path):
    for seed in range(2):
        write_mask_scene(tmp_path, INDICES, stem=str(seed), seed=seed)
    client = LocalClient(scan([tmp_path]), backbone, 1)
    assert sorted(Counter(client.feature_client.split_values).values()) == [20, 20]
    request = build_sealing_request(Recipe.preset("fast", transformer_images=0, surfaces={"rounds": 0}), [ROOF], 1)
    totals = LocalFederation([client]).aggregate_sums(request)
    assert get_label_counts(totals) == {ROOF: 40}
    assert np.exp(totals["tiles/class//roof"].arrays["log_side"][0] / 40) == pytest.approx(40)


def test_scene_counts_as_one_image_in_every_sum(tmp_path):
    write_mask_scene(tmp_path, INDICES)
    backbone = build_stub_backbone()
    recorder = RecordingClient(LocalClient(scan([tmp_path]), backbone, 1))
    recipe = Recipe.preset("fast", meta_rounds=1, surfaces={"rounds": 1, "scene_views": 2})
    assert train_model(LocalFederation([recorder]), backbone, recipe, ["roof"]).metrics["pictures"] == {"roof": 20}
    assert {total.sample_count for _, response in recorder.exchanges for total in response.values()} == {0, 1}
    assert not LocalFederation([recorder], MIN_SAMPLE_COUNT).aggregate_sums(build_sealing_request(recipe, [ROOF], 1))


def test_sample_id_of_whole_image_hashes_content_and_label(tmp_path):
    image_path = write_noise_image(tmp_path / "roof/intact/x.jpg")
    content = hashlib.sha256(image_path.read_bytes()).digest() + b"roof/intact"
    assert scan_ids(tmp_path) == {hashlib.sha256(content).hexdigest()[:24]}


def test_sample_ids_follow_scene_labels_but_not_paths(tmp_path, monkeypatch):
    write_mask_scene(tmp_path / "a", INDICES)
    sample_ids = scan_ids(tmp_path / "a")
    assert len(sample_ids) == 20
    assert scan_ids(shutil.copytree(tmp_path / "a", tmp_path / "b")) == sample_ids
    monkeypatch.chdir(tmp_path)
    write_examples(tmp_path / "list.json", scan(["a"]))
    monkeypatch.undo()
    assert scan_ids(tmp_path / "list.json") == sample_ids

    edited_indices = INDICES.copy()
    edited_indices[0, 0] = 0
    write_mask_scene(tmp_path / "a", edited_indices)
    write_json(tmp_path / "b/objects.json", ["roof", "street"])
    assert sample_ids.isdisjoint(scan_ids(tmp_path / "a", tmp_path / "b"))


def test_sample_ids_ignore_other_scenes_in_shared_file(tmp_path):
    for seed, name in enumerate(["a.jpg", "b.jpg"]):
        write_noise_image(tmp_path / name, seed=seed)
    write_json(tmp_path / "clicks.json", {"a.jpg": [["roof", 5, 5]], "b.jpg": [["roof", 5, 5]]})
    sample_ids = scan_ids(tmp_path)
    write_json(tmp_path / "clicks.json", {"a.jpg": [["roof", 5, 5]], "b.jpg": [["roof", 5, 10]]})
    assert len(sample_ids & scan_ids(tmp_path)) == 1


def test_repeated_scan_opens_no_image_and_warns_once(tmp_path, open_counts, caplog):
    write_mask_scene(tmp_path, INDICES)
    write_noise_image(tmp_path / "unlabelled.jpg")
    index = DatasetIndex()
    examples = index.scan_sources([tmp_path])
    open_counts.clear()
    assert index.scan_sources([tmp_path]) == examples
    assert not open_counts
    assert caplog.text.count("unlabelled.jpg") == 1


@pytest.mark.parametrize("seed", range(3))
def test_partition_deals_scenes_whole(tmp_path, seed):
    for stem in "ab":
        write_mask_scene(tmp_path, INDICES, stem=stem)
    regions = scan([tmp_path])
    examples = regions + [Example(tmp_path / f"{index}.jpg", "lawn") for index in range(25)]
    partitions = partition_dirichlet(examples, 4, 0.1, seed)
    assert Counter(example for partition in partitions for example in partition) == Counter(examples)
    assert min(map(len, partitions)) >= 10
    scene_counts = [len({example.path for example in partition if example.region}) for partition in partitions]
    assert sorted(scene_counts) == [0, 0, 1, 1]
    with raises_error("simulation_too_few_scenes", "3 drones"):
        partition_dirichlet(regions, 3, 0.1, seed)
