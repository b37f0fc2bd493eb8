"""The coloured point cloud, as LAZ."""

from collections.abc import Iterable
from pathlib import Path

import laspy
import numpy as np
import pyproj

from skymend_client.mapping.core.site import Site
from skymend_common.utils.atomic import atomic_path


def write_cloud(path: Path, site: Site, batches: Iterable[tuple[np.ndarray, np.ndarray]]) -> int:
    """Write `batches` of [n, 3] positions and [n, 3] 8-bit colours, and return the total number of points."""
    header = laspy.LasHeader(point_format=7, version="1.4")
    header.offsets = np.array([*site.origin, 0.0])
    header.scales = np.full(3, 0.001)
    header.generating_software = "Skymend"
    if site.epsg:
        header.add_crs(pyproj.CRS(site.epsg))
    point_count = 0
    with atomic_path(path) as temporary_path, laspy.open(temporary_path, "w", header=header, do_compress=True) as file:
        for positions, colours in batches:
            record = laspy.ScaleAwarePointRecord.zeros(len(positions), header=header)
            record.X, record.Y, record.Z = np.round(positions.T * 1000).astype(np.int32)
            record.red, record.green, record.blue = colours.T.astype(np.uint16) * 257
            record.return_number[:] = record.number_of_returns[:] = 1
            file.write_points(record)
            point_count += len(positions)
    return point_count
