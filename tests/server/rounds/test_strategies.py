import numpy as np
import pytest
from flwr.serverapp import strategy as flower

from skymend_common.transport.flower import initialize_runtime
from skymend_common.utils.errors import InputError
from skymend_server.rounds.strategies import TrainResult, resolve_strategies, run_rounds
from tests.support.errors import raises_error


class FirstReplyOnly(flower.FedAvg):
    def aggregate_train(self, server_round, replies):
        return super().aggregate_train(server_round, list(replies)[:1])


def run_three_rounds(choice, update=1.0):
    """Return the parameters after three rounds from 0, where the aggregated reply always adds `update`."""
    initialize_runtime()
    strategy = resolve_strategies(choice, 4).get("FBLS")

    def run_round(round_number, parameters):
        return [TrainResult({"x": parameters["x"] + update}, 40)]

    return run_rounds(strategy, {"x": np.zeros(2, np.float32)}, 3, 4, run_round)["x"]


def test_run_rounds_applies_updates_and_resets_momentum():
    np.testing.assert_array_equal(run_three_rounds(None), np.full(2, 3, np.float32), strict=True)
    momentum = flower.FedAvgM(server_momentum=0.5)
    assert run_three_rounds(momentum)[0] == run_three_rounds({"FBLS": momentum})[0] == 1 + 1.5 + 1.75
    assert run_three_rounds({"masks": momentum})[0] == 3


@pytest.mark.parametrize("strategy_type", [flower.FedAdam, flower.FedYogi, flower.FedAdagrad])
def test_adaptive_strategy_uses_its_learning_rate(strategy_type):
    parameters = run_three_rounds(strategy_type(eta=0.01))
    assert parameters.dtype == np.float32
    assert 0 < parameters[0] < 0.1


@pytest.mark.parametrize(
    ("strategy", "code", "value"),
    [
        (flower.FedMedian(), "strategy_needs_individual_updates", "FedMedian"),
        (flower.FedTrimmedAvg(), "strategy_needs_individual_updates", "FedTrimmedAvg"),
        (flower.Krum(), "strategy_needs_individual_updates", "Krum"),
        (FirstReplyOnly(), "strategy_needs_individual_updates", "FirstReplyOnly"),
        (
            flower.DifferentialPrivacyServerSideFixedClipping(flower.FedAvg(), 1, 1, 4),
            "strategy_needs_individual_updates",
            "FixedClipping",
        ),
        (flower.Bulyan(), "strategy_parameters_mismatch", "Bulyan"),
        (flower.QFedAvg(0.1), "strategy_trial_failed", "QFedAvg"),
        (flower.FedProx(proximal_mu=1), "strategy_unsupported_config", "proximal-mu"),
        (flower.FedAvg(fraction_train=0.5), "strategy_samples_clients", "fraction_train"),
        (flower.FedAvg(min_available_nodes=5), "strategy_min_nodes_too_high", "4 drones"),
        (flower.FedAvg, "strategy_invalid_type", "FedAvg"),
        ({"fbls": flower.FedAvg()}, "strategy_unknown_stage", "meta-learner, FBLS"),
    ],
)
def test_resolve_strategies_rejects_unsupported_strategy(strategy, code, value):
    with raises_error(code, value, error_type=InputError):
        resolve_strategies(strategy, 4)


def test_run_rounds_reports_divergence():
    with raises_error("strategy_diverged", "round 1", error_type=InputError):
        run_three_rounds(None, np.inf)
