"""Make a model from unlabelled footage."""
