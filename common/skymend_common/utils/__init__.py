"""Errors, atomic file writes, caches, logging and other general-purpose code."""
