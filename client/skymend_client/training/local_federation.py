"""A federation inside one process, with no transport, for single-site training and for experiments."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from skymend_common.model.tensors import Arrays
from skymend_common.training.exchange import Client, PartialSum, PartialSums, Request, ServerUpdate


@dataclass(frozen=True)
class LocalFederation:
    clients: Sequence[Client]
    min_sample_count: int = 1
    """Sums of fewer files are withheld. Above 1, so is a sum below its own `min_sample_count`, as in a fleet."""

    def aggregate_sums(self, request: Request) -> PartialSums:
        return self._sum_responses(request, weighted=False)

    def run_fedavg(
        self, request: Request, initial_parameters: Arrays, round_count: int, server_update: ServerUpdate
    ) -> Arrays:
        parameters = initial_parameters
        for round_number in range(1, round_count + 1):
            settings = {**request.settings, "round": round_number}
            round_request = replace(request, settings=settings, arrays=request.arrays | parameters)
            means = {
                name: replace(total, arrays={key: array / total.sample_count for key, array in total.arrays.items()})
                for name, total in self._sum_responses(round_request, weighted=True).items()
            }
            parameters = server_update(round_number, parameters, means)
        return parameters

    def _sum_responses(self, request: Request, weighted: bool) -> PartialSums:
        """Sum the clients' responses to `request`. If `weighted`, each is multiplied by its sample count first."""
        totals: PartialSums = {}
        for client in self.clients:
            for name, partial_sum in client.handle_request(request).items():
                total = totals.get(name, PartialSum(0))
                weight = partial_sum.sample_count if weighted else 1
                arrays = {
                    key: total.arrays.get(key, 0) + weight * np.asarray(value, np.float64)
                    for key, value in partial_sum.arrays.items()
                }
                min_count = max(partial_sum.min_sample_count, self.min_sample_count) if self.min_sample_count > 1 else 1
                totals[name] = PartialSum(total.sample_count + partial_sum.sample_count, arrays, min_count)
        return {name: total for name, total in totals.items() if total.sample_count >= total.min_sample_count}
