"""Limits on the number of clients in an aggregation. Commands import them without loading the protocol's libraries."""

MIN_COHORT_SIZE = 3
MAX_COHORT_SIZE = 250
