"""The stored record of an inspection.

Each outline lies on one of two planes. Where `located` is true, it is the ground plane, in metres east and north of
`Inspection.origin`. Otherwise it is the mosaic plane, in pixels of the mutually registered frames, with y down.

Each field's alias is its key in inspection.json and review.jsonl. The field names are part of the public API.
"""

from datetime import datetime
from typing import Annotated, Any, Literal, Self, get_args

import shapely
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    PositiveInt,
    StringConstraints,
    model_validator,
)

from skymend_client.geometry.geodesy import LocalFrame
from skymend_client.imaging.file_names import MEDIA_DIRECTORY_PATTERN

FORMAT_VERSION = 1


def _parse_outline(value: object) -> shapely.Geometry:
    if isinstance(value, shapely.Geometry):
        return value
    if not isinstance(value, str) or not 0 < (outline := shapely.from_wkb(value)).area < 1e18:
        raise ValueError("outline must be hexadecimal WKB with a positive, finite area")
    return outline


def _parse_line(value: object) -> shapely.Geometry:
    if isinstance(value, shapely.Geometry):
        return value
    if not isinstance(value, str) or not 0 < (line := shapely.from_wkb(value)).length < 1e18 or line.area:
        raise ValueError("a centre line must be hexadecimal WKB of lines with a positive, finite length")
    return line


Line = Annotated[Any, PlainValidator(_parse_line), PlainSerializer(lambda line: line.wkb_hex, when_used="json")]
Outline = Annotated[
    Any,
    PlainValidator(_parse_outline),
    PlainSerializer(lambda outline: outline.wkb_hex, when_used="json"),
]
MediaPath = Annotated[str, StringConstraints(pattern=rf"^{MEDIA_DIRECTORY_PATTERN}/[\w-][\w.-]*$")]
"""A path relative to the inspection directory. The pattern prevents it from leaving that directory."""
ReviewStatus = Literal["unreviewed", "confirmed", "rejected", "added"]
Severity = Literal["low", "moderate", "high"]
SEVERITIES: tuple[Severity, ...] = get_args(Severity)
"""In increasing order."""
AssetKind = Literal["building", "road section", "lawn"]
PriceUnit = Literal["m", "m2", "each"]


