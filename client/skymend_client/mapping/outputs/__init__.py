"""The point cloud, mesh, camera positions and quality report of a finished map."""
