"""The request that seals a batch. It depends on no earlier total, and its totals alone give a model."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from skymend_common.model.labels import Label
from skymend_common.model.recipe import Recipe
from skymend_common.training.exchange import PartialSums, Request
from skymend_common.training.moments import Space, get_label_order, select_sums
from skymend_common.training.steps import SealSettings, Step

_BATCH_SETTING_KEYS = ("held_out", "client_count", "transformer_budget")


def build_sealing_request(recipe: Recipe, labels: Sequence[Label], client_count: int) -> Request:
    """Return the request for the totals of a batch of `client_count` drones, over their images of `labels`."""
    settings = SealSettings(
        labels=list(map(str, labels)),
        held_out=recipe.held_out,
        seed=recipe.seed,
        client_count=client_count,
        transformer_budget=math.ceil(recipe.transformer_images * len(labels) / client_count),
        recipe=recipe.surfaces.model_dump(exclude={"backbone"}),
        block_size=0 if recipe.cnn else recipe.components,
    )
    return Request(Step.SEAL, settings)


def get_sealing_key(recipe: Recipe) -> dict[str, Any]:
    """Return the settings of `recipe` that all batches of one model must have been sealed with, besides a backbone."""
    return {
        "block_size": 0 if recipe.cnn else recipe.components,
        "has_transformer": recipe.transformer_images > 0,
        "has_cells": recipe.surfaces.rounds > 0,
    }


def bind_batch_settings(request: Request, sealing_settings: Mapping[str, Any]) -> Request:
    """Return `request` for the batch that was sealed with `sealing_settings`, so that it covers the same samples."""
    bound = {key: sealing_settings[key] for key in _BATCH_SETTING_KEYS if key in request.settings}
    return replace(request, settings={**request.settings, **bound})


def get_label_counts(totals: PartialSums) -> dict[Label, int]:
    """Return the training sample count of each label in the batch `totals`. Each region of a scene is one sample."""
    return sum_label_counts([totals])


def sum_label_counts(batches: Iterable[PartialSums]) -> dict[Label, int]:
    """Return `get_label_counts` summed over the totals of `batches`."""
    counts: Counter[str] = Counter()
    for totals in batches:
        for (_, name), total in select_sums(totals, Space.TILES, "class").items():
            counts[name] += round(float(total.arrays["count"][0]))
    return {Label.parse(name): counts[name] for name in sorted(counts, key=get_label_order) if counts[name] > 0}
