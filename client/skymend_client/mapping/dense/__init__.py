"""Dense reconstruction: from registered photos to heights and an orthophoto, one tile at a time."""
