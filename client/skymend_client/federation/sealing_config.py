"""Validation of the config under which the server asks a drone to seal its images."""

from pydantic import ValidationError

from skymend_common.model.recipe import Recipe
from skymend_common.stubs.sums_pb2 import SealingConfig
from skymend_common.transport.queries import parse_sealing_config
from skymend_common.utils.errors import FleetError

_MAX_OBJECT_COUNT = 1000


def parse_config(content: bytes) -> tuple[SealingConfig, Recipe]:
    config = parse_sealing_config(content)
    if not len(set(config.objects)) == len(config.objects) <= _MAX_OBJECT_COUNT:
        raise FleetError(
            f"a sealing must list at most {_MAX_OBJECT_COUNT} distinct objects", code="sealing_objects_invalid"
        )
    try:
        return config, Recipe.model_validate_json(config.recipe_json)
    except ValidationError as error:
        raise FleetError(
            "it does not accept the sealing's recipe: install the same Skymend", code="sealing_recipe_invalid"
        ) from error
