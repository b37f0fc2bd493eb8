"""Coordinate systems, rasters and storage that all mapping stages share."""
