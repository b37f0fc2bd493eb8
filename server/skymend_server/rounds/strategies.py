"""Flower strategies over secure aggregation. A strategy addresses every drone, and gets one reply for all of them."""

from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from typing import NamedTuple

import numpy as np

from skymend_common.model.tensors import Arrays
from skymend_common.training.steps import STAGE_NAMES
from skymend_common.transport.flower import (
    Array,
    ArrayRecord,
    FedAvg,
    Message,
    MetricRecord,
    RecordDict,
    Strategy,
    initialize_runtime,
)
from skymend_common.utils.errors import InputError
from skymend_server.transport.synchronous_grid import SynchronousGrid

Strategies = Mapping[str, Strategy]
"""Strategies by stage name. Any other stage uses `FedAvg`."""
_HINT = "use FedAvg, FedAvgM, FedAdam, FedYogi, FedAdagrad, or a subclass that needs only the weighted mean"


class TrainResult(NamedTuple):
    parameters: Arrays
    sample_count: int
    metrics: Mapping[str, float] = {}


RoundFunction = Callable[[int, Arrays], list[TrainResult]]
"""Maps the round number and the current parameters to the round's replies."""


def resolve_strategies(choice: Strategy | Strategies | None, client_count: int) -> Strategies:
    """Return `choice` by stage name, where a single strategy applies to every stage.

    Reject a strategy that secure aggregation over `client_count` drones cannot support.
    """
    if choice is None:
        return {}
    strategies = dict(choice) if isinstance(choice, Mapping) else dict.fromkeys(STAGE_NAMES.values(), choice)
    for stage, strategy in strategies.items():
        if stage not in STAGE_NAMES.values():
            raise InputError(
                f"stage must be one of {', '.join(STAGE_NAMES.values())}, got {stage!r}", code="strategy_unknown_stage"
            )
        if not isinstance(strategy, Strategy):
            raise InputError(
                f"strategy must be an instance of a class from flwr.serverapp.strategy, got {strategy!r}",
                code="strategy_invalid_type",
            )
    initialize_runtime()
    for strategy in {id(instance): instance for instance in strategies.values()}.values():
        _check_strategy(strategy, client_count)
    return strategies


def run_rounds(
    strategy: Strategy | None, initial_parameters: Arrays, round_count: int, client_count: int, run_round: RoundFunction
) -> Arrays:
    """Return the parameters after `round_count` rounds. It runs a copy of `strategy`, so no momentum carries over."""
    grid = _AggregatingGrid(type(strategy).__name__, initial_parameters, client_count, run_round)
    result = deepcopy(strategy or FedAvg()).start(grid, _to_array_record(initial_parameters), num_rounds=round_count)
    return grid.extract_parameters(result.arrays)


def _check_strategy(strategy: Strategy, client_count: int) -> None:
    """Check on synthetic updates that `strategy` gives the same result from all replies as from their weighted mean."""
    name = type(strategy).__name__
    min_node_count = max(getattr(strategy, f"min_{role}_nodes", 0) for role in ("available", "train", "evaluate"))
    if min_node_count > client_count:
        raise InputError(
            f"{name} would wait for {min_node_count} nodes, but the fleet has {client_count} drones: "
            "lower its min_*_nodes",
            code="strategy_min_nodes_too_high",
        )
    updates = np.random.default_rng(0).standard_normal((client_count, 8))
    sample_counts = 10 * np.arange(1, client_count + 1)
    individual = list(zip(updates, sample_counts.tolist(), strict=True))
    aggregated = [(np.average(updates, axis=0, weights=sample_counts), int(sample_counts.sum()))]

    def run_trial(replies: list[tuple[np.ndarray, int]]) -> np.ndarray:
        def run_round(round_number: int, parameters: Arrays) -> list[TrainResult]:
            return [TrainResult({"x": parameters["x"] + update}, count, {"loss": 1.0}) for update, count in replies]

        return run_rounds(strategy, {"x": np.ones(8)}, 2, client_count, run_round)["x"]

    try:
        is_equivalent = np.allclose(run_trial(individual), run_trial(aggregated))
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{name} failed a trial round with one reply for the fleet ({error}): {_HINT}", code="strategy_trial_failed"
        ) from error
    if not is_equivalent:
        raise InputError(
            f"{name} needs individual drones' updates, which secure aggregation never reveals: {_HINT}",
            code="strategy_needs_individual_updates",
        )


class _AggregatingGrid(SynchronousGrid):
    """Presents `client_count` nodes to a strategy, and answers each round with the results of `run_round`."""

    def __init__(
        self, strategy_name: str, initial_parameters: Arrays, client_count: int, run_round: RoundFunction
    ) -> None:
        self._strategy_name = strategy_name
        self._initial_parameters = initial_parameters
        self._client_count = client_count
        self._run_round = run_round
        self._round_number = 0

    def get_node_ids(self) -> list[int]:
        return list(range(1, self._client_count + 1))

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        """Reply only to training `messages`. The training schedule requests scores by secure aggregation itself."""
        requests = [message for message in messages if message.metadata.message_type.startswith("train")]
        if not requests:
            return []
        parameters = self.extract_parameters(self._get_broadcast_arrays(requests))
        self._round_number += 1
        results = self._run_round(self._round_number, parameters)
        return [
            Message(
                RecordDict(
                    {
                        "arrays": _to_array_record(result.parameters),
                        "metrics": MetricRecord({"num-examples": result.sample_count, **result.metrics}),
                    }
                ),
                reply_to=request,
            )
            for result, request in zip(results, requests, strict=False)
        ]

    def extract_parameters(self, record: ArrayRecord) -> Arrays:
        """Return `record` with the dtypes of the initial parameters, after checking its shapes and values."""
        arrays = {name: array.numpy() for name, array in record.items()}
        if _get_shapes(arrays) != _get_shapes(self._initial_parameters):
            raise InputError(
                f"{self._strategy_name} did not return the parameters from one reply for the fleet: {_HINT}",
                code="strategy_parameters_mismatch",
            )
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise InputError(
                f"the parameters diverged in round {self._round_number}: lower the learning rate",
                code="strategy_diverged",
            )
        return {name: arrays[name].astype(array.dtype, copy=False) for name, array in self._initial_parameters.items()}

    def _get_broadcast_arrays(self, requests: list[Message]) -> ArrayRecord:
        """Return the arrays of `requests`, which must be the same for every node and carry no custom config."""
        content = requests[0].content
        if len(requests) < self._client_count:
            raise InputError(
                f"{self._strategy_name} samples drones, and totals over different drones would expose them: "
                "set fraction_train to 1",
                code="strategy_samples_clients",
            )
        if any(request.content is not content and request.content != content for request in requests):
            raise InputError(
                f"{self._strategy_name} sends drones different messages, but an aggregation has one query: {_HINT}",
                code="strategy_per_client_messages",
            )
        if config_keys := {key for record in content.config_records.values() for key in record} - {"server-round"}:
            raise InputError(
                f"{self._strategy_name} sets {min(config_keys)}, which drones do not support: {_HINT}",
                code="strategy_unsupported_config",
            )
        return next(iter(content.array_records.values()), ArrayRecord())


def _get_shapes(arrays: Arrays) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in arrays.items()}


def _to_array_record(arrays: Arrays) -> ArrayRecord:
    return ArrayRecord({name: Array(np.asarray(array)) for name, array in arrays.items()})
