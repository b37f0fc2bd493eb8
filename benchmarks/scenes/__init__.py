"""Benchmarks of scene analysis on whole real scenes."""
