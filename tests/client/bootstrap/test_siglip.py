import cv2
import numpy as np
import pytest
from huggingface_hub import try_to_load_from_cache

from skymend_client.bootstrap import siglip
from skymend_client.bootstrap.siglip import REPOSITORY, REVISION, Siglip, fetch_siglip
from skymend_common.utils.progress import no_op_progress
from tests.support.errors import raises_error
from tests.support.stub_siglip import TOWN_COLOURS, write_stub_siglip

PATCH_COLUMNS = np.arange(196) % 14
HALVES = np.array([PATCH_COLUMNS < 7, PATCH_COLUMNS >= 7], np.float32)


def name_halves(model, left, right, texts):
    [tokens] = model.encode_images([np.hstack([left, right])], no_op_progress)
    return [texts[index] for index in (model.embed_regions(tokens, HALVES) @ model.embed_texts(texts).T).argmax(axis=1)]


def test_embed_regions_pools_each_region_alone(tmp_path):
    model = Siglip(write_stub_siglip(tmp_path))
    halves = (np.full((224, 112, 3), TOWN_COLOURS[word], np.uint8) for word in ("water", "lawn"))
    assert name_halves(model, *halves, ["A green LAWN.", "asphalt", "water"]) == ["water", "A green LAWN."]


def test_published_weights_name_real_surfaces(real_data):
    if not isinstance(try_to_load_from_cache(REPOSITORY, "model.safetensors", revision=REVISION), str):
        pytest.skip("SigLIP is not in the cache: run `skymend bootstrap` once")
    image = cv2.imread(str(real_data / "whole-scenes/surfaces/6411.jpg"))[..., ::-1]
    halves = (
        cv2.resize(part, (112, 224), interpolation=cv2.INTER_AREA)
        for part in (image[60:500, 480:700], image[850:1290, 900:1120])
    )
    texts = [f"an aerial photo of {name}" for name in ("trees", "the roof of a house", "water")]
    assert name_halves(Siglip(fetch_siglip()), *halves, texts) == texts[:2]


@pytest.mark.parametrize("name", ["spiece.model", "model.safetensors"])
def test_siglip_rejects_truncated_file(tmp_path, name):
    path = write_stub_siglip(tmp_path) / name
    path.write_bytes(path.read_bytes()[:100])
    with raises_error("vision_language_model_corrupt", tmp_path):
        Siglip(tmp_path)


def test_fetch_siglip_offline_names_the_option(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with raises_error("vision_language_model_unavailable", siglip.REPOSITORY, "--vision-language-model"):
        fetch_siglip()
