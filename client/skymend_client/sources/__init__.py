"""The inputs of an inspection: video, photos, orthophotos and live streams. Each source yields `Frame` records."""
