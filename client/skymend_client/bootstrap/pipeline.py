"""Train an ordinary model on the pseudo-labels of unlabelled frames."""

import logging
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np

from skymend_client.bootstrap.anomaly_fitting import fit_anomaly_model
from skymend_client.bootstrap.crack_decoder import train_crack_decoder
from skymend_client.bootstrap.crops import CropRequest, cut_object_crops
from skymend_client.bootstrap.pseudo_labels import PseudoLabels, compute_pseudo_labels
from skymend_client.bootstrap.sampling import SampledFrame
from skymend_client.bootstrap.siglip import Siglip
from skymend_client.bootstrap.vocabulary import DEFAULT_VOCABULARY, OTHER, Vocabulary
from skymend_client.datasets.index_masks import OBJECT_LIST_NAME, get_index_mask_name, write_object_list
from skymend_client.imaging.crops import encode_jpeg
from skymend_client.imaging.morphology import get_surface_type
from skymend_client.training.client import LocalClient
from skymend_client.training.dataset import Example, scan
from skymend_client.training.generated_cracks import CROP_PX
from skymend_client.training.local_federation import LocalFederation
from skymend_common.model.backbone import Backbone
from skymend_common.model.model import Model
from skymend_common.model.recipe import Recipe
from skymend_common.training.schedule import train_model
from skymend_common.utils.errors import InputError
from skymend_common.utils.progress import ProgressCallback

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BootstrapConfig:
    """The size of the training set. It is limited by the time that the survey may take."""

    scene_view_count: int = 96
    image_view_count: int = 12
    tiles_per_object: int = 32
    tile_side_range_px: tuple[int, int] = (128, 1024)
    """In a frame at full resolution."""
    background_count: int = 1000
    """The number of road crops that cracks are drawn over."""


_CONFIG = BootstrapConfig()
_JPEG_QUALITY = 95


def bootstrap_model(
    frames: Sequence[SampledFrame],
    vocabulary: Vocabulary,
    backbone: Backbone,
    siglip: Siglip,
    recipe: Recipe,
    progress: ProgressCallback,
) -> Model:
    """Return a model of those objects of `vocabulary` that `frames` show. `backbone` is that of `recipe`."""
    rng = np.random.default_rng(recipe.seed)
    labels = compute_pseudo_labels([frame.image for frame in frames], vocabulary, backbone, siglip, rng, progress)
    surfaces = [name for name in labels.objects if name != OTHER]
    if not surfaces:
        raise InputError(
            f"none of {', '.join(name for name in vocabulary if name != OTHER)} was found in {len(frames)} frames: "
            "name what is to be inspected with --object, or label it in `skymend review`",
            code="bootstrap_no_surface",
        )
    for name in vocabulary:
        if name not in labels.objects and name not in DEFAULT_VOCABULARY:
            log.warning(
                "%s was not found in %d frames, so the model lacks it: describe it with --object NAME=DESCRIPTION, "
                "or click on it in `skymend review`",
                name,
                len(frames),
            )

    roads = [name for name in surfaces if get_surface_type(name) == "road"]
    requests = [
        CropRequest(name, _CONFIG.tiles_per_object, _CONFIG.tile_side_range_px, backbone.tile_px, depth_exponent=2)
        for name in labels.objects
    ]
    requests += [
        CropRequest(name, _CONFIG.background_count // len(roads), (CROP_PX, CROP_PX), CROP_PX, depth_exponent=0)
        for name in roads
    ]
    crops = cut_object_crops(frames, labels, requests, rng, progress)
    model = _train_heads(frames, labels, dict(zip(labels.objects, crops, strict=False)), backbone, recipe, progress)
    backgrounds = [crop for road_crops in crops[len(labels.objects) :] for crop in road_crops]
    decoder = train_crack_decoder(roads, backgrounds, rng, progress) if roads else None
    anomalies = fit_anomaly_model(frames, labels, surfaces, backbone, rng, progress)
    methods = {name: ["cracks"] if name in roads else [] for name in labels.objects}
    for name in anomalies.banks if anomalies else ():
        methods[name].append("bare ground" if get_surface_type(name) == "lawn" else "anomalies")
    # The counts and the scores of the pseudo-labels would be mistaken for those of a person's labels.
    metrics = {"pictures": {}, "frames": len(frames), "fractions": labels.compute_fractions(), "methods": methods}
    return replace(model, recipe=recipe, masks=decoder, anomalies=anomalies, metrics=metrics)


def _train_heads(
    frames: Sequence[SampledFrame],
    labels: PseudoLabels,
    tiles: Mapping[str, Sequence[np.ndarray]],
    backbone: Backbone,
    recipe: Recipe,
    progress: ProgressCallback,
) -> Model:
    """Run the usual training on a temporary data set of `frames` as scenes, and of each object's `tiles`."""
    view_counts = {"scene_views": _CONFIG.scene_view_count, "views": _CONFIG.image_view_count}
    recipe = recipe.model_copy(
        update={"surfaces": recipe.surfaces.model_copy(update=view_counts), "transformer_images": 0}
    )
    with tempfile.TemporaryDirectory(prefix="skymend-bootstrap-") as directory_name:
        directory = Path(directory_name)
        write_object_list(directory / OBJECT_LIST_NAME, labels.objects)
        for index, (frame, mask) in enumerate(zip(frames, labels.index_masks, strict=True)):
            path = directory / f"frame-{index}.jpg"
            path.write_bytes(encode_jpeg(frame.image, _JPEG_QUALITY))
            mask = cv2.resize(mask, frame.image.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)
            path.with_name(get_index_mask_name(path)).write_bytes(cv2.imencode(".png", mask)[1].tobytes())
        examples = scan([directory])
        for name, object_tiles in tiles.items():
            for tile in object_tiles:
                examples.append(Example(directory / f"tile-{len(examples)}.jpg", name))
                examples[-1].path.write_bytes(encode_jpeg(tile, _JPEG_QUALITY))
        client = LocalClient(examples, backbone, progress=progress, seed=recipe.seed)
        return train_model(LocalFederation([client]), backbone, recipe, sorted(labels.objects), progress)
