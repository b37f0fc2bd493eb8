"""Train, run, evaluate, adapt and explain a model on one computer."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from skymend_client.datasets.predicted_scenes import Segmentation, segment_files
from skymend_client.explanation.attribution import Explanation, explain_image
from skymend_client.imaging.grades import RatioRule
from skymend_client.imaging.images import find_images
from skymend_client.inference.detector import Detector
from skymend_client.inference.prediction import Prediction, predict_files
from skymend_client.review.labels import infer_tile_m
from skymend_client.training import adaptation
from skymend_client.training.client import LocalClient
from skymend_client.training.damage_types import learn_damage_types
from skymend_client.training.dataset import Example, check_conditions, scan
from skymend_client.training.evaluation import evaluate_examples
from skymend_client.training.local_federation import LocalFederation
from skymend_common.model.backbone import load_backbone
from skymend_common.model.limits import MIN_SAMPLE_COUNT
from skymend_common.model.model import Model
from skymend_common.model.offline import select_available_recipe
from skymend_common.model.recipe import Recipe
from skymend_common.training.schedule import train_model
from skymend_common.utils.atomic import atomic_path
from skymend_common.utils.errors import InputError
from skymend_common.utils.progress import ProgressCallback, no_op_progress

PathsLike = str | Path | Iterable[str | Path]


def as_paths(paths: PathsLike) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | Path) else list(map(Path, paths))


def as_model(model: Model | str | Path) -> Model:
    return model if isinstance(model, Model) else Model.load(model)


def fill_tile_size(recipe: Recipe, examples: Iterable[Example]) -> Recipe:
    """Return `recipe`, with an unset `tile_m` replaced by the tile size at which `review` cropped `examples`."""
    return recipe.model_copy(update={"tile_m": recipe.tile_m or infer_tile_m(examples)})


def train(
    data: PathsLike,
    out: str | Path,
    *,
    preset: str = "fast",
    recipe: Recipe | None = None,
    progress: ProgressCallback = no_op_progress,
) -> Model:
    """Train a model on the labelled directories `data`, with no server, and save it to the file `out`.

    `recipe` holds the hyperparameters. Without it, they are those of `preset`: `"fast"`, `"accurate"` or `"cnn"`.
    """
    recipe = recipe or Recipe.preset(preset)
    directories = as_paths(data)
    examples = scan(directories)
    if len(examples) < MIN_SAMPLE_COUNT:
        raise InputError(
            f"training needs at least {MIN_SAMPLE_COUNT} images, got {len(examples)} in "
            f"{', '.join(map(str, directories))}: add images, or adapt an existing model with `skymend adapt`",
            code="train_too_few_images",
        )
    check_conditions(examples)
    recipe = fill_tile_size(recipe, examples)
    with atomic_path(Path(out)) as temporary_path:
        progress("Preparing the backbone", 0, 1)
        recipe = select_available_recipe(recipe)
        backbone = load_backbone(recipe)
        progress("Preparing the backbone", 1, 1)
        client = LocalClient(examples, backbone, progress=progress, seed=recipe.seed)
        object_names = sorted({example.object for example in client.examples})
        model = train_model(LocalFederation([client]), backbone, recipe, object_names, progress)
        model = learn_damage_types(model, client.examples, progress)
        model = replace(model, lineage={"made_by": "train", "created": get_timestamp()})
        temporary_path.write_bytes(model.to_bytes())
    return model


def predict(
    model: Model | str | Path,
    pictures: PathsLike,
    *,
    masks: str | Path | None = None,
    thresholds: Sequence[str] | None = None,
    progress: ProgressCallback = no_op_progress,
) -> list[Prediction]:
    """Run inference with `model` on `pictures`, which are image files or directories. Each image is one tile.

    Damage masks are written to the directory `masks`, if it is given. With `thresholds`, such as `["roof=10%"]`, or
    `[]` for the paper's values, the damaged ratio decides whether an image is damaged.
    """
    rule = None if thresholds is None else RatioRule.parse(thresholds)
    mask_directory = None if masks is None else Path(masks)
    return predict_files(as_model(model), find_images(as_paths(pictures)), mask_directory, rule, progress)


def segment(
    model: Model | str | Path, images: PathsLike, out: str | Path, *, progress: ProgressCallback = no_op_progress
) -> list[Segmentation]:
    """Name the object at every pixel of `images`, which are image files or directories, with `model`.

    The directory `out` gets `objects.json`, and for each image `<stem>.objects.png` and an overlay. An index mask that
    someone has drawn or edited is never overwritten.
    """
    paths = find_images(as_paths(images))
    return segment_files(Detector(as_model(model)), paths, Path(out), progress)


def evaluate(
    model: Model | str | Path,
    data: PathsLike,
    *,
    plots: str | Path | None = None,
    progress: ProgressCallback = no_op_progress,
) -> dict[str, Any]:
    """Return the scores (0 to 1) and confusion matrices of `model` on the labelled directories `data`, as JSON values.

    Scenes also get the IoU of each object. The matrices and the training curves are plotted into the directory
    `plots`, if it is given.
    """
    model = as_model(model)
    scores = evaluate_examples(model, scan(as_paths(data)), progress)
    if plots is not None:
        from skymend.api.plots import plot_evaluation

        scores["plots"] = [str(path) for path in plot_evaluation(model, scores, Path(plots))]
    return scores


def adapt(
    model: Model | str | Path,
    data: PathsLike,
    out: str | Path,
    *,
    keep: Model | str | Path | None = None,
    progress: ProgressCallback = no_op_progress,
) -> Model:
    """Adapt `model` to the few labelled images in the directories `data`, and save it to the file `out`.

    `keep` is an older adapted model, whose support set is transferred first.
    """
    model = as_model(model)
    directories = as_paths(data)
    if not directories and keep is None:
        raise InputError(
            "there is no data to adapt to: give a labelled directory, or --keep with an adapted model",
            code="adapt_no_data",
        )
    if keep is not None:
        model = adaptation.transfer_support_set(as_model(keep), model)
    if directories:
        examples = scan(directories)
        model = adaptation.adapt_model(model, examples, progress=progress)
        model = learn_damage_types(model, examples, progress, is_adapting=True)
    model = replace(model, lineage={**model.lineage, "adapted": get_timestamp()})
    model.save(out)
    return model


def explain(
    model: Model | str | Path,
    picture: str | Path,
    *,
    data: PathsLike = (),
    out: str | Path | None = None,
    progress: ProgressCallback = no_op_progress,
) -> Explanation:
    """Return the fuzzy rules of `model` that the image file `picture` fires, and its nearest neighbours in `data`.

    The mask overlay and a page are written to the directory `out`, if it is given.
    """
    if not Path(picture).is_file():
        raise InputError(f"{picture} is not a file: give one image", code="explain_image_not_file")
    model = as_model(model)
    explanation = explain_image(model, Path(picture), scan(as_paths(data)), progress)
    if out is not None:
        from skymend_client.explanation.page import write_explanation

        write_explanation(model, explanation, Path(out))
    return explanation


def get_timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
