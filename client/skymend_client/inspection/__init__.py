"""The inspection pipeline: from video, photos, orthophotos and streams to a repair list with one entry per defect."""
