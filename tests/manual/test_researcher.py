"""The researcher's page, on a smaller set of the demo's files."""

import re

import numpy as np

from skymend.town import Town, write_labelled
from skymend.town.flights import write_flights
from tests.support.shell import run_page


def test_researcher_page_runs_comparisons_and_custom_strategy(tmp_path):
    town = Town.generate(7, blocks=(1, 1), solar=True)
    demo_directory = tmp_path / "demo"
    for seed, objects in enumerate([("roof", "lawn"), ("roof",), ("lawn",)]):
        write_labelled(town, demo_directory / "drones" / str(seed), 6, objects=objects, seed=seed, masks=False)
    write_labelled(town, demo_directory / "test/known", 5, objects=("roof", "lawn"), seed=5, masks=False)
    write_labelled(town, demo_directory / "lesson", 3, objects=["solar"], seed=6)
    write_labelled(town, demo_directory / "test/new", 3, objects=["solar"], seed=7)
    write_flights(demo_directory / "logs", np.array([[0, 0], [120, 0], [120, 60.0]]), (47.4, 8.5))

    output = run_page("docs/paths/researcher.md", tmp_path)

    scores = {name: float(score) for name, score in re.findall(r"^(.+): (\d\.\d{3})$", output, re.MULTILINE)}
    assert list(scores) == ["fleet", "pooled", "one drone", "pooled CNN", "ResNet-18 by FedAvgM"]
    assert min(scores["fleet"], scores["pooled"], scores["ResNet-18 by FedAvgM"]) > 0.5
    assert all(method in output for method in ("dense", "kmeans", "autoencoder"))
