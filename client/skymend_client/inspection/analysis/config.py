"""The thresholds of frame selection, registration, scene analysis and tracking."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FrameSelectionConfig:
    """Thresholds of `FrameSelector`. No tuning data set is recorded; they are evaluated on generated data."""

    step_frame_fraction: float = 1 / 6.3
    """A frame is an independent observation once the view has shifted by this fraction of the frame."""
    step_interval_s: float = 1.0
    """It is also independent once this much time has passed."""
    first_frame_weight: float = 0.1
    """The weight of a video's first frame when every frame is analysed."""
    min_final_frame_weight: float = 0.25
    target_observation_count: int = 6
    min_underobserved_fraction: float = 0.01
    """A frame is skipped if a smaller fraction of its cells is below `target_observation_count`."""
    recheck_interval_s: float = 10.0
    """A recorded video is analysed at least this often, even over fully observed ground."""
    registration_interval_s: float = 0.1
    resolution_change_ratio: float = 1.5
    """An observation this much finer than the earlier ones resets the count. One this much coarser does not count."""
    max_tile_size_ratio: float = 2.0
    """Tiles this much larger on the ground than the model's training tiles give a warning."""
    default_height_m: float = 40.0
    min_height_m: float = 6.0
    cells_per_height: int = 30
    """A ground cell's side is the flight height divided by this."""
    min_planar_cell_px: int = 12


@dataclass(frozen=True)
class RegistrationConfig:
    """Thresholds of `FrameRegistrar`. No tuning data set is recorded; the tests check them on generated flights."""

    video_side_px: int = 480
    photo_side_px: int = 800
    video_feature_count: int = 400
    photo_feature_count: int = 1200
    max_keyframe_shift: float = 0.25
    """As a fraction of the frame's shorter side."""
    max_keyframe_rotation: float = 0.12
    """The distance of a similarity's first row from (1, 0), which grows with rotation and with scale change."""
    flow_tolerance_px: float = 1.5
    match_tolerance_px: float = 3
    min_flow_inlier_fraction: float = 0.3
    scale_range: tuple[float, float] = (0.25, 4)
    """A registration that scales a frame by more is rejected."""
    relocalization_candidate_count: int = 6
    loop_closure_candidate_count: int = 2
    recent_keyframe_count: int = 6
    """The newest keyframes belong to the current pass, and are no loop closure candidates."""
    loop_closure_radius: float = 0.9
    """As a fraction of the frame's shorter side."""


@dataclass(frozen=True)
class SceneConfig:
    """The scales of scene analysis. Chosen on the `road-cracks` train split, `survey` and generated towns."""

    surface_metres_per_pixel: float = 0.12
    """The ground sample distance at which surfaces are segmented."""
    surface_tile_px: int = 84
    """It is instead the one that gives a training image this side, if the model records its tile size."""
    video_side_px: tuple[int, int] = (448, 896)
    """The range of the longer side at which a video frame is segmented."""
    max_window_side_px: int = 2240

    max_upscaling: float = 3.0
    """Ground that is seen this many times more coarsely than in training is not assessed."""
    min_surface_width: float = 0.6
    """At an unknown scale, a surface must be this wide, as a fraction of a training image."""
    min_cracked_width_px: int = 128
    """A road that is narrower in the image has pixels of about 5 cm or more, which show no cracks."""
    max_road_crop_m: float = 12.0
    """A training image of a road is narrower than this, which bounds a scale that the model does not record."""
    search_scales: tuple[float, ...] = (1, 0.5, 0.25)
    search_crop_count: int = 4
    mismatch_penalty: float = 1.5
    """Multiplies the novelty of a crop that the tile head takes for another object."""
    downscaling_penalty: float = 0.4
    """The novelty is multiplied by the downscaling factor to this power, since downscaling loses fine damage."""
    max_surface_novelty: float = 1.15
    """As a multiple of the model's novelty limit. Images of `road-distress` informed this value."""
    max_surface_leverage: float = 8.0
    """Relative to the damage classifier's training images. It separates `survey` from a clip at 30 cm per pixel."""
    close_view_fraction: float = 0.3
    """A road that fills this much of a frame is seen closely, and is searched for cracks even if it is unfamiliar."""
    min_reduced_crack_side_px: int = 1500
    """A frame is searched for cracks at a reduced scale only if its longer side stays at least this."""

    max_crack_tile_px: int = 128
    """Cracks are grouped and graded on tiles of at most this side, however large the training images are."""

    min_surface_probability: float = 0.2
    surface_margin_tiles: float = 0.15
    """Damage is also sought this far outside a surface, where the object has `min_surface_probability`."""
    max_hole_tiles: float = 0.25
    """And in enclosed holes of up to this area."""


