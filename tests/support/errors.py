"""Assertions on error codes, for the Python API and for commands."""

import re
from contextlib import contextmanager

import pytest

from skymend_common.utils.errors import SkymendError


@contextmanager
def raises_error(code, *values, error_type=SkymendError):
    """Assert that the block raises `error_type` with `code`, and that its message names each of `values`."""
    with pytest.raises(error_type) as raised:
        yield raised
    assert raised.value.code == code, str(raised.value)
    for value in values:
        assert str(value) in str(raised.value)


def assert_command_error(process, code, *values):
    """Assert that the completed `process` printed an `error:` line with `code` that names each of `values`."""
    match = re.search(r"^error: (.*) \[(\w+)\]$", process.stderr, re.MULTILINE)
    assert match, process.stderr
    assert match[2] == code, process.stderr
    for value in values:
        assert str(value) in match[1]
