"""A client's responses to the steps that train the CNN baseline."""

import math
from collections import defaultdict
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from skymend_client.imaging.images import Region, read_region_tiles
from skymend_client.inference.embedder import Embedder
from skymend_client.training.feature_client import FeatureClient
from skymend_client.training.training_set import TrainingSet
from skymend_common.model.backbone import Backbone
from skymend_common.model.recipe import CnnRecipe
from skymend_common.training.cnn import ARCHITECTURE, get_flat_weights, set_flat_weights
from skymend_common.training.exchange import PartialSum, PartialSums, Request
from skymend_common.training.steps import CNN_STEPS, CnnScoreSettings, CnnTrainSettings, Step, UnknownStepError
from skymend_common.utils.errors import FleetError

_HEAD_LEARNING_RATE_FACTOR = 20
"""The last layer starts from zero, and the others from ImageNet weights."""

_MAX_CACHED_TILES = 8192
_MAX_TILE_PX = 1024


class CnnTrainer:
    def __init__(self, training_set: TrainingSet, seed: int | None = None) -> None:
        examples = self._examples = training_set.examples
        self._index = training_set.index
        self._thread_count = training_set.thread_count
        self._rng = np.random.default_rng(seed)
        self._regions_by_path: dict[Path, list[Region | None]] = defaultdict(list)
        for example in examples:
            self._regions_by_path[example.path].append(example.region)
        max_cached_files = _MAX_CACHED_TILES * len(self._regions_by_path) // max(len(examples), 1)
        self._get_tiles = lru_cache(max_cached_files)(self._read_tiles)

    def handle_request(self, request: Request) -> PartialSums:
        if request.step not in CNN_STEPS:
            raise UnknownStepError(request.step)
        if (tile_px := request.settings["tile_px"]) > _MAX_TILE_PX:
            raise FleetError(
                f"tile_px must be at most {_MAX_TILE_PX}, got {tile_px}: upgrade Skymend on this drone",
                code="cnn_tile_too_large",
            )
        return self._score_network(request) if request.step == Step.CNN_SCORE else {"all": self._train_round(request)}

    def _score_network(self, request: Request) -> PartialSums:
        """Respond as to `Step.SCORE`, with the CNN's logits instead of the frozen backbone's features."""
        settings = request.get_settings(CnnScoreSettings)
        label_count = len(settings["head"]["labels"])
        cnn = Backbone(settings["tile_px"], label_count, request.arrays["network"].tobytes(), map_network=b"")
        embedded = Embedder(cnn, self._thread_count).embed_examples(self._examples)
        index = self._index.take_rows(np.array(embedded.readable_indices, int))
        client = FeatureClient(embedded.features, index.labels, index.split_values, file_ids=index.file_ids)
        return client.handle_request(replace(request, step=Step.SCORE))

    def _train_round(self, request: Request) -> PartialSum:
        import timm
        import torch

        from skymend_client.training.mask_optimizer import HAS_NATIVE_BFLOAT16
        from skymend_common.model.backbone_export import NormalizedInput

        settings = request.get_settings(CnnTrainSettings)
        initial_weights = request.arrays["weights"]
        recipe = CnnRecipe(**settings["recipe"])
        label_indices = {label: index for index, label in enumerate(settings["labels"])}
        targets = np.array([label_indices.get(str(example.label), -1) for example in self._examples], np.int64)
        rows = self._index.select_rows(settings)
        if not len(rows):
            zeros = {"update": np.zeros_like(initial_weights), "loss": np.zeros(1), "accuracy": np.zeros(1)}
            return PartialSum(0, zeros)

        if self._thread_count:
            torch.set_num_threads(self._thread_count)
        network = timm.create_model(ARCHITECTURE, num_classes=len(label_indices))
        set_flat_weights(network, initial_weights)
        module = NormalizedInput(network).to(memory_format=torch.channels_last).train()
        learning_rate = recipe.rate * (1 + math.cos(math.pi * (settings["round"] - 1) / recipe.rounds)) / 2
        *body_parameters, head_weight, head_bias = network.parameters()
        parameter_groups: list[dict] = [
            {"params": body_parameters},
            {"params": [head_weight, head_bias], "lr": _HEAD_LEARNING_RATE_FACTOR * learning_rate},
        ]
        optimizer = torch.optim.AdamW(parameter_groups, learning_rate, fused=True)
        # The metric is balanced accuracy, so the loss is balanced over labels too.
        class_weights = torch.tensor(np.mean(settings["counts"]) / np.array(settings["counts"], np.float32)).float()
        sums = np.zeros(2)
        for _ in range(recipe.local_epochs):
            for batch_rows in np.array_split(self._rng.permutation(rows), math.ceil(len(rows) / recipe.batch)):
                tiles = np.stack([self._read_augmented_tile(row, settings["tile_px"]) for row in batch_rows])
                batch_targets = torch.from_numpy(targets[batch_rows])
                with torch.autocast("cpu", torch.bfloat16, enabled=HAS_NATIVE_BFLOAT16):
                    logits = module(torch.from_numpy(tiles))
                loss = torch.nn.functional.cross_entropy(logits.float(), batch_targets, class_weights, reduction="sum")
                optimizer.zero_grad()
                (loss / len(batch_rows)).backward()
                optimizer.step()
                sums += loss.item(), (logits.argmax(1) == batch_targets).sum().item()
        means = sums / (len(rows) * recipe.local_epochs)
        update = get_flat_weights(network) - initial_weights
        file_count = len(self._index.get_files(rows))
        return PartialSum(file_count, {"update": update, "loss": means[:1], "accuracy": means[1:]})

    def _read_tiles(self, path: Path, tile_px: int) -> dict[Region | None, np.ndarray]:
        regions = self._regions_by_path[path]
        return dict(zip(regions, read_region_tiles(path, regions, tile_px), strict=True))

    def _read_augmented_tile(self, row: int, tile_px: int) -> np.ndarray:
        """Return one of the tile's eight rotations and flips, which are equally likely in a nadir view."""
        example = self._examples[row]
        tile = np.rot90(self._get_tiles(example.path, tile_px)[example.region], int(self._rng.integers(4)))
        return np.ascontiguousarray(tile[::-1] if self._rng.integers(2) else tile)
