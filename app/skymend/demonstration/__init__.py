"""The demo: an end-to-end run on a generated town, and its report."""
