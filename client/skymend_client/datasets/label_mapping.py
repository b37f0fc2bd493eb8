"""Map each label of an export to an object, to damage on an object, or to nothing."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, Self

from skymend_client.imaging.morphology import get_surface_type
from skymend_common.model.class_names import normalize_class_name
from skymend_common.model.labels import CONDITIONS, UNKNOWN
from skymend_common.utils.errors import InputError

_INTACT_WORDS = ("clean", "good", "healthy", "negative", "normal", "ok", "sound")
_DAMAGED_WORDS = ("collapsed", "corroded", "cracked", "defective", "rusted", "rusty")
_CONDITION_WORDS = CONDITIONS | dict.fromkeys(_INTACT_WORDS, False) | dict.fromkeys(_DAMAGED_WORDS, True)
_DAMAGE_PATTERN = r"(bare|corrosion|crack|damage|defect|hole|pothole|rust)(s|ing)?"
_ROAD_DAMAGE_PATTERN = r"\b(potholes?|(alligator|longitudinal|oblique|transverse) crack(s|ing)?)\b"
_ROAD_REPAIR_PATTERN = r"(road )?repairs?"
_DEFAULT_DAMAGED_OBJECTS = {"crack": "road", "rust": "roof", "corro": "roof", "hole": "roof", "bare": "lawn"}
"""By the start of a word."""
_NEGATIONS = {"free", "no", "non", "none", "not", "un", "without"}
_IGNORED_LABELS = {"background", "_background_", "__background__", "__ignore__"}
_MAX_LISTED_LABELS = 8


@dataclass(frozen=True)
class LabelMapping:
    role: Literal["object", "damage", "ignore"]
    object: str | None = None
    """None for damage that applies to whichever object it overlaps."""
    damaged: bool | None = None
    """The condition, for an object whose label includes one."""

    def __str__(self) -> str:
        """Return the mapping in the syntax of `--map`."""
        if self.role != "object":
            return f"{self.role}:{self.object}" if self.object else self.role
        return f"{self.object}{({None: '', True: '/damaged', False: '/intact'})[self.damaged]}"

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse `text` in the syntax of `--map`."""
        prefix, _, name = normalize_class_name(text).partition(":")
        if prefix == "ignore":
            return cls("ignore")
        if prefix == "damage":
            return cls("damage", to_directory_name(name) if name else None)
        name, _, condition = prefix.partition("/")
        if ":" in text or (condition and condition not in CONDITIONS):
            raise InputError(
                f"a label mapping must be OBJECT, OBJECT/intact, OBJECT/damaged, damage or ignore, got {text!r}",
                code="import_mapping_invalid",
            )
        return cls("object", to_directory_name(name), CONDITIONS.get(condition))


def to_directory_name(label: str) -> str:
    """Return the normalised class name of `label`, reduced to at most 60 word characters and hyphens."""
    name = re.sub(r"[^\w-]+", "-", normalize_class_name(label)).strip("-_")[:60]
    if name in ("", UNKNOWN, *CONDITIONS):
        raise InputError(
            f"{label!r} is not a valid object name: give it another with --map, such as '{label}=other'",
            code="import_object_name_invalid",
        )
    return name


def resolve_label_mappings(
    labels: Iterable[str], overrides: Mapping[str, str], default_object: str | None, as_objects: bool
) -> dict[str, LabelMapping]:
    """Map each of `labels` by `overrides`, or else by its words. An ambiguous label is an error.

    An unrecognised label is an object if `as_objects` is set, and otherwise damage if `default_object` is set.
    """
    labels = sorted(set(labels))
    explicit_mappings = {normalize_class_name(label): LabelMapping.parse(text) for label, text in overrides.items()}
    if unused_overrides := explicit_mappings.keys() - set(map(normalize_class_name, labels)):
        raise InputError(
            f"--map names {min(unused_overrides)!r}, but the export's labels are {_format_labels(labels)}",
            code="import_mapping_unknown_label",
        )
    mappings = {
        label: explicit_mappings.get(normalize_class_name(label)) or _infer_mapping(label, default_object, as_objects)
        for label in labels
    }
    if ambiguous_labels := [label for label, mapping in mappings.items() if mapping is None]:
        raise InputError(
            f"cannot infer a mapping for {_format_labels(ambiguous_labels)}: if it is damage, name the object with"
            " --object road; if it is an object, add --as-objects; or map each label with --map",
            code="import_label_ambiguous",
        )
    return {label: mapping for label, mapping in mappings.items() if mapping}


