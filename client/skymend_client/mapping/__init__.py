"""Reconstruct a site in 3D from photos or video: structure from motion, dense stereo, rasters and reports."""
