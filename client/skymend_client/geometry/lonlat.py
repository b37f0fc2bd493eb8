"""Convert shapely geometries between a local frame's metres and longitude and latitude."""

from typing import Any

import numpy as np
import shapely

from skymend_client.geometry.geodesy import LocalFrame


def to_lonlat(frame: LocalFrame, geometry: Any) -> Any:
    """Convert `geometry`, one or an array of them, from metres in `frame` to longitude and latitude."""
    return shapely.transform(geometry, lambda metres: np.column_stack(frame.to_degrees(metres)[::-1]))


def to_metres(frame: LocalFrame, geometry: Any) -> Any:
    """Convert `geometry`, one or an array of them, from longitude and latitude to metres in `frame`."""
    return shapely.transform(geometry, lambda lonlat: frame.to_metres(lonlat[:, 1], lonlat[:, 0]))
