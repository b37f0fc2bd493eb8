"""What `adapt` teaches the surface head of MODEL, a model of real scenes, from five images each of five new classes.

python -m benchmarks.surface_adaptation MODEL
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.measure import DATA_DIRECTORY, measure_skymend
from skymend_client.imaging.images import read_image, resize_image
from skymend_client.inference.detector import Detector
from skymend_client.training.dataset import scan
from skymend_common.model.model import Model

NEW_OBJECTS = "airplane", "baseballdiamond", "harbor", "storagetanks", "tenniscourt"
SHOT_COUNT = 5
QUERY_COUNT = 4
FRAME_SIZE = 672, 378
PASTE_WINDOW = np.s_[109:269, 256:416]
CENTRE_WINDOW = np.s_[149:229, 296:376]
"""The middle half of the pasted image's side, since its margin often shows other objects."""


def list_images(split, name):
    return [example.path for example in scan([DATA_DIRECTORY / "pictures/scenes" / split]) if example.object == name]


def segment_names(detector, image):
    return np.array(["unknown", *detector.surface_objects])[detector.segment_image(image)]


def main(model_path):
    with tempfile.TemporaryDirectory() as directory:
        for name in NEW_OBJECTS:
            (support_directory := Path(directory, "support", name)).mkdir(parents=True)
            for path in list_images("train", name)[::4][:SHOT_COUNT]:
                shutil.copy(path, support_directory)
        arguments = "adapt", model_path, f"{directory}/support", "--out", f"{directory}/adapted.model"
        print("adapt with an empty cache:", measure_skymend(*arguments, env={"SKYMEND_CACHE": f"{directory}/cache"}))
        detector = Detector(Model.load(f"{directory}/adapted.model"))

    photo_paths = sorted((DATA_DIRECTORY / "survey/photos").glob("*.JPG"))[1::5][:QUERY_COUNT]
    frames = [resize_image(read_image(path, FRAME_SIZE[0]), FRAME_SIZE) for path in photo_paths]
    for name in NEW_OBJECTS:
        recalls = []
        for frame, path in zip(frames, list_images("test", name)[::5], strict=False):
            image = frame.copy()
            image[PASTE_WINDOW] = resize_image(read_image(path), image[PASTE_WINDOW].shape[:2])
            recalls.append(np.mean(segment_names(detector, image)[CENTRE_WINDOW] == name))
        print(f"{name}: {np.mean(recalls):.0%} of the central pixels of test images pasted into survey photos")

    fleet_detector = Detector(Model.load(model_path))
    aerial_paths = [example.path for example in scan([DATA_DIRECTORY / "pictures/objects/test"])[::20]]
    for title, images in {"survey": frames, "objects": map(read_image, aerial_paths)}.items():
        changes = [np.mean(segment_names(detector, image) != segment_names(fleet_detector, image)) for image in images]
        print(f"{title}: {np.mean(changes):.1%} of the pixels change their object")


if __name__ == "__main__":
    main(sys.argv[1])
