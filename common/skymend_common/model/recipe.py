"""The training hyperparameters that a user may set, and their presets."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from skymend_common.model import mask_network
from skymend_common.utils.errors import InputError

MOBILE_NET = "mobilenetv4_conv_small.e2400_r224_in1k"
DINO_V2 = "vit_small_patch14_reg4_dinov2.lvd142m"


class CnnRecipe(BaseModel):
    """The hyperparameters of the CNN baseline. Their limits bound the work that a server can request from a drone."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    folder: str | None = None
    """A timm directory on the server with the initial weights. By default they come from Hugging Face."""
    rounds: int = Field(default=20, ge=1, le=1000)
    """The number of FedAvg rounds."""
    local_epochs: int = Field(default=1, ge=1, le=100)
    """The number of epochs per drone and round."""
    batch: int = Field(default=16, ge=2, le=128)
    """The batch size."""
    rate: float = Field(default=5e-4, gt=0, le=1)
    """The initial learning rate."""


class MaskRecipe(BaseModel):
    """The hyperparameters of mask training. Their limits bound the work that a server can request from a drone."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    width: int = Field(default=16, ge=4, le=128)
    """The number of channels per layer."""
    depth: int = Field(default=0, ge=0, le=8)
    """The number of extra layers at stride 4."""
    shrink: Literal[1, 2] = 2
    """The downscale factor of the backbone's input. The decoder's own input is always at full resolution."""
    steps: int = Field(default=2500, ge=0, le=100_000)
    """The maximum number of optimizer steps per object. 0 disables mask training."""
    crack_step_factor: float = Field(default=1.4, ge=0, le=16)
    """Multiplies the steps of an object whose masks are of cracks. 0 trains it like any other object."""
    passes: float = Field(default=16, gt=0)
    """The number of epochs over the masked pixels, limited by `steps`."""
    rounds: int = Field(default=20, ge=1, le=1000)
    """The maximum number of FedAvg rounds that the steps are divided into."""
    batch: int = Field(default=8, ge=5, le=32)
    """The batch size."""
    crop_px: int = Field(default=128, ge=32, le=384, multiple_of=mask_network.MAX_STRIDE)
    """The side of a training crop."""
    rate: float = Field(default=0.04, gt=0, le=1)
    """The initial learning rate."""
    server_momentum: float = Field(default=0.5, ge=0, lt=1)
    """The Nesterov momentum that the server applies to the mean update."""
    views: Literal[1, 2, 4] = 1
    """The number of flipped copies whose logits are averaged into one mask."""
    seed: int = Field(default=0, ge=0)

    @classmethod
    def preset(cls, name: str) -> "MaskRecipe":
        """Return the mask hyperparameters of the preset `name`."""
        if name == "accurate":
            return cls(
                width=32, depth=2, shrink=1, steps=6000, passes=32, rounds=40, rate=0.03, views=4, crack_step_factor=0
            )
        return cls()

    @property
    def crack_layers(self) -> list[mask_network.Layer]:
        """The architecture of a decoder of cracks."""
        return mask_network.build_crack_layers(self.width, self.depth)

    @property
    def layers(self) -> list[mask_network.Layer]:
        """The architecture of any other decoder."""
        return mask_network.build_layers(self.width, self.depth, self.shrink)


class SurfaceRecipe(BaseModel):
    """The hyperparameters of the surface head. Their limits bound the work that a server can request from a drone."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    backbone: str = DINO_V2
    """The DINOv2 network that supplies the cells' features, by timm name or directory."""
    rounds: int = Field(default=45, ge=0, le=1000)
    """The number of FedAvg rounds. 0 trains no surface head, and scenes are then segmented into whole tiles."""
    views: int = Field(default=120, ge=1, le=1000)
    """The maximum number of views that one batch composes from whole-image labels."""
    scene_views: int = Field(default=160, ge=1, le=1000)
    """The maximum number of views that one site takes from scenes. Each of n drones takes 1 / sqrt(n) of it."""
    components: int = Field(default=128, ge=8, le=512)
    """The number of directions of the cells' features that `adapt` and out-of-distribution detection work in."""
    hidden: int = Field(default=48, ge=4, le=512)
    """The size of the hidden layer."""
    rate: float = Field(default=0.03, gt=0, le=1)
    """The initial learning rate."""