def infer_scene_mapping(label: str) -> LabelMapping:
    """Map the `label` of a box or a click. It is an object, spelled as it is, unless it names damage or a condition."""
    name, _, condition = normalize_class_name(label).rpartition("/")
    if name and condition in CONDITIONS:
        return LabelMapping("object", name, CONDITIONS[condition])
    words = tokenize_label(label)
    is_road_damage = bool(re.search(_ROAD_DAMAGE_PATTERN, " ".join(words)))
    if re.fullmatch(_ROAD_REPAIR_PATTERN, " ".join(words)):
        return LabelMapping("damage", "road")
    try:
        mapping = _infer_mapping(label, "road" if is_road_damage else None, as_objects=True)
    except InputError:  # The caller validates the name, with a message that does not mention `--map`.
        return LabelMapping("object", label)
    if mapping is None:  # Such as "no crack", which names no object.
        default_object = get_default_damaged_object(label)
        return LabelMapping("object", default_object, False) if default_object else LabelMapping("object", "intact")
    return LabelMapping("object", label) if mapping.role == "object" and mapping.damaged is None else mapping


def get_default_damaged_object(label: str) -> str | None:
    """Return the surface that the damage `label` usually occurs on, such as "road" for "crack"."""
    words = tokenize_label(label)
    matches = (name for prefix, name in _DEFAULT_DAMAGED_OBJECTS.items() for word in words if word.startswith(prefix))
    return next(matches, None)


def _infer_mapping(label: str, default_object: str | None, as_objects: bool) -> LabelMapping | None:
    class_name = normalize_class_name(label)
    if class_name in _IGNORED_LABELS:
        return LabelMapping("ignore")
    words = tokenize_label(label)
    is_negated = bool(_NEGATIONS.intersection(words))
    conditions = [_CONDITION_WORDS[word] for word in words if word in _CONDITION_WORDS]
    is_damage = any(re.fullmatch(_DAMAGE_PATTERN, word) for word in words)
    base_name = "-".join(word for word in words if word not in _CONDITION_WORDS and word not in _NEGATIONS)
    surface = None if get_surface_type(class_name) == "other" else get_surface_type(class_name)
    if is_damage and not is_negated:
        return LabelMapping("damage", default_object or surface)
    if is_damage:
        return LabelMapping("object", name, False) if (name := default_object or surface) else None
    if conditions and base_name:
        return LabelMapping("object", to_directory_name(base_name), conditions[0] != is_negated)
    if conditions:
        if conditions[0] != is_negated:
            return LabelMapping("damage", default_object)
        return LabelMapping("object", default_object, False) if default_object else None
    if default_object and not as_objects:
        if base_name == default_object and not is_negated:
            return LabelMapping("object", default_object)
        return None if surface or is_negated or not words else LabelMapping("damage")
    is_object = as_objects or (surface and not is_negated) or class_name == "other"
    return LabelMapping("object", to_directory_name(class_name)) if is_object else None


def tokenize_label(label: str) -> list[str]:
    """Return the lower-case words of `label`. Compounds such as NoCrack, nocrack and uncracked are split."""
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", label)).lower().replace("_", " ")
    return re.findall(r"[^\W_]+", re.sub(rf"\b(non?|un)(?=corroded|{_DAMAGE_PATTERN})", r"\1 ", text))


def _format_labels(labels: list[str]) -> str:
    omitted_count = len(labels) - _MAX_LISTED_LABELS
    return ", ".join(map(repr, labels[:_MAX_LISTED_LABELS])) + (
        f" and {omitted_count} more" if omitted_count > 0 else ""
    )
