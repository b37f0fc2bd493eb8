"""The file names of the images that `skymend review` adds to a labelled directory."""

import re

REVIEWED_STEM = re.compile(r".*-review-([0-9a-f]{16})", re.DOTALL)
"""Matches the stem of such an image. Group 1 is its content key."""
