"""The state that the FedAvg stages of one training run share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from skymend_common.model.labels import Label
from skymend_common.model.recipe import Recipe
from skymend_common.model.tensors import Arrays, as_float32
from skymend_common.training.exchange import Federation, PartialSums, Request
from skymend_common.training.steps import STAGE_NAMES, RunSettings, Step
from skymend_common.utils.progress import ProgressCallback, no_op_progress


@dataclass
class TrainingContext:
    federation: Federation
    recipe: Recipe
    label_counts: dict[Label, int]
    """The sample count of each label, over all batches."""
    progress: ProgressCallback = no_op_progress
    curves: dict[str, dict[str, list[float]]] = field(default_factory=dict)

    @property
    def objects(self) -> list[str]:
        return list(dict.fromkeys(label.object for label in self.label_counts))

    def create_rng(self, *stream_ids: int) -> np.random.Generator:
        return np.random.default_rng([self.recipe.seed, *stream_ids])

    def run_fedavg(
        self,
        request: Request,
        initial_parameters: Arrays,
        round_count: int,
        server_update: Callable[[Arrays, PartialSums], Arrays],
    ) -> Arrays:
        """Run FedAvg, reporting progress and recording any "loss" and "accuracy" of each partial sum in `curves`."""
        stage = STAGE_NAMES[request.step]

        def record_and_update(round_number: int, parameters: Arrays, means: PartialSums) -> Arrays:
            means = {name: mean for name, mean in means.items() if mean.sample_count > 0}
            for name, mean in means.items():
                for key in ("loss", "accuracy") if "loss" in mean.arrays else ():
                    curves = self.curves.setdefault(stage if name == "all" else f"{stage} {name}", {})
                    curves.setdefault(key, []).append(round(float(mean.arrays[key][0]), 5))
            self.progress(f"Training the {stage}", round_number, round_count)
            return {key: as_float32(value) for key, value in server_update(parameters, means).items()}

        if not round_count:
            return initial_parameters
        self.progress(f"Training the {stage}", 0, round_count)
        return self.federation.run_fedavg(request, initial_parameters, round_count, record_and_update)

    def build_request(self, step: Step, arrays: Arrays | None = None, **settings: Any) -> Request:
        """Return a request for `step` with `arrays`, and with the run's settings added to `settings`."""
        run_settings = RunSettings(
            labels=list(map(str, self.label_counts)), held_out=self.recipe.held_out, seed=self.recipe.seed
        )
        return Request(step, {**run_settings, **settings}, arrays or {})

    def build_batch_request(self, step: Step, arrays: Arrays, **settings: Any) -> Request:
        """Return `build_request` with placeholders for the `BatchSettings`, which `bind_batch_settings` fills in."""
        return self.build_request(step, arrays, client_count=1, transformer_budget=0, **settings)