class FrozenRecord(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class ImageRecord(FrozenRecord):
    """An unannotated JPEG, with its position on the plane."""

    path: MediaPath = Field(alias="path")
    size: tuple[PositiveInt, PositiveInt] = Field(alias="size")
    """Width and height in pixels."""
    to_plane: tuple[float, ...] = Field(alias="to_plane", min_length=9, max_length=9)
    """The homography from the image's pixels to the plane, in row-major order."""
    located: bool = Field(alias="located")
    """Whether the plane is the ground plane."""
    frame: str = Field(alias="frame")
    """The name of the source photo, orthophoto window or video frame."""
    time_s: float | None = Field(default=None, alias="time_s")
    box_px: tuple[int, int, int, int] = Field(alias="box_px")
    """The crop within the source frame: left, top, right, bottom."""
    tile_px: float = Field(alias="tile_px")
    """The side of one tile in this image."""
    uncertainty_m: float | None = Field(default=None, alias="uncertainty_m")

    @model_validator(mode="after")
    def _check_invertible(self) -> Self:
        a, b, c, d, e, f, g, h, i = self.to_plane
        determinant = a * (e * i - f * h) - b * (d * i - f * g) + c * (d * h - e * g)
        if not 0 < abs(determinant) < 1e18 or not i:
            raise ValueError(f"to_plane must be an invertible homography, got {self.to_plane}")
        return self


class Measurement(FrozenRecord):
    """What a defect's outline and thumbnail show, in plane units. Angles turn from the x axis towards the y axis."""

    mask: MediaPath = Field(alias="mask")
    object: str = Field(alias="object")
    """The defect's `mask` and `object` when it was measured. It is measured again if either has changed."""
    pattern: Literal["line", "network", "hole", "patch", "collapse", "area"] = Field(alias="pattern")
    centre_line: Line | None = Field(default=None, alias="centre_line")
    """The medial axis of a "line" or a "network"."""
    width: float | None = Field(default=None, alias="width", gt=0)
    """A crack's mean width, or None if the image does not resolve it."""
    min_width: float = Field(default=0.0, alias="min_width", ge=0)
    """A lower bound of the mean width, from the light that the crack absorbs."""
    affected_area: float | None = Field(default=None, alias="affected_area", ge=0)
    """The area to repair, where it is not the outline's: a network's envelope, or the damaged part of a whole roof."""
    branch_fraction: float = Field(default=0.0, alias="branch_fraction")
    """The fraction of the centre line that is random cracking beside the main crack."""
    loop_count: int = Field(default=0, alias="loop_count")
    """The number of pieces of pavement that the cracks enclose."""
    direction_deg: float | None = Field(default=None, alias="direction_deg")
    road_direction_deg: float | None = Field(default=None, alias="road_direction_deg")

    @model_validator(mode="after")
    def _check_centre_line(self) -> Self:
        if self.pattern in ("line", "network") and self.centre_line is None:
            raise ValueError(f"a {self.pattern} must have a centre_line")
        return self


class Defect(FrozenRecord):
    """One entry of the repair list. The fields from `measurement` on are derived, and follow every review edit."""

    id: Annotated[str, StringConstraints(pattern=r"^[\w-]+$")] = Field(alias="id")
    object: str = Field(alias="object")
    grade: int = Field(alias="grade", ge=1, le=4)
    damage_ratio: float = Field(alias="damage_ratio")
    """The damaged fraction of a tile centred on the defect."""
    confidence: float | None = Field(alias="confidence")
    """The mean probability of damage over its detections, or None if it was added in review."""
    outline: Outline = Field(alias="outline")
    """A shapely geometry, in metres on the ground if `located`, else in mosaic pixels."""
    picture: ImageRecord = Field(alias="picture")
    """The thumbnail."""
    mask: MediaPath = Field(alias="mask")
    """A PNG of the thumbnail's size, which is non-zero on the defect."""
    outlined: bool = Field(default=True, alias="outlined")
    """False if a tile was classified as damaged but its mask is empty. `outline` is then the tile's."""
    sightings: int = Field(default=1, alias="sightings")
    """The number of analysed frames in which it was detected."""
    uncertainty_m: float | None = Field(default=None, alias="uncertainty_m")
    """One standard error of the position."""
    height_m: float | None = Field(default=None, alias="height_m")
    """The height above the assumed ground level, where parallax or a surface model gave it."""
    slope_factor: float = Field(default=1.0, alias="slope_factor")
    """The surface area divided by the plan area of `outline`. It is 1 without a surface model."""
    review: ReviewStatus = Field(default="unreviewed", alias="review")
    mask_reviewed: bool = Field(default=False, alias="mask_reviewed")
    grade_reviewed: bool = Field(default=False, alias="grade_reviewed")
    """Whether a user set `grade`, which a mask edit then keeps."""
    label_key: str | None = Field(default=None, alias="label_key")
    """The content key of the label image that review stored for it."""
    suspected: bool = Field(default=False, alias="suspected")
    """Whether it is only an anomaly, which a model found without labels of this object's damage."""
    whole_building: bool = Field(default=False, alias="whole_building")
    """Whether the model outlined the damaged building, and not the damage on it."""
    learned_type: str | None = Field(default=None, alias="learned_type")
    """The type that the model learned from labels. It overrides the one that the shape gives."""
    reviewed_type: str | None = Field(default=None, alias="reviewed_type")
    """The type that a user gave it, which may be any name. It overrides every other."""
    reviewed_severity: Severity | None = Field(default=None, alias="reviewed_severity")
    """The severity that a user gave it."""
    measurement: Measurement | None = Field(default=None, alias="measurement")
    damage_type: str | None = Field(default=None, alias="damage_type")
    severity: Severity = Field(default="low", alias="severity")
    asset_id: str | None = Field(default=None, alias="asset_id")
    """The asset that holds most of it, or None if it lies on none."""
    chainage_m: float | None = Field(default=None, alias="chainage_m")
    """The distance from the start of its asset's centre line, where an asset file gave one."""
    cost: float | None = Field(default=None, alias="cost")
    """None unless a unit price applies, and the quantity in its unit is known."""

    @property
    def located(self) -> bool:
        """Whether the defect is georeferenced."""
        return self.picture.located

    @property
    def area_m2(self) -> float | None:
        """The surface area, or None without a position or a mask."""
        return self.outline.area * self.slope_factor if self.located and self.outlined else None

    @property
    def centre_line(self) -> shapely.Geometry | None:
        """A crack's centre line, on the plane of `outline`."""
        return self.measurement.centre_line if self.measurement else None

    @property
    def length_m(self) -> float | None:
        """The length of a crack with its branches, or None without a position."""
        return self.centre_line.length if self.centre_line and self.located else None

    @property
    def length_px(self) -> float | None:
        """The length of a crack that has no position."""
        return self.centre_line.length if self.centre_line and not self.located else None

    @property
    def width_m(self) -> float | None:
        """A crack's mean width, or None without a position or if the image does not resolve it."""
        return self.measurement.width if self.measurement and self.located else None

    @property
    def width_px(self) -> float | None:
        """The mean width of a crack that has no position, or None if the image does not resolve it."""
        return self.measurement.width if self.measurement and not self.located else None

    @property
    def repair_area_m2(self) -> float | None:
        """The surface area to repair. It is None for a single crack, whose quantity is `length_m`."""
        if self.area_m2 is None or not self.measurement:
            return self.area_m2
        if self.measurement.affected_area is not None:
            return self.measurement.affected_area * self.slope_factor
        return None if self.measurement.pattern == "line" else self.area_m2


class Building(FrozenRecord):
    """A roof that was tracked and got a verdict, whether intact or damaged."""

    object: str = Field(alias="object")
    outline: Outline = Field(alias="outline")
    located: bool = Field(alias="located")
    sightings: int = Field(default=1, alias="sightings")
    listed: bool = Field(default=False, alias="listed")
    """Whether the run listed it as damaged."""


class Asset(FrozenRecord):
    """A building, a road section or a lawn. `RepairPlan.assets` gives its current defects, condition and cost."""

    id: str = Field(alias="id", min_length=1)
    """Any text, if it comes from an asset file."""
    kind: AssetKind = Field(alias="kind")
    outline: Outline = Field(alias="outline")
    """In metres on the ground if `located`, else in mosaic pixels."""
    located: bool = Field(alias="located")
    assessed_fraction: float = Field(alias="assessed_fraction", ge=0, le=1)
    """The fraction of its area that got a damage verdict."""
    imported: bool = Field(default=False, alias="imported")
    """Whether it comes from an asset file, and was not detected."""
    centre_line: Line | None = Field(default=None, alias="centre_line")
    """Of an imported road section."""
    chainages_m: tuple[float, ...] = Field(default=(), alias="chainages_m")
    """The chainage of each vertex of `centre_line`."""
    length_m: float | None = Field(default=None, alias="length_m")
    """Of a located road section."""

    @property
    def area_m2(self) -> float | None:
        """The plan area, or None without a position."""
        return self.outline.area if self.located else None

    @model_validator(mode="after")
    def _check_chainages(self) -> Self:
        if len(self.chainages_m) != shapely.get_num_coordinates(self.centre_line):
            raise ValueError("chainages_m must have one value per vertex of centre_line")
        return self


class UnitPrice(FrozenRecord):
    """One row of a price list."""

    name: str = Field(alias="name")
    """A damage type, a word of one such as "crack", or an object, in lower case."""
    severity: Severity | None = Field(default=None, alias="severity")
    """None applies to every severity."""
    unit: PriceUnit = Field(alias="unit")
    price: float = Field(alias="price", ge=0)


class InspectionOptions(FrozenRecord):
    """The options that determine what a run finds. Paths are absolute, and `skymend.inspect` describes the values."""

    log: str | None = Field(default=None, alias="log")
    offset_s: float | None = Field(default=None, alias="offset_s")
    log_options: dict[str, Any] = Field(default_factory=dict, alias="log_options")
    """The fields of `LogOptions`."""
    regions: str | None = Field(default=None, alias="regions")
    site_map: str | None = Field(default=None, alias="site_map")
    every_frame: bool = Field(default=False, alias="every_frame")
    tile_m: float | None = Field(default=None, alias="tile_m")
    grid: tuple[int, int] | None = Field(default=None, alias="grid")
    thresholds: dict[str, float] | None = Field(default=None, alias="thresholds")
    """Those of the paper's rule, or None if the model gave the verdicts."""
    focal_35mm: float | None = Field(default=None, alias="focal_35mm")
    pitch_deg: float | None = Field(default=None, alias="pitch_deg")
    height_m: float | None = Field(default=None, alias="height_m")
    fixed_camera: bool = Field(default=False, alias="fixed_camera")
    assets: str | None = Field(default=None, alias="assets")
    asset_id_field: str | None = Field(default=None, alias="asset_id_field")
    section_length_m: float | None = Field(default=None, alias="section_length_m")
    prices: str | None = Field(default=None, alias="prices")


class Region(FrozenRecord):
    """A named area for which statistics are reported."""

    name: str = Field(alias="name")
    outline: Outline = Field(alias="outline")
    """In longitude and latitude."""


class Inspection(FrozenRecord):
    """The result of inspecting one flight, as stored in inspection.json."""

    version: int = Field(default=FORMAT_VERSION, alias="version")
    source: str = Field(alias="source")
    model: str = Field(alias="model")
    """The path of the model that was used."""
    objects: tuple[str, ...] = Field(alias="objects")
    judged: tuple[str, ...] | None = Field(default=None, alias="judged")
    """The objects whose damage the model can assess. None means all of `objects`."""
    created: datetime = Field(alias="created")
    flown: datetime | None = Field(default=None, alias="flown")
    complete: bool = Field(default=True, alias="complete")
    interrupted: bool = Field(default=False, alias="interrupted")
    media: Annotated[str, StringConstraints(pattern=f"^{MEDIA_DIRECTORY_PATTERN}$")] = Field(alias="media")
    """The subdirectory that holds this run's images and coverage."""
    origin: tuple[Annotated[float, Field(ge=-360, le=360)], Annotated[float, Field(ge=-90, le=90)]] | None = Field(
        default=None, alias="origin"
    )
    """The longitude and latitude of the ground plane's origin, or None without telemetry."""
    frames_read: int = Field(default=0, alias="frames_read")
    frames_analysed: int = Field(default=0, alias="frames_analysed")
    fleeting: tuple[tuple[bool, float, float], ...] = Field(default=(), alias="fleeting")
    """The unconfirmed tracks, which were detected too rarely to be listed, each as (located, x, y)."""
    seconds: float = Field(default=0.0, alias="seconds")
    """The run's wall-clock duration."""
    notes: tuple[str, ...] = Field(default=(), alias="notes")
    """Warnings about assumptions and about what was not assessed."""
    path_m: tuple[tuple[float, float], ...] = Field(default=(), alias="path_m")
    """The camera's trajectory on the ground plane."""
    regions: tuple[Region, ...] = Field(default=(), alias="regions")
    views: tuple[ImageRecord, ...] = Field(default=(), alias="views")
    """Overview frames that together cover the observed ground."""
    defects: tuple[Defect, ...] = Field(default=(), alias="defects")
    assessed_fraction: float | None = Field(default=None, alias="assessed_fraction", ge=0, le=1)
    """The fraction of the observed ground that got a damage verdict. `defects` says nothing about the rest.

    It is None only for an inspection of release 0.2.0 whose coverage cannot be read.
    """
    model_digest: str | None = Field(default=None, alias="model_digest")
    """The SHA-256 of the model's content. It and `options` are None for an inspection of an earlier release."""
    options: InspectionOptions | None = Field(default=None, alias="options")
    buildings: tuple[Building, ...] = Field(default=(), alias="buildings")
    assets: tuple[Asset, ...] | None = Field(default=None, alias="assets")
    """None where an earlier release stored none. `load_inspection` then derives them from the coverage."""
    prices: tuple[UnitPrice, ...] = Field(default=(), alias="prices")
    currency: str | None = Field(default=None, alias="currency")
    suppressed: tuple[Defect, ...] = Field(default=(), alias="suppressed")
    """Listings that an earlier review, or a model adapted in review, rejected. They are in no export."""
    previous: tuple[str, ...] = Field(default=(), alias="previous")
    """The inspection directories whose review decisions were carried over."""
    footage: tuple[str, ...] = Field(default=(), alias="footage")
    """The content digests of the source's files. Empty for a stream, and in release 0.2.0."""

    @property
    def frame(self) -> LocalFrame | None:
        """The ground plane's coordinate frame, or None without telemetry."""
        return LocalFrame(self.origin[1], self.origin[0]) if self.origin else None

    def repair_list(self) -> list[Defect]:
        """Return the defects that were not rejected in review: by severity, then by grade, then the largest first."""
        return sorted(
            (defect for defect in self.defects if defect.review != "rejected"),
            key=lambda defect: (
                -SEVERITIES.index(defect.severity),
                -defect.grade,
                not defect.located,
                not defect.outlined,
                -defect.outline.area,
            ),
        )
