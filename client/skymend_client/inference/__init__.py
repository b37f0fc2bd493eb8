"""Inference without torch: from pixels to objects, damage predictions and masks."""
