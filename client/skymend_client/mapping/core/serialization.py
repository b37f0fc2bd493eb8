"""The stored keys of camera intrinsics and sites, which are independent of the Python field names."""

from typing import Annotated, Any

from pydantic import BaseModel, PlainSerializer, PlainValidator

from skymend_client.geometry.intrinsics import CameraIntrinsics
from skymend_client.mapping.core.site import Site


class _IntrinsicsSchema(BaseModel):
    name: str
    size: tuple[int, int]
    focal_px: float
    centre_px: tuple[float, float]
    distortion: tuple[float, ...] = (0.0, 0.0, 0.0, 0.0, 0.0)


class _SiteSchema(BaseModel):
    epsg: int | None = None
    origin: tuple[float, float] = (0.0, 0.0)


def serialize_intrinsics(intrinsics: CameraIntrinsics) -> dict[str, Any]:
    """Return the fields of `intrinsics` under the keys of `map.json` and of the workspace."""
    return {
        "name": intrinsics.name,
        "size": intrinsics.size,
        "focal_px": intrinsics.focal_px,
        "centre_px": intrinsics.centre_px,
        "distortion": intrinsics.distortion,
    }


def parse_intrinsics(value: object) -> CameraIntrinsics:
    """Invert `serialize_intrinsics`. Raise `ValueError` if `value` does not match the schema."""
    if isinstance(value, CameraIntrinsics):
        return value
    stored = _IntrinsicsSchema.model_validate(value)
    return CameraIntrinsics(stored.name, stored.size, stored.focal_px, stored.centre_px, stored.distortion)


def _parse_site(value: object) -> Site:
    if isinstance(value, Site):
        return value
    stored = _SiteSchema.model_validate(value)
    return Site(stored.epsg, stored.origin)


StoredIntrinsics = Annotated[
    CameraIntrinsics,
    PlainValidator(parse_intrinsics),
    PlainSerializer(lambda intrinsics: _IntrinsicsSchema(**serialize_intrinsics(intrinsics)), _IntrinsicsSchema),
]
StoredSite = Annotated[
    Site,
    PlainValidator(_parse_site),
    PlainSerializer(lambda site: _SiteSchema(epsg=site.epsg, origin=site.origin), _SiteSchema),
]
