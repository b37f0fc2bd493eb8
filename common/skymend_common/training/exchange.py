"""The interface between training and transport: the server sends a request, and receives only the clients' sum."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar, cast

from skymend_common.model.limits import MIN_SAMPLE_COUNT
from skymend_common.model.tensors import Arrays

Settings = TypeVar("Settings")


@dataclass(frozen=True)
class Request:
    """One query to every client. It is public and self-contained: a client needs no state from earlier requests."""

    step: str
    """A `Step`, or on a client any string that the server sent."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """JSON values."""
    arrays: Arrays = field(default_factory=dict)
    """Public state. Large arrays recur unchanged between requests, so a connection sends each only once."""

    def get_settings(self, settings_type: type[Settings]) -> Settings:
        """Return `settings`, typed as the step's `settings_type` from `steps`. The values are not validated."""
        return cast(Settings, self.settings)


@dataclass(frozen=True)
class PartialSum:
    """Sums over `sample_count` image files, such as those of one class. A client that has none sends zeros."""

    sample_count: int
    """A scene counts once, however many regions or views it contributes."""
    arrays: Arrays = field(default_factory=dict)
    min_sample_count: int = MIN_SAMPLE_COUNT
    """A fleet releases the total only over at least this many files. It depends on the request alone."""


PartialSums = dict[str, PartialSum]
ServerUpdate = Callable[[int, Arrays, PartialSums], Arrays]
"""Maps the round number, the current parameters and the clients' weighted mean to the next parameters."""


class Client(Protocol):
    """The data of one drone. All clients respond to a request with the same names and array shapes."""

    def handle_request(self, request: Request) -> PartialSums: ...


class Federation(Protocol):
    """All clients, as the training code sees them."""

    def aggregate_sums(self, request: Request) -> PartialSums:
        """Sum the clients' responses. A fleet of drones withholds each sum below its `min_sample_count`."""
        ...

    def run_fedavg(
        self, request: Request, initial_parameters: Arrays, round_count: int, server_update: ServerUpdate
    ) -> Arrays:
        """Run `round_count` rounds of FedAvg from `initial_parameters`, and return the final parameters.

        Each round's request holds the current parameters among its arrays, and `settings["round"]`, from 1. A client
        responds with its mean update in each partial sum. `server_update` receives the mean over clients, weighted by
        sample count.
        """
        ...
