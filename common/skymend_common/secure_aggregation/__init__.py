"""Dropout-tolerant secure aggregation, after Bonawitz et al. 2017. This package does no I/O."""
