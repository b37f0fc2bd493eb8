"""Bundle adjustment by COLMAP and Ceres, constrained by GPS priors or by ground control points."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pycolmap

from skymend_client.mapping.poses.colmap import from_colmap_image, to_colmap_model
from skymend_client.mapping.poses.reconstruction import Reconstruction


@dataclass(frozen=True)
class GpsPriorConfig:
    """The assumed GPS errors. No tuning set is recorded."""

    standard_deviation_m: tuple[float, float, float] = (0.7, 0.7, 0.35)
    """East, north and up, between photos of one flight. An offset common to all photos is unobservable."""
    max_alignment_error_m: float = 15.0


CONFIG = GpsPriorConfig()


def run_bundle_adjustment(
    reconstruction: Reconstruction,
    tolerance_px: float,
    gps_positions: np.ndarray | None = None,
    *,
    refine_intrinsics: Literal["fixed", "radial", "focal", "tangential"] = "fixed",
    fixed_point_indices: Iterable[int] = (),
    max_iterations: int = 20,
) -> Reconstruction:
    """Refine the poses and points of `reconstruction` under a Cauchy loss of scale `tolerance_px`.

    `gps_positions` is [views, 3], with NaN where unknown; three or more become priors. `refine_intrinsics` frees the
    radial distortion alone, or with it either the focal length or the tangential distortion.
    """
    model = to_colmap_model(reconstruction, tangential=refine_intrinsics in ("fixed", "tangential"))
    problem = pycolmap.BundleAdjustmentConfig()
    for index in range(len(reconstruction.views)):
        problem.add_image(index + 1)
    for index in fixed_point_indices:
        problem.add_constant_point(index + 1)
    options = pycolmap.BundleAdjustmentOptions(
        refine_focal_length=refine_intrinsics == "focal",
        refine_extra_params=refine_intrinsics != "fixed",
        print_summary=False,
    )
    options.ceres.loss_function_type = pycolmap.LossFunctionType.CAUCHY
    options.ceres.loss_function_scale = tolerance_px
    options.ceres.solver_options.max_num_iterations = max_iterations
    options.ceres.solver_options.function_tolerance = 1e-4
    priors = []
    if gps_positions is not None:
        view_indices = np.flatnonzero(np.isfinite(gps_positions[:, 0])).tolist()
        priors = [_build_position_prior(model, index + 1, gps_positions[index]) for index in view_indices]
    if len(priors) >= 3:
        prior_options = pycolmap.PosePriorBundleAdjustmentOptions()
        prior_options.ceres.prior_position_loss_function_type = pycolmap.LossFunctionType.CAUCHY
        prior_options.alignment_ransac.random_seed = 0
        prior_options.alignment_ransac.max_error = CONFIG.max_alignment_error_m
        pycolmap.create_pose_prior_bundle_adjuster(options, prior_options, problem, priors, model).solve()
    else:
        if not problem.num_constant_points():
            problem.fix_gauge(pycolmap.BundleAdjustmentGauge.TWO_CAMS_FROM_WORLD)
        pycolmap.create_default_bundle_adjuster(options, problem, model).solve()
    views = [
        from_colmap_image(model.image(image_id), view.path, view.intrinsics.name)
        for image_id, view in enumerate(reconstruction.views, 1)
    ]
    points = np.reshape([model.point3D(index + 1).xyz for index in range(len(reconstruction.points))], (-1, 3))
    return replace(reconstruction, views=views, points=points)


def _build_position_prior(model: pycolmap.Reconstruction, image_id: int, position: np.ndarray) -> pycolmap.PosePrior:
    return pycolmap.PosePrior(
        pose_prior_id=image_id,
        corr_data_id=model.image(image_id).data_id,
        position=position,
        position_covariance=np.diag(np.square(CONFIG.standard_deviation_m)),
        coordinate_system=pycolmap.PosePriorCoordinateSystem.CARTESIAN,
    )
