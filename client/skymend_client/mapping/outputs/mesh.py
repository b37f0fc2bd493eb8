"""The surface model as a textured glTF mesh."""

import io
from pathlib import Path

import numpy as np
import trimesh
from PIL import Image

from skymend_client.mapping.core.storage import Map
from skymend_common.utils.atomic import write_atomic

_MAX_VERTEX_COUNT = 250_000
_MAX_TEXTURE_SIDE_PX = 4096


def write_mesh(path: Path, site_map: Map) -> None:
    """Write the mesh in metres from the site's origin, with y up and -z north. Holes in the surface stay open."""
    surface = site_map.relief(_MAX_VERTEX_COUNT)
    grid = surface.grid
    indices = np.arange(surface.measured_heights.size).reshape(grid.shape)
    north_west = indices[:-1, :-1]
    south_west = indices[1:, :-1]
    south_east = indices[1:, 1:]
    north_east = indices[:-1, 1:]
    faces = np.stack([north_west, south_west, south_east, north_west, south_east, north_east], axis=-1).reshape(-1, 3)
    is_complete = np.isfinite(surface.measured_heights.ravel()[faces]).all(axis=1)
    vertex_indices, faces = np.unique(faces[is_complete], return_inverse=True)
    vertices = grid.to_points(surface.measured_heights).reshape(-1, 3)[vertex_indices]
    u, v = (grid.to_pixels(vertices) / (grid.columns, grid.rows)).T
    texture = io.BytesIO()
    Image.fromarray(site_map.texture(grid, _MAX_TEXTURE_SIDE_PX)[..., :3]).save(texture, "JPEG", quality=88)
    material = trimesh.visual.material.PBRMaterial(
        baseColorTexture=Image.open(texture), metallicFactor=0.0, roughnessFactor=1.0
    )
    visual = trimesh.visual.TextureVisuals(np.column_stack([u, 1 - v]), material)
    mesh = trimesh.Trimesh(vertices[:, [0, 2, 1]] * (1, 1, -1), faces.reshape(-1, 3), visual=visual, process=False)
    mesh.metadata = {"crs": site_map.site.crs, "origin_east_north": site_map.site.origin}
    write_atomic(path, trimesh.exchange.gltf.export_glb(trimesh.Scene(mesh), include_normals=False))
