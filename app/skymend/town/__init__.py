"""A generated town with ground-truth defects, and synthetic labelled tiles and footage of it."""

from skymend.town.footage import write_orthophoto, write_photos, write_srt, write_video
from skymend.town.survey import Camera, Pose, photograph, survey
from skymend.town.tiles import TILE_M, write_labelled
from skymend.town.town import KnownDefect, Town

__all__ = [
    "TILE_M",
    "Camera",
    "KnownDefect",
    "Pose",
    "Town",
    "photograph",
    "survey",
    "write_labelled",
    "write_orthophoto",
    "write_photos",
    "write_srt",
    "write_video",
]
