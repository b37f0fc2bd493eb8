"""A memory limit for the child processes of tests."""

import resource


def limit_memory(max_bytes=2**30):
    """Limit the calling process's data segment to `max_bytes`. Pass it as `preexec_fn`, or call it in the child."""
    resource.setrlimit(resource.RLIMIT_DATA, (max_bytes, max_bytes))
