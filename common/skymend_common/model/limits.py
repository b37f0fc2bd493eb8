"""The limits that training, secure aggregation and the server all enforce."""

MIN_SAMPLE_COUNT = 10
"""The minimum number of images that a drone participates with, and that a released sum covers."""
MAX_OBJECT_COUNT = 200
