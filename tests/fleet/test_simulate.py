import json
import shutil
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import pytest
from flwr.serverapp.strategy import FedAvgM, FedMedian
from hypothesis import given
from hypothesis import strategies as st

from skymend.api.learning import train
from skymend.api.simulation import simulate
from skymend.simulation.dealing import deal_by_class, partition_dirichlet
from skymend_client.inference.embedder import Embedder
from skymend_client.training.dataset import Example, scan
from skymend_common.model.model import Model
from skymend_common.utils.errors import InputError
from tests.support.errors import raises_error
from tests.support.fleet_checks import wait_until

EXAMPLES = [Example(Path(f"{index}.jpg"), "abc"[index % 3], index % 2 == 0) for index in range(600)]


@given(st.integers(3, 60), st.floats(0.01, 100), st.integers(0, 9))
def test_partition_is_disjoint_deterministic_and_meets_minimum(drone_count, skew, seed):
    partitions = partition_dirichlet(EXAMPLES, drone_count, skew, seed)
    assert Counter(example for partition in partitions for example in partition) == Counter(EXAMPLES)
    assert min(map(len, partitions)) >= 10
    assert partitions == partition_dirichlet(EXAMPLES, drone_count, skew, seed)


def test_partition_with_low_skew_is_non_iid():
    def compute_mean_max_count(skew):
        partitions = partition_dirichlet(EXAMPLES, 4, skew)
        label_counts = [Counter(example.label for example in partition) for partition in partitions]
        return np.mean([max(counts[example.label] for counts in label_counts) for example in EXAMPLES[:6]])

    assert compute_mean_max_count(100) < 40 < 65 < compute_mean_max_count(0.1)


def test_one_class_per_drone_matches_pooled_training(town_data, tmp_path, small_recipe):
    recipe = small_recipe.model_copy(update={"meta_rounds": 0})
    examples = scan([town_data])
    pooled = train(town_data, tmp_path / "pooled.model", recipe=recipe)
    federated = simulate([], tmp_path / "fleet.model", shares=deal_by_class(examples), recipe=recipe).model
    features = Embedder(pooled.backbone).embed_files([example.path for example in examples]).features
    actual = federated.head.predict_features(features)
    expected = pooled.head.predict_features(features)
    np.testing.assert_array_equal(actual.object, expected.object)
    np.testing.assert_allclose(actual.damage_probability, expected.damage_probability, atol=0.01)


def test_strategy_affects_only_its_stage(town_data, tmp_path, small_recipe):
    frozen = {"FBLS": FedAvgM(server_learning_rate=1e-9)}
    curves = simulate(town_data, tmp_path / "m", drones=3, recipe=small_recipe, strategy=frozen).model.metrics["curves"]
    assert len(set(curves["FBLS roof"]["loss"])) == 1 < len(set(curves["meta-learner"]["loss"]))


def test_simulate_command_prints_json_and_reports_corrupt_image(skymend, town_data, tmp_path):
    data_directory = tmp_path / "data"
    shutil.copytree(town_data / "roof", data_directory / "Roof", ignore=shutil.ignore_patterns("*.mask.png"))
    (data_directory / "Roof" / "intact" / "broken.jpg").write_bytes(b"not an image")
    process = skymend("simulate", data_directory, "--drones", 3, "--out", tmp_path / "fleet.model", "--json")
    output = json.loads(process.stdout)
    assert output["rounds"] > 10
    assert output["seconds"] > 0
    assert 1e6 < output["bytes_per_drone"] < 45e6
    assert process.stderr.count("broken.jpg") == 1
    assert Model.load(tmp_path / "fleet.model").surface_head.objects == ("roof",)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_interrupted_simulation_ends_children_and_preserves_model(town_data, tmp_path, signal_number):
    model_path = tmp_path / "fleet.model"
    model_path.write_bytes(b"the earlier model")
    command = [sys.executable, "-m", "skymend", "simulate", town_data, "--drones", "3", "--out", model_path]
    environment = {**psutil.Process().environ(), "TMPDIR": tmp_path}
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        next(line for line in process.stderr if "Sealing a batch" in line)
        children = process.children(recursive=True)
        process.send_signal(signal_number)
        assert "Traceback" not in process.stderr.read()
    assert len(children) == 4
    wait_until(lambda: not any(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in children))
    assert model_path.read_bytes() == b"the earlier model"
    assert signal_number == signal.SIGKILL or list(tmp_path.iterdir()) == [model_path]


@pytest.mark.parametrize(
    ("options", "code", "value"),
    [
        ({}, "simulation_invalid_drone_count", "got 1"),
        ({"drones": 2}, "simulation_invalid_drone_count", "got 2"),
        ({"drones": 200}, "simulation_too_few_images", "200 drones"),
        ({"drones": 4, "skew": 0}, "simulation_invalid_skew", "got 0"),
        ({"drones": 4, "strategy": FedMedian()}, "strategy_needs_individual_updates", "FedMedian"),
    ],
)
def test_simulate_rejects_invalid_options(town_data, tmp_path, options, code, value):
    with raises_error(code, value, error_type=InputError):
        simulate(town_data, tmp_path / "fleet.model", **options)
