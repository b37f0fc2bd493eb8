"""Fixtures, generated inputs and assertions that tests and benchmarks share."""
