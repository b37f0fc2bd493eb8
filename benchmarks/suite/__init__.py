"""The cases of `python -m benchmarks`. Each subject's module defines its inputs and lists its `CASES`."""
