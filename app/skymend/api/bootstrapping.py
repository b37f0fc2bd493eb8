"""Make a model from footage that has no labels."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from skymend.api.learning import PathsLike, as_paths, get_timestamp
from skymend_client.bootstrap.sampling import find_footage, sample_frames
from skymend_client.bootstrap.vocabulary import build_vocabulary
from skymend_common.model.backbone import load_backbone
from skymend_common.model.model import Model
from skymend_common.model.recipe import Recipe
from skymend_common.utils.atomic import atomic_path
from skymend_common.utils.errors import InputError
from skymend_common.utils.progress import ProgressCallback, no_op_progress


def bootstrap(
    sources: PathsLike,
    out: str | Path,
    *,
    objects: str | Sequence[str] = (),
    vision_language_model: str | Path | None = None,
    recipe: Recipe | None = None,
    progress: ProgressCallback = no_op_progress,
) -> Model:
    """Make a model from the unlabelled photos, videos, orthophotos or directories `sources`, and save it to `out`.

    - `objects` are found besides roof, road and lawn. Each is `"NAME"` or `"NAME=DESCRIPTION"`.
    - `vision_language_model` is a directory with SigLIP's weights. By default they are downloaded once.
    - `recipe` selects the backbone and the seed. By default it is the preset `"fast"`.
    """
    recipe = recipe or Recipe.preset("fast")
    if recipe.cnn or not recipe.surfaces.rounds:
        raise InputError(
            f"bootstrap needs a surface head, which the recipe {recipe.name!r} disables: use the preset 'fast'",
            code="bootstrap_recipe_unsupported",
        )
    vocabulary = build_vocabulary([objects] if isinstance(objects, str) else objects)
    paths = find_footage(as_paths(sources))
    if Path(out).resolve() in {path.resolve() for path in paths}:
        raise InputError(f"{out} is a part of the footage: choose another --out", code="bootstrap_output_is_source")
    with atomic_path(Path(out)) as temporary_path:
        frames = sample_frames(paths, progress)
        progress("Loading the networks", 0, 1)
        from skymend_client.bootstrap.pipeline import bootstrap_model
        from skymend_client.bootstrap.siglip import REPOSITORY, REVISION, Siglip, fetch_siglip

        siglip = Siglip(Path(vision_language_model) if vision_language_model else fetch_siglip())
        backbone = load_backbone(recipe)
        progress("Loading the networks", 1, 1)
        model = bootstrap_model(frames, vocabulary, backbone, siglip, recipe, progress)
        named_by = Path(vision_language_model).name if vision_language_model else f"{REPOSITORY}@{REVISION}"
        model = replace(model, lineage={"made_by": "bootstrap", "created": get_timestamp(), "named_by": named_by})
        temporary_path.write_bytes(model.to_bytes())
    return model
