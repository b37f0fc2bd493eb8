"""The checks behind `skymend doctor`. Each returns a one-line result, or raises an error with a hint."""
