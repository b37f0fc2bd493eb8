"""Explanations of a model's prediction for one image."""
