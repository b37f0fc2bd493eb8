"""The settings in `server.toml`."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

import tomli_w
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, field_validator

from skymend_common.model.class_names import normalize_class_name
from skymend_common.model.labels import CONDITIONS, UNKNOWN
from skymend_common.model.recipe import Recipe
from skymend_common.secure_aggregation.cohort_sizes import MAX_COHORT_SIZE, MIN_COHORT_SIZE
from skymend_common.utils.errors import InputError
from skymend_common.utils.text_files import Address, format_validation_error, read_small_text


def is_valid_object_name(name: str) -> bool:
    return bool(name) and "/" not in name and name not in (UNKNOWN, *CONDITIONS)


def _validate_object_name(name: str) -> str:
    name = normalize_class_name(name)
    if not is_valid_object_name(name):
        raise ValueError(f"{name!r} is not a valid object name: use the name of its directory, such as roof")
    return name


Objects = Annotated[
    list[Annotated[str, AfterValidator(_validate_object_name)]], AfterValidator(lambda names: [*dict.fromkeys(names)])
]
SETTINGS_FORMAT = 2
_DEFAULT_RECIPE: dict[str, Any] = {"held_out": 0.15}


class ServerSettings(BaseModel):
    """Each field name is a documented key of the file, and each description is written as its comment."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    format: Literal[1, 2] = Field(
        2, description="The version of this file's format. At 1 the backbone has no cell network by default."
    )
    address: Address = Field(description="The address that drones connect to. It is written into each invitation.")
    listen: Address = Field(description="The address that the server binds, for drones and for the operator.")
    metrics_listen: Address | Literal[""] = Field(
        "127.0.0.1:9464", description='The address of the Prometheus endpoint, over plain HTTP. "" disables it.'
    )
    objects: Objects = Field(
        ["roof", "road", "lawn", "other"],
        min_length=1,
        description="The fleet's public object classes. Images of any other object are excluded from training.",
    )
    preset: str = Field(
        "fast", description='"fast" or "accurate". If the backbone changes, each drone\'s owner must accept it.'
    )
    automatic: bool = Field(True, description="Train when three drones have new images, not only on request.")
    check_every_s: float = Field(300, gt=0, description="The interval between retries, when nothing changes.")
    settle_s: float = Field(10, ge=0, description="How long to wait for enrolled drones that are not connected yet.")
    answer_timeout_s: float = Field(
        600, gt=0, le=1e9, description="The timeout for one reply. A slower drone is excluded until it catches up."
    )
    patience_s: float = Field(
        60, ge=0, description="How long a sealing or a run waits for a dropped drone before it continues."
    )
    give_up_s: float = Field(3600, ge=0, description="How long FedAvg waits for a whole batch before its run ends.")
    batch_drones: int = Field(
        16,
        ge=MIN_COHORT_SIZE,
        le=MAX_COHORT_SIZE,
        description="More drones than this are split into several batches, since FedAvg needs a whole batch online.",
    )
    certificate_days: float = Field(
        365, gt=0, le=1e6, description="The lifetime of TLS certificates. Drones renew them after half of it."
    )
    epsilon_per_run: float = Field(
        0, ge=0, le=5000, description="The differential privacy budget of one run, per image. 0 disables it."
    )
    epsilon_budget: float = Field(32, gt=0, description="No run starts that would take the fleet's epsilon over this.")
    delta: float = Field(1e-5, gt=0, lt=1, description="The delta at which epsilon is computed.")
    recipe: dict[str, Any] = Field(
        _DEFAULT_RECIPE,
        description="Hyperparameters that override the preset. Keep `held_out` fixed: it selects the validation set.",
    )

    @field_validator("recipe")
    @classmethod
    def _reject_misplaced_settings(cls, recipe: dict[str, Any]) -> dict[str, Any]:
        """A setting that is appended to the file is parsed as part of `recipe`, which is the last table."""
        if misplaced := recipe.keys() & cls.model_fields.keys():
            raise ValueError(f"{min(misplaced)} is not part of it: move that line above [recipe]")
        return recipe

    def build_recipe(self) -> Recipe:
        """In format 1, `surfaces.rounds` defaults to 0, which keeps the backbone that the fleet's drones pinned."""
        overrides = _DEFAULT_RECIPE | self.recipe
        if self.format == 1 and isinstance(surfaces := overrides.get("surfaces", {}), dict):
            overrides["surfaces"] = {"rounds": 0} | surfaces
        return Recipe.preset(self.preset, **overrides)

    def to_toml(self) -> str:
        values = self.model_dump(mode="json")
        fields = type(self).model_fields
        return "\n".join(f"# {fields[name].description}\n{tomli_w.dumps({name: values[name]})}" for name in fields)


def validate_settings(values: dict[str, Any], source: object) -> ServerSettings:
    """Validate `values`, including the recipe. Error messages name `source`."""
    if isinstance(version := values.get("format"), int) and version > SETTINGS_FORMAT:
        raise InputError(
            f"{source} has format {version}, from a newer Skymend: upgrade this one",
            code="server_settings_newer_format",
        )
    try:
        settings = ServerSettings.model_validate(values)
        settings.build_recipe()
    except ValidationError as error:
        raise InputError(f"{source}: {format_validation_error(error)}", code="server_settings_invalid") from error
    return settings


def read_settings(path: Path) -> ServerSettings:
    try:
        return validate_settings({"format": 1} | tomllib.loads(read_small_text(path)), path)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(
            f"{path} is not TOML ({error}): correct it, with straight quotes around text",
            code="server_settings_not_toml",
        ) from error
