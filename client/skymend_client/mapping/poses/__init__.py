"""Structure from motion (aerial triangulation): from photos to camera poses and tie points."""
