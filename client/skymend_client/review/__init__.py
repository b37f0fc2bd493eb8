"""The review page: label tiles, correct an inspection and train on both. No image leaves the machine."""
