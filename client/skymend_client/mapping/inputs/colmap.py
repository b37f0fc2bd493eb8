"""Locate the sparse model and the fused point cloud of a COLMAP project."""

from pathlib import Path

_MODEL_PATTERNS = ".", "[0-9]*", "sparse", "sparse/*", "dense/sparse", "dense/*/sparse"


def find_model(project_directory: Path) -> Path | None:
    """Return the directory of the largest model among those of the first matching pattern, or None."""
    for pattern in _MODEL_PATTERNS:
        paths = [*project_directory.glob(f"{pattern}/points3D.bin"), *project_directory.glob(f"{pattern}/points3D.txt")]
        if paths:
            return max(paths, key=lambda path: path.stat().st_size).parent
    return None


def find_cloud(project_directory: Path, model_directory: Path) -> Path | None:
    """Return the `fused.ply` of the model in `model_directory`, or None.

    The automatic reconstructor derives dense/N from sparse/N, and each N has its own coordinate system.
    """
    dense_directory = project_directory / "dense"
    directories = model_directory.parent, project_directory, dense_directory, dense_directory / model_directory.name
    return next((directory / "fused.ply" for directory in directories if (directory / "fused.ply").is_file()), None)
