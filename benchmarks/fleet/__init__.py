"""Fleet benchmarks: traffic, memory, secure aggregation and network faults."""
