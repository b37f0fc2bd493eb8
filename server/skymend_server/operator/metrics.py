"""Prometheus metrics, computed from the operator's status at each scrape. No metric names a drone."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from skymend_server.operator.status import StatusReporter

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _FleetCollector(Collector):
    reporter: StatusReporter

    def collect(self) -> Iterator[Metric]:
        snapshot = self.reporter.build_status()
        status = self.reporter.status
        grid = self.reporter.grid
        drones = GaugeMetricFamily("skymend_drones", "Drones by state.", labels=["state"])
        for state, count in ({"ready": 0} | Counter(drone.state for drone in snapshot.drones)).items():
            drones.add_metric([state], count)
        yield drones
        training = GaugeMetricFamily("skymend_training", "1 for the current training state.", labels=["state"])
        for state in ("waiting", "training", "failed"):
            training.add_metric([state], state == snapshot.training.state)
        yield training
        yield GaugeMetricFamily("skymend_round", "The round of the latest run.", snapshot.training.round)
        yield GaugeMetricFamily("skymend_model_version", "The current model version.", snapshot.current_model)
        yield GaugeMetricFamily(
            "skymend_quarantined_batches", "Batches in quarantine.", len(snapshot.quarantined_batches)
        )
        yield GaugeMetricFamily("skymend_epsilon_spent", "The privacy budget spent.", snapshot.privacy.epsilon_spent)
        yield CounterMetricFamily("skymend_sums", "Completed aggregations.", status.completed_aggregation_count)
        yield CounterMetricFamily("skymend_dropped_sums", "Aborted aggregations.", status.aborted_attempt_count)
        yield CounterMetricFamily("skymend_received_bytes", "Bytes from drones.", grid.received_bytes.total())
        yield CounterMetricFamily("skymend_sent_bytes", "Bytes to drones.", grid.sent_bytes.total())


@contextmanager
def serve_metrics(reporter: StatusReporter) -> Iterator[None]:
    """Serve metrics on `metrics_listen` during the block, if it is set. A failure to bind is only a warning."""
    with ExitStack() as exit_stack:
        if address := reporter.home.settings.metrics_listen:
            registry = CollectorRegistry()
            registry.register(_FleetCollector(reporter))
            ProcessCollector(registry=registry)
            host, _, port = address.rpartition(":")
            try:
                server, _ = start_http_server(int(port), host.strip("[]"), registry)
            except OSError as error:
                log.warning("no metrics on %s: %s: change `metrics_listen` in server.toml", address, error.strerror)
            else:
                exit_stack.callback(server.server_close)
                exit_stack.callback(server.shutdown)
        yield