@dataclass(frozen=True)
class BuildingConfig:
    """Building separation. Chosen on pasted houses of the `roof-collapse` train split, `survey` and `village`."""

    min_area_map_px: int = 12
    neck_fraction: float = 0.45
    min_part_width_fraction: float = 0.6
    """A part that is narrower than this, relative to the widest part, stays with its neighbour."""
    min_peak_probability: float = 0.5
    min_peak_fraction: float = 0.75
    min_truncated_probability: float = 0.62
    min_solidity: float = 0.65
    """A roof that fills less of its convex hull is a block of several buildings, which one crop cannot judge."""
    fringe_map_px: int = 3
    side_range_m: tuple[float, float] = (2.5, 45.0)
    """A roof outside this range is not judged as one building."""
    max_side_tiles: float = 1.25
    """At a known scale, a building with a longer side, in training images, is covered with several crops."""
    crop_side_ratios: tuple[float, ...] = (0.85, 1.0, 1.2)
    """At an unknown scale, the sides of the crops relative to the square root of the building's area."""
    min_resolution_ratio: float = 0.33
    """A building whose largest crop is smaller, relative to the training images, is not assessed."""
    max_novelty: float = 1.0
    max_leverage: float = 3.5
    min_recognized_fraction: float = 0.3
    damage_logit_offset: float = 0.2
    """Subtracted from the log odds at equal priors, since most buildings in a scene are intact."""


@dataclass(frozen=True)
class SurfaceDamageConfig:
    """Grouping and accepting damage. Chosen on the `road-cracks` train split and on generated towns.

    Lengths and areas are fractions of those of a training image.
    """

    decoder_merge_fraction: float = 1 / 8
    morphology_merge_fraction: float = 0.4
    """Components that are closer are one defect. Morphology scatters them more than a decoder does."""
    min_area_fraction: float = 0.002
    max_crops_per_component: int = 3
    foliage_window_px: int = 48
    min_foliage_fraction: float = 0.15
    """Cracks are not sought where this fraction of the window is green. A line of weeds covers less."""
    min_boundary_elongation: float = 20
    boundary_offset_px: int = 12
    min_boundary_contrast: float = 0.15
    """A line this straight, whose sides differ this much in log colour at that offset, is a surface's edge."""
    certain_crack_surface_logit: float = 1.0
    crack_surface_tolerance: float = 0.5
    crack_surface_weight: float = 4.0
    """A pixel's crack logit falls by this much for each unit that its surface's log odds are below the first value,
    or, if that is lower, below their median less the tolerance."""
    classifier_logit_weight: float = 0.5
    surface_logit_weight: float = 2.0
    certain_surface_logit: float = 2.0
    """A component loses evidence as the log odds of its surface fall below this."""
    neutral_area: float = 0.02
    """A component is listed if its mean logit, the terms above and its log area over this have a positive sum."""


@dataclass(frozen=True)
class TrackerConfig:
    """Thresholds of the defect tracker. No tuning data set is recorded; they are evaluated on generated data.

    Counts of detections and observations are sums of frame weights.
    """

    gate_tile_fraction: float = 1 / 14
    """The gating distance as a fraction of a tile: how far apart one defect's outlines may lie in two frames."""
    min_overlap_fraction: float = 0.3
    """Of the smaller outline. It applies to a pair that differs in object, or lacks a mask."""
    max_drift_m: float = 3.5
    """The GPS drift between passes up to which a track is re-identified."""
    min_pass_interval_s: float = 3.0
    reidentification_area_ratios: tuple[float, float] = (0.5, 2)
    parallax_per_nadir_distance: float = 0.6
    parallax_per_camera_height: float = 0.1
    """These two widen the search radius for a defect whose height is not yet known."""

    min_detection_rate: float = 0.4
    max_counted_observations: int = 7

    building_view_count: int = 3
    """A building's verdict is the mean probability of damage over this many of its best views."""

    sample_interval: float = 0.4
    """The weighted detection count between two samples of a track's outline."""
    max_complete_samples: int = 7
    max_partial_samples: int = 12
    max_height_samples: int = 15
    min_parallax_scale: float = 0.2
    max_triangulation_interval: float = 8
    """The cumulative frame weight within which two detections belong to one pass."""
    triangulation_area_ratios: tuple[float, float] = (0.8, 1.25)
    averaging_area_ratios: tuple[float, float] = (0.6, 1.6)
    """Only samples within these ratios of the median area contribute to the mean position."""
    max_outside_fraction: float = 0.4
    """A sample with more of its area outside the median outline's neighbourhood is an outlier."""
    min_new_area_fraction: float = 0.2
    """The fraction of a partial detection that must extend the track's outline."""
    min_valid_area_fraction: float = 0.98
    """A detection with less of its area inside the camera's valid region is truncated."""

    min_thumbnail_score_gain: float = 0.15
    min_whole_view_fraction: float = 0.6
    """A thumbnail with this fraction of a track's median area shows all of it."""
    min_part_perimeter_gates: float = 8
    """A further thumbnail must add an outline with this perimeter, in gating distances."""
    min_new_video_coverage: float = 0.4
    min_new_photo_coverage: float = 0.1
    """A frame becomes an overview if more than this fraction of its cells is in no overview yet."""


FRAME_SELECTION_CONFIG = FrameSelectionConfig()
REGISTRATION_CONFIG = RegistrationConfig()
SCENE_CONFIG = SceneConfig()
BUILDING_CONFIG = BuildingConfig()
SURFACE_DAMAGE_CONFIG = SurfaceDamageConfig()
TRACKER_CONFIG = TrackerConfig()
