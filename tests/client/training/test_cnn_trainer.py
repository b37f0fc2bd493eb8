import numpy as np
from PIL import Image

from skymend.api.learning import evaluate
from skymend_client.training.client import LocalClient
from skymend_client.training.dataset import scan
from skymend_client.training.local_federation import LocalFederation
from skymend_common.model.backbone import load_backbone
from skymend_common.model.limits import MIN_SAMPLE_COUNT
from skymend_common.model.recipe import CnnRecipe, Recipe
from skymend_common.training.schedule import train_model
from skymend_common.training.steps import Step
from tests.support.training_protocol import RecordingClient, assert_pinned_keys

COLORS = {"roof/intact": (150, 150, 160), "roof/damaged": (150, 70, 30), "lawn": (50, 140, 50)}


def write_dataset(directory, images_per_label, seed):
    rng = np.random.default_rng(seed)
    for label, color in COLORS.items():
        (directory / label).mkdir(parents=True)
        for index in range(images_per_label):
            pixels = np.clip(rng.normal(color, 20, (32, 32, 3)), 0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(directory / label / f"{index}.png")
    return directory


def test_federated_cnn_trains_saves_and_scores(tmp_path):
    recipe = Recipe.preset("cnn", tile_px=32, held_out=0.2, cnn=CnnRecipe(rounds=3, local_epochs=3))
    backbone = load_backbone(recipe)
    examples = scan([write_dataset(tmp_path / "train", 30, 0)])
    first, second = (LocalClient(examples[index::2], backbone, threads=1, seed=index) for index in range(2))
    recorder = RecordingClient(first)
    model = train_model(LocalFederation([recorder, second], MIN_SAMPLE_COUNT), backbone, recipe, ["lawn", "roof"])
    model.save(tmp_path / "cnn.model")

    scores = model.metrics["scores"]
    assert scores["pictures"] + sum(model.metrics["pictures"].values()) == len(examples)
    assert scores["balanced_accuracy"] > 0.9
    assert evaluate(tmp_path / "cnn.model", write_dataset(tmp_path / "test", 10, 1))["balanced_accuracy"] > 0.9
    assert assert_pinned_keys(recorder) >= {Step.CNN_TRAIN, Step.CNN_SCORE}
