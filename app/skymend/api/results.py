"""Read a live inspection's results from another program."""

from collections.abc import Iterator

import grpc

from skymend_common.stubs import results_pb2, results_pb2_grpc
from skymend_common.utils.errors import SkymendError

_CHANNEL_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.max_receive_message_length", 256 * 2**20),
]


def watch(address: str = "127.0.0.1:50071", wait_s: float = 60) -> Iterator[results_pb2.Update]:
    """Yield the current defects of the live inspection at `address`, then one update per analysed frame until it ends.

    It waits up to `wait_s` seconds for the inspection to start.
    """
    with grpc.insecure_channel(address, _CHANNEL_OPTIONS) as channel:
        try:
            grpc.channel_ready_future(channel).result(wait_s)
            yield from results_pb2_grpc.ResultsStub(channel).Watch(results_pb2.WatchRequest())
        except grpc.FutureTimeoutError:
            raise SkymendError(
                f"no inspection responds at {address}: start `skymend inspect` on a stream", code="results_unavailable"
            ) from None
        except grpc.RpcError as error:
            raise SkymendError(
                f"the result stream from {address} was interrupted ({error.details()}): call watch again",
                code="results_interrupted",
            ) from None
