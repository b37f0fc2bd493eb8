"""Training without the cell network, on a computer that has the other networks but cannot download that one."""

import logging

from skymend_common.model.backbone import load_backbone
from skymend_common.model.recipe import DINO_V2, Recipe
from skymend_common.utils.errors import SetupError

log = logging.getLogger(__name__)


def remove_surface_head(recipe: Recipe) -> Recipe:
    """Return `recipe` with `surfaces.rounds` at 0, so that its backbone has no cell network."""
    return recipe.model_copy(update={"surfaces": recipe.surfaces.model_copy(update={"rounds": 0})})


def select_available_recipe(recipe: Recipe) -> Recipe:
    """Return `recipe`, or with a warning `remove_surface_head(recipe)` if only the default cell network is unavailable.

    The result's backbone is in the cache. A `surfaces.backbone` that the user chose is never dropped.
    """
    try:
        load_backbone(recipe)
    except SetupError as error:
        if not recipe.surfaces.rounds or recipe.surfaces.backbone != DINO_V2 or DINO_V2 not in str(error):
            raise
        recipe = remove_surface_head(recipe)
        load_backbone(recipe)
        log.warning(
            "the cell network %s is not in the cache and cannot be downloaded, so no surface head is trained, and "
            "scenes are segmented into whole tiles: run `skymend doctor --fetch` while online, or see docs/install.md",
            DINO_V2,
        )
    return recipe
