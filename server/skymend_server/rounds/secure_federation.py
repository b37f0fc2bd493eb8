"""The `Federation` that training uses on a server: secure aggregation, and a Flower strategy's rounds on top of it."""

import json
from collections import Counter
from dataclasses import replace
from functools import partial

from skymend_common.model.tensors import Arrays
from skymend_common.privacy.schedule import BUDGET_FRACTIONS
from skymend_common.training.exchange import PartialSum, PartialSums, Request, ServerUpdate
from skymend_common.training.sealing import bind_batch_settings
from skymend_common.training.steps import STAGE_NAMES
from skymend_common.transport import queries
from skymend_server.rounds.aggregation import AggregationJob, AggregationRunner
from skymend_server.rounds.strategies import Strategies, TrainResult, run_rounds
from skymend_server.state.batches import BatchRecord
from skymend_server.state.runs import RunPlan


class SecureFederation:
    """Aggregates each request over each online batch of `plan`, and adds their totals.

    Each result is journalled, so a resumed run replays it. In a private run, the drones add Gaussian noise to every
    total, scaled for the step's fraction of the run's budget.
    """

    def __init__(self, runner: AggregationRunner, plan: RunPlan, strategies: Strategies) -> None:
        self._runner = runner
        self._plan = plan
        self._strategies = strategies
        self._home = runner.cohort.home
        self._status = runner.cohort.status
        self._batches = list(map(self._home.batches.get_batch, plan.online_batch_ids))
        self._sealing_settings = {
            batch_id: self._home.batches.load_sealing_settings(batch_id) for batch_id in plan.online_batch_ids
        }
        self.round_count = 0

    def aggregate_sums(self, request: Request) -> PartialSums:
        return self._aggregate_request(request, weighted=False)

    def run_fedavg(
        self, request: Request, initial_parameters: Arrays, round_count: int, server_update: ServerUpdate
    ) -> Arrays:
        """Run the stage's strategy. Its one reply per round is `server_update` applied to the aggregated mean."""

        def run_round(round_number: int, parameters: Arrays) -> list[TrainResult]:
            settings = {**request.settings, "round": round_number}
            round_request = replace(request, settings=settings, arrays=request.arrays | parameters)
            totals = self._aggregate_request(round_request, weighted=True)
            means = {name: _compute_mean(block) for name, block in totals.items()}
            metrics = {
                f"{name} {key}": array.item()
                for name, block in means.items()
                for key, array in block.arrays.items()
                if array.size == 1
            }
            self._status.append_metrics(request.step, metrics)
            sample_count = max(1, sum(block.sample_count for block in means.values()))
            return [TrainResult(server_update(round_number, parameters, means), sample_count, metrics)]

        if not round_count:
            return initial_parameters
        strategy = self._strategies.get(STAGE_NAMES.get(request.step, request.step))
        return run_rounds(strategy, initial_parameters, round_count, len(self._plan.cohort), run_round)

    def _aggregate_request(self, request: Request, weighted: bool) -> PartialSums:
        """Return the journalled totals of `request`, or aggregate and journal them."""
        runs = self._home.runs
        query, blobs = queries.encode_query(request, self._plan.to_run_config(), weighted)
        if self._plan.noise_multiplier:
            query.noise_multiplier = self._plan.noise_multiplier / BUDGET_FRACTIONS[request.step] ** 0.5
        digest = queries.hash_query(query)
        self.round_count += 1
        self._status.round_number = self.round_count
        if (totals := runs.load_totals(digest)) is not None:
            return totals
        release_counts: Counter[int] = Counter()

        def record_release(batch_id: int) -> None:
            """Batches are disjoint, so a query costs the budget as often as any one batch releases it."""
            if query.noise_multiplier and release_counts[batch_id] == max(release_counts.values(), default=0):
                runs.record_noise(self._plan.run_id, query.noise_multiplier)
            release_counts[batch_id] += 1

        totals = {}
        for batch in self._batches:
            query.settings_json = json.dumps(dict(self._bind_request(request, batch).settings))
            job = AggregationJob(batch, query, blobs, partial(record_release, batch.batch_id))
            for name, block in self._runner.run_job(job).items():
                totals[name] = _add_sums(totals[name], block) if name in totals else block
        runs.save_totals(digest, totals)
        return totals

    def _bind_request(self, request: Request, batch: BatchRecord) -> Request:
        """Return `request` with the settings that select the same images of `batch` as its sealing did."""
        if self._plan.noise_multiplier:
            return replace(request, settings={**request.settings, "held_out": batch.held_out})
        return bind_batch_settings(request, self._sealing_settings[batch.batch_id])


def _add_sums(first: PartialSum, second: PartialSum) -> PartialSum:
    arrays = {key: array + second.arrays[key] for key, array in first.arrays.items()}
    return PartialSum(first.sample_count + second.sample_count, arrays)


def _compute_mean(block: PartialSum) -> PartialSum:
    return PartialSum(block.sample_count, {key: total / block.sample_count for key, total in block.arrays.items()})
