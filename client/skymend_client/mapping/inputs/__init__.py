"""The inputs of a map: photos, video, ground control points, or the output of OpenDroneMap or COLMAP."""