_PRESETS: dict[str, dict[str, Any]] = {
    "fast": {},
    "cnn": {"cnn": CnnRecipe(), "surfaces": SurfaceRecipe(rounds=0)},
    "accurate": {
        "backbone": ("vit_small_patch14_dinov2.lvd142m", "mobilenetv3_large_100.ra_in1k"),
        "mask_backbone": MOBILE_NET,
        "tile_px": 224,
        "views": 2,
        "components": 1024,
        "enhancement_nodes": 256,
        "transformer_images": 0,
    },
}


class Recipe(BaseModel):
    """The hyperparameters of a training run."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str = "fast"
    """The preset that these settings started from."""
    backbone: Annotated[tuple[str, ...], BeforeValidator(lambda x: (x,) if isinstance(x, str) else x)] = (MOBILE_NET,)
    """timm networks, by name or directory, whose features are concatenated."""
    mask_backbone: str | None = None
    """The network that supplies the mask decoder's feature maps. By default, the first convolutional `backbone`."""
    tile_px: int = Field(160, ge=32, le=1024)
    """The side of the backbone's input."""
    views: Literal[1, 2, 4] = 1
    """The number of rotated and flipped copies of a tile whose features are averaged."""
    components: int = Field(384, ge=8, le=2048)
    """The side of the largest covariance block that a batch seals."""

    meta_rounds: int = Field(6, ge=0, le=1000)
    """The number of FedAvg rounds of episodes."""
    meta_hidden: int = Field(4, ge=1, le=1024)
    """The size of the meta-learner's hidden layer."""
    meta_rate: float = Field(0.05, gt=0)
    """The meta-learner's initial learning rate."""
    shrinkage: float = Field(0.002, gt=0)
    """The meta-learner starts by shrinking the directions with over this fraction of the variance between views."""

    novelty_limit: float = Field(1.75, gt=0)
    """An image is out-of-distribution beyond this multiple of the mean squared distance from its prototype."""

    subsystems: int = Field(8, ge=1, le=64)
    """The number of fuzzy subsystems per FBLS."""
    rules: int = Field(8, ge=1, le=64)
    """The number of rules per subsystem, and the maximum number of prototypes that `adapt` adds to an object."""
    enhancement_nodes: int = Field(64, ge=0, le=2048)
    """The number of enhancement nodes per FBLS."""
    fbls_rounds: int = Field(6, ge=1, le=1000)
    """The number of FedAvg rounds that refine each FBLS and the object discriminants."""

    transformer_images: int = Field(128, ge=0, le=100_000)
    """The number of images per label that train the transformer head, which `predict` also consults. 0 trains none."""

    cnn: CnnRecipe | None = None
    """If set, a CNN trained end to end replaces the frozen features, the meta-learner and the FBLS."""
    masks: MaskRecipe = MaskRecipe()
    """The hyperparameters of the mask decoder."""
    surfaces: SurfaceRecipe = SurfaceRecipe()
    """The hyperparameters of the surface head, which segments scenes."""
    held_out: float = Field(0, ge=0, le=0.5)
    """The fraction of images, chosen by content hash, reserved for scoring. At 0, the training images are scored."""
    tile_m: float | None = Field(None, gt=0)
    """The side of a training image on the ground, in metres, if known."""
    seed: int = Field(0, ge=0)

    @classmethod
    def preset(cls, name: str, **overrides: Any) -> "Recipe":
        """Return the preset `name` with `overrides`. None is ignored, and a dict is merged into its group."""
        if name not in _PRESETS:
            raise InputError(f"preset must be {' or '.join(_PRESETS)}, got {name!r}", code="preset_unknown")
        settings = {"name": name, "masks": MaskRecipe.preset(name), **_PRESETS[name]}
        for key, value in overrides.items():
            if value is not None:
                settings[key] = dict(settings.get(key, {})) | value if isinstance(value, dict) else value
        try:
            return cls(**settings)
        except ValidationError as error:
            detail = error.errors()[0]
            setting = ".".join(map(str, detail["loc"]))
            raise InputError(
                f"the setting {setting} is invalid: {detail['msg']}, got {detail['input']!r}", code="recipe_invalid"
            ) from None
