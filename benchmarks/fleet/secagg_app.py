"""Flower's SecAgg+ on vectors of the stub clients' size, as the peer of Skymend's secure aggregation."""

import json
import time
from pathlib import Path
from typing import Any

import numpy as np

from skymend_common.transport.flower import ClientApp, Context, Grid, ServerApp  # isort: split

from flwr.client import Client, NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow

DRONE_COUNT = 4
VALUE_COUNT = 250_000


class _Client(NumPyClient):
    def fit(self, parameters: Any, config: Any) -> tuple[list[np.ndarray], int, dict[str, Any]]:
        return [np.full(VALUE_COUNT, 0.5, np.float32)], 10, {}


def create_client(context: Context) -> Client:
    return _Client().to_client()


client_app = ClientApp(create_client, mods=[secaggplus_mod])
server_app = ServerApp()


@server_app.main()
def main(grid: Grid, context: Context) -> None:
    """Write each round's seconds to the file `out`. As in Skymend's round, no large array is sent to the clients."""
    workflow = SecAggPlusWorkflow(num_shares=DRONE_COUNT, reconstruction_threshold=3)
    seconds = []

    def time_round(grid: Grid, context: Context) -> None:
        context.state.array_records["parameters"].pop("0", None)
        start_time = time.perf_counter()
        workflow(grid, context)
        seconds.append(time.perf_counter() - start_time)
        assert np.allclose(context.state.array_records["parameters"].to_numpy_ndarrays()[0], 0.5, atol=1e-3)

    strategy = FedAvg(
        fraction_evaluate=0,
        min_fit_clients=DRONE_COUNT,
        min_available_clients=DRONE_COUNT,
        initial_parameters=ndarrays_to_parameters([np.zeros(1)]),
    )
    legacy_context = LegacyContext(context, ServerConfig(num_rounds=int(context.run_config["rounds"])), strategy)
    DefaultWorkflow(fit_workflow=time_round)(grid, legacy_context)
    Path(str(context.run_config["out"])).write_text(json.dumps(seconds))
