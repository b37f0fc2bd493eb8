"""Polling and assertions for tests that run a fleet."""

import socket
import time

import numpy as np

from tests.support.stub_dataset import make_client_vector


def find_free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def wait_until(condition, timeout_s=300):
    """Poll `condition` until it returns a true value, and return that value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout_s} s"
        time.sleep(0.05)
    return value


def assert_exact_sum(result, names, size=100):
    """Assert that `result` is the exact sum of the vectors of `size` values of the stub drones `names`."""
    assert result.contributors == set(names)
    assert result.blocks["all"].sample_count == 10 * len(names)
    expected = sum(make_client_vector(name, size) for name in names)
    np.testing.assert_array_equal(result.blocks["all"].arrays["x"], expected)
