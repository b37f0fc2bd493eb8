"""The model and its file: one self-contained zip archive of ONNX, safetensors and JSON."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy

from skymend_common.model import archive
from skymend_common.model.anomaly_model import AnomalyModel
from skymend_common.model.backbone import Backbone
from skymend_common.model.corrections import Corrections
from skymend_common.model.damage_types import DamageTypes
from skymend_common.model.head import Head, restore_head
from skymend_common.model.mask_network import MaskDecoder
from skymend_common.model.recipe import Recipe
from skymend_common.model.support_set import SupportSet, restore_support_set, serialize_support_set
from skymend_common.model.surface_head import SurfaceHead
from skymend_common.utils.atomic import write_atomic
from skymend_common.utils.errors import InputError

MODEL_FORMAT = 3


@dataclass(frozen=True, repr=False)
class Model:
    """A trained model: a backbone, a classification head and, optionally, a mask decoder."""

    backbone: Backbone
    head: Head
    recipe: Recipe
    masks: MaskDecoder | None = None
    lessons: SupportSet | None = None
    """The support set that `adapt` added."""
    metrics: dict[str, Any] = field(default_factory=dict)
    """JSON: the image count by label ("pictures"), "curves" by round, and "scores"."""
    lineage: dict[str, Any] = field(default_factory=dict)
    """JSON: the model's provenance."""
    ground_resolution_m: float | None = None
    """The ground sample distance of a tile of `backbone.tile_px`, in metres per pixel, if known."""
    surface_head: SurfaceHead | None = None
    """Names the object of every cell of a scene. Without it, `head` names whole tiles."""
    image_sides_px: dict[str, float] = field(default_factory=dict)
    """By label: the geometric mean side of its training images, before they were resized to tiles."""
    transformer: "Model | None" = None
    """A model of the same objects on the mean of an image's cells. `predict` averages its logits with `head`'s."""
    corrections: Corrections | None = None
    """The clicks and the verdicts that `review` added."""
    anomalies: AnomalyModel | None = None
    """From `bootstrap`: the usual appearance of the surfaces whose damage has no labels."""
    damage_types: DamageTypes | None = None
    """Names the type of a defect, where the training labels named types."""

    @property
    def objects(self) -> tuple[str, ...]:
        """The names of the objects that the model classifies."""
        return self.head.objects

    def to_bytes(self, backbone: bool = True) -> bytes:
        """Serialize the model. With `backbone` false, only the backbone's digest is included."""
        head_metadata, arrays = self.head.get_state()
        manifest = {
            "format": MODEL_FORMAT,
            "backbone": self.backbone.digest,
            "head": head_metadata,
            "recipe": self.recipe.model_dump(),
            "masks": self.masks and self.masks.settings,
            "metrics": self.metrics,
            "lineage": self.lineage,
            "ground_resolution_m": self.ground_resolution_m,
            "image_sides_px": self.image_sides_px,
        }
        members = {"head.safetensors": safetensors.numpy.save(arrays)}
        if self.masks:
            members["masks.onnx"] = self.masks.network
        if self.surface_head:
            manifest["surfaces"], surface_arrays = self.surface_head.get_state()
            members["surfaces.safetensors"] = safetensors.numpy.save(surface_arrays)
        if self.lessons:
            manifest["lessons"], members["lessons.safetensors"] = serialize_support_set(self.lessons, arrays)
        if self.transformer:
            manifest["transformer"] = {"feature_count": self.transformer.backbone.feature_count}
            members["transformer.model"] = self.transformer.to_bytes(backbone=False)
        if self.corrections:
            manifest["corrections"], members["corrections.safetensors"] = self.corrections.serialize_samples()
        if self.anomalies:
            manifest["anomalies"], members["anomalies.safetensors"] = self.anomalies.serialize_banks()
        if self.damage_types:
            manifest["damage_types"], members["damage_types.safetensors"] = self.damage_types.serialize_weights()
        if backbone:
            members |= self.backbone.to_members()
        manifest_json = json.dumps(manifest, allow_nan=False, indent=1).encode()
        return archive.pack_archive({"manifest.json": manifest_json, **members})

    @classmethod
    def from_bytes(cls, content: bytes, backbone: Backbone | None = None, name: str = "the model") -> "Model":
        """Deserialize `content`. `backbone` is required if `content` omits it, and `name` is used in error messages."""
        try:
            members = archive.unpack_archive(content)
            manifest = json.loads(members["manifest.json"])
            if manifest["format"] > MODEL_FORMAT:
                raise InputError(
                    f"{name} has format {manifest['format']}, from a newer Skymend: upgrade to use it",
                    code="model_format_newer",
                )
            if backbone and backbone.digest != manifest["backbone"]:
                raise InputError(
                    f"{name} was trained on another backbone: fetch the whole model", code="model_backbone_mismatch"
                )
            return cls._from_members(manifest, members, backbone or Backbone.from_members(members))
        except (*archive.CORRUPTION_ERRORS, AttributeError, safetensors.SafetensorError) as error:
            raise InputError(
                f"{name} is truncated, corrupt or not a Skymend model: copy or train it again", code="model_corrupt"
            ) from error

    @classmethod
    def _from_members(cls, manifest: dict[str, Any], members: dict[str, bytes], backbone: Backbone) -> "Model":
        arrays = safetensors.numpy.load(members["head.safetensors"])
        support_set = None
        if support_metadata := manifest.get("lessons"):
            support_set = restore_support_set(support_metadata, members["lessons.safetensors"], arrays)
        surface_head = None
        if surface_metadata := manifest.get("surfaces"):
            surface_head = SurfaceHead.from_state(
                surface_metadata, safetensors.numpy.load(members["surfaces.safetensors"])
            )
        transformer = None
        if transformer_metadata := manifest.get("transformer"):
            pooled_cell_backbone = backbone.create_pooled_cell_backbone(transformer_metadata["feature_count"])
            nested = archive.unpack_archive(members["transformer.model"])
            transformer = cls._from_members(json.loads(nested["manifest.json"]), nested, pooled_cell_backbone)
        corrections = None
        if corrections_metadata := manifest.get("corrections"):
            corrections = Corrections.restore_samples(corrections_metadata, members["corrections.safetensors"])
        anomalies = None
        if anomaly_metadata := manifest.get("anomalies"):
            anomalies = AnomalyModel.restore_banks(anomaly_metadata, members["anomalies.safetensors"])
        damage_types = None
        if type_metadata := manifest.get("damage_types"):
            damage_types = DamageTypes.restore_weights(type_metadata, members["damage_types.safetensors"])
        return cls(
            backbone,
            restore_head(manifest["head"], arrays),
            Recipe(**manifest["recipe"]),
            MaskDecoder(members["masks.onnx"], manifest["masks"]) if manifest["masks"] else None,
            support_set,
            manifest["metrics"],
            manifest["lineage"],
            manifest["ground_resolution_m"],
            surface_head,
            manifest.get("image_sides_px", {}),
            transformer,
            corrections=corrections,
            anomalies=anomalies,
            damage_types=damage_types,
        )

    def save(self, path: Path | str) -> None:
        """Write the model to `path` atomically."""
        write_atomic(Path(path), self.to_bytes())

    @classmethod
    def load(cls, path: Path | str) -> "Model":
        """Read the model file at `path`."""
        path = Path(path)
        if not path.is_file():
            raise InputError(
                f"{path} is not a model file: create one with `skymend train` or `skymend simulate`",
                code="model_missing",
            )
        if path.stat().st_size > archive.MAX_ARCHIVE_BYTES:
            raise InputError(
                f"{path} is over 2 GB, the maximum size of a Skymend model: give the model as the first argument",
                code="model_too_large",
            )
        return cls.from_bytes(path.read_bytes(), name=str(path))
