"""pycolmap, tuned for speed: one camera, 2,000 features, each photo's 8 nearest by GPS, and global mapping."""

import sys
from pathlib import Path

import pycolmap

if __name__ == "__main__":
    photo_directory, output_directory = map(Path, sys.argv[1:])
    output_directory.mkdir()
    database = output_directory / "colmap.db"
    options = {"sift": {"max_num_features": 2000}}
    pycolmap.extract_features(
        database, photo_directory, camera_mode=pycolmap.CameraMode.SINGLE, extraction_options=options
    )
    pycolmap.match_spatial(database, pairing_options={"max_num_neighbors": 8})
    models = pycolmap.global_mapping(database, photo_directory, output_directory)
    registered_count = max((model.num_reg_images() for model in models.values()), default=0)
    if registered_count < len(list(photo_directory.iterdir())) / 2:
        sys.exit(f"pycolmap registered only {registered_count} photos")
