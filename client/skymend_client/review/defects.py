"""An inspection under review. Every edit is logged, and every explicit user decision becomes a label."""

import secrets
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
import shapely

from skymend_client.imaging.crops import encode_mask
from skymend_client.imaging.images import read_tile
from skymend_client.imaging.mask_files import read_mask
from skymend_client.inference.embedder import Embedder
from skymend_client.inspection.corrections import (
    EditingImage,
    create_manual_defect,
    prepare_editing_image,
    replace_defect_mask,
    split_mask,
)
from skymend_client.inspection.results.record import Defect, ImageRecord, Inspection, Severity
from skymend_client.inspection.results.repair_plan import refresh_inspection
from skymend_client.inspection.results.storage import load_inspection, save_review
from skymend_client.review.labels import OTHER_CLASS, LabelStore, StoredLabel, compute_content_key, format_file_name
from skymend_client.review.suggestions import project_features, select_coreset
from skymend_common.model.backbone import Backbone
from skymend_common.model.labels import UNKNOWN, Label
from skymend_common.utils.errors import InputError
from skymend_common.utils.progress import ProgressCallback

Verdict = Literal["confirm", "reject", "dismiss"]
_MAX_DIVERSIFIED_DEFECTS = 200
_MAX_TYPE_LENGTH = 60


@dataclass(frozen=True)
class DefectEdit:
    """One user decision. Any field but `object_name` and a rejecting `verdict` also confirms the damage."""

    verdict: Verdict | None = None
    object_name: str | None = None
    grade: int | None = None
    damage_type: str | None = None
    severity: Severity | Literal[""] | None = None
    """An empty type or severity returns to the measured one."""
    mask: np.ndarray | None = None
    """Over the defect's editing image."""


@dataclass(frozen=True)
class DefectState:
    """One revision of a defect. An edit must quote `revision`: this optimistic lock protects concurrent tabs."""

    defect: Defect | None
    label: Label | None
    previous: "DefectState | None" = None
    is_suppressed: bool = False
    """Whether the inspection left it off the list, and no user has decided on it since."""
    replaced_labels: dict[str, StoredLabel | None] = field(default_factory=dict)
    """The stored labels before this edit, which an undo restores."""
    revision: str = field(default_factory=lambda: secrets.token_hex(4))


class DefectReview:
    """Edits the inspection in `directory`, stores the resulting labels in `labels`, and calls `on_change` per edit."""

    def __init__(self, directory: Path, labels: LabelStore, on_change: Callable[[], None]) -> None:
        self.directory = directory
        self.original_inspection = inspection = load_inspection(directory)
        self.version = 0
        """Incremented on every change to a defect or to their order."""
        self._labels = labels
        self._on_change = on_change
        self._lock = threading.Lock()
        ranked_defects = sorted(inspection.defects, key=_compute_uncertainty, reverse=True)
        self._defects = {defect.id: defect for defect in ranked_defects}
        suppressed_defects = {defect.id: defect for defect in inspection.suppressed if defect.id not in self._defects}
        self._suppressed_ids = set(suppressed_defects)
        self._defects |= suppressed_defects
        self._states: dict[str, DefectState] = {}
        self._prepare_editing_image = lru_cache(64)(
            lambda defect: prepare_editing_image(directory, defect, inspection.views)
        )

    def list_defects(self) -> list[Defect]:
        """Return the current defects, the most informative to review first. It includes the suppressed ones."""
        with self._lock:
            return list(self._defects.values())

    def get_status(self, defect: Defect) -> str:
        """Return `defect.review`, or "suppressed"."""
        return "suppressed" if defect.id in self._suppressed_ids else defect.review

    def get_inspection(self) -> Inspection:
        """Return the inspection with all edits applied."""
        return self._refresh_defects(self.list_defects())

    def get_state(self, defect_id: str) -> DefectState:
        if defect_id not in self._states:
            if defect_id not in self._defects:
                raise InputError(f"There is no defect {defect_id}: reload the page", code="review_unknown_defect")
            defect = self._defects[defect_id]
            key = find_label_key(self.directory, defect)
            label = self._labels.find_label(key) if key else None
            self._states.setdefault(defect_id, DefectState(defect, label, None, defect_id in self._suppressed_ids))
        return self._states[defect_id]

    def measure_defect(self, defect: Defect) -> Defect:
        """Return `defect` with its current type, quantities and severity, which depend on the others of its asset."""
        neighbours = [
            other
            for other in (list(self._defects.values()) if defect.asset_id else ())
            if other.asset_id == defect.asset_id and other.id != defect.id
        ]
        inspection = self._refresh_defects(neighbours, defect)
        return inspection.defects[-1]

    def get_editing_image(self, defect: Defect) -> EditingImage:
        """Return the image on which `defect` is shown and edited. The page reports a missing one."""
        try:
            self.resolve_media_path(defect.picture.path)
            return self._prepare_editing_image(defect.model_copy(update={"measurement": None}))
        except InputError:
            return EditingImage(defect.picture, defect.mask)

    def resolve_media_path(self, name: str) -> Path:
        """Resolve `name` relative to the inspection. Raises InputError unless it is a file in the media directory."""
        path = (self.directory / name).resolve()
        if not path.is_relative_to(self.directory.resolve() / self.original_inspection.media) or not path.is_file():
            raise InputError(
                f"{name} is not among the images in {self.directory}: restore it, or inspect again",
                code="review_media_missing",
            )
        return path

    def edit_defect(self, defect_id: str, revision: str, edit: DefectEdit) -> list[str] | None:
        """Apply `edit`, or return None if `revision` is stale. Return the ids of the defects that a mask split off."""
        with self._lock:
            state = self.get_state(defect_id)
            if state.revision != revision or state.defect is None:
                return None
            defect = state.defect
            changes: dict[str, Any] = {}
            if edit.object_name is not None:
                changes["object"] = self._labels.validate_object_name(edit.object_name)
            if edit.grade is not None:
                changes |= {"grade": edit.grade, "grade_reviewed": True}
            if edit.damage_type is not None:
                changes["reviewed_type"] = _validate_damage_type(edit.damage_type) or None
            if edit.severity is not None:
                changes["reviewed_severity"] = edit.severity or None
            damaged = state.label.damaged if state.label else None
            if edit.verdict in ("reject", "dismiss"):
                changes["review"] = "rejected"
                damaged = False
            elif edit.verdict or edit.mask is not None or changes.keys() - {"object"}:
                changes["review"] = "added" if defect.confidence is None else "confirmed"
                damaged = True
            image = self.get_editing_image(defect)
            defect = defect.model_copy(update=changes)
            added_ids = []
            if edit.mask is not None:
                own_mask, other_masks = self._separate_new_components(edit.mask, image)
                defect = replace_defect_mask(self.directory, defect, own_mask, image.image)
                added_ids = [self._add_defect(image.image, mask, defect.object) for mask in other_masks]
            label = None if edit.verdict == "dismiss" else _derive_label(defect, damaged)
            self._save_edit(defect, label, state)
            return added_ids

    def add_defects(self, view: ImageRecord, mask: np.ndarray, object_name: str) -> list[str]:
        """Add one defect for each group of spots that the user painted as `mask` on `view`, and return their ids."""
        self.resolve_media_path(view.path)
        object_name = self._labels.validate_object_name(object_name)
        with self._lock:
            # An empty mask has no groups, and `create_manual_defect` names that error.
            return [self._add_defect(view, part, object_name) for part in split_mask(mask, view.tile_px) or [mask]]

    def undo_edit(self, defect_id: str, revision: str) -> bool:
        """Restore the previous state, or return False if there is none or `revision` is stale."""
        with self._lock:
            state = self.get_state(defect_id)
            if state.revision != revision or state.previous is None:
                return False
            self._check_directory()
            self._labels.replace_labels(state.replaced_labels)
            self._commit_state(defect_id, state.previous)
            return True

    def diversify_order(self, backbone: Backbone, progress: ProgressCallback) -> None:
        """Reorder the most uncertain defects by coreset selection, so that similar ones are not consecutive."""
        unreviewed_defects = [defect for defect in self.list_defects() if self.get_status(defect) == "unreviewed"]
        tiles: list[np.ndarray] = []
        defects = []
        for defect in unreviewed_defects[:_MAX_DIVERSIFIED_DEFECTS]:
            progress("Ordering the defects", len(tiles), None)
            try:
                tiles.append(read_tile(self.resolve_media_path(defect.picture.path), backbone.tile_px))
                defects.append(defect)
            except InputError:
                continue  # The page reports a missing image when it shows the defect.
        if len(defects) > 2:
            embeddings = project_features(Embedder(backbone, 1).embed_tiles(np.stack(tiles)))
            uncertainty = np.array([_compute_uncertainty(defect) for defect in defects], np.float32)
            indices = np.arange(len(defects))
            order = select_coreset(embeddings, uncertainty, indices, indices[:0], len(indices))
            with self._lock:
                self._defects = {defects[index].id: defects[index] for index in order} | self._defects
                self.version += 1

    def _refresh_defects(self, defects: list[Defect], *extra_defects: Defect) -> Inspection:
        listed_defects = *(defect for defect in defects if defect.id not in self._suppressed_ids), *extra_defects
        inspection = self.original_inspection.model_copy(update={"defects": listed_defects})
        return refresh_inspection(self.directory, inspection)

    def _separate_new_components(self, mask: np.ndarray, image: EditingImage) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return the part of `mask` that stays the defect's, and the spots that are distant from its old mask."""
        old_mask = read_mask(self.resolve_media_path(image.mask_path))
        parts = split_mask(mask, image.image.tile_px)
        new_parts = [part for part in parts if not (part & old_mask).any()]
        new_parts = new_parts[len(new_parts) == len(parts) :]
        return mask & ~np.any(new_parts, axis=0), new_parts

    def _add_defect(self, view: ImageRecord, mask: np.ndarray, object_name: str) -> str:
        self._check_directory()
        defect = create_manual_defect(self.directory, view, mask, object_name)
        self._save_edit(defect, _derive_label(defect, True), DefectState(None, None))
        return defect.id

    def _save_edit(self, defect: Defect, label: Label | None, previous: DefectState) -> None:
        """Store `label` for `defect`, in place of its earlier one, and make that the current state."""
        self._check_directory()
        old_key = find_label_key(self.directory, previous.defect) if previous.defect else None
        labels = {old_key: self._build_label(old_key, defect.id, None)} if old_key else {}
        key = compute_content_key(self.resolve_media_path(defect.picture.path).read_bytes()) if label else None
        defect = self.measure_defect(defect.model_copy(update={"label_key": key}))
        if key and label:
            labels[key] = self._build_label(key, defect.id, (defect, label))
        replaced_labels = self._labels.replace_labels(labels)
        self._commit_state(defect.id, DefectState(defect, label, previous, False, replaced_labels))

    def _build_label(self, key: str, defect_id: str, decision: tuple[Defect, Label] | None) -> StoredLabel | None:
        """Return the label of the image `key`, once `decision` replaces that on `defect_id`.

        Several defects of a small photo have the same image. It is damaged if any of them is, and has all their masks.
        """
        decisions = [decision] if decision else []
        for other in self._defects.values():
            if other.label_key == key and other.id != defect_id and (label := self.get_state(other.id).label):
                decisions.append((other, label))
        if not decisions:
            return None
        defect, label = max(decisions, key=lambda decision: bool(decision[1].damaged))
        # A predicted mask is not ground truth, so only painted ones are stored with the label.
        masks = [
            read_mask(self.resolve_media_path(other.mask))
            for other, other_label in decisions
            if other.mask_reviewed
            and other_label == label
            and label.damaged
            and other.picture.size == defect.picture.size
        ]
        image_path = self.resolve_media_path(defect.picture.path)
        file_name = format_file_name(f"{self.directory.resolve().name}-{defect.id}", key, image_path.suffix)
        mask = encode_mask(np.any(masks, axis=0)) if masks else None
        return StoredLabel(label, file_name, image_path.read_bytes(), mask)

    def _check_directory(self) -> None:
        if not (self.directory / self.original_inspection.media).is_dir():
            raise InputError(
                f"{self.directory} was inspected again, or lost its images: start review again",
                code="review_inspection_replaced",
            )

    def _commit_state(self, defect_id: str, state: DefectState) -> None:
        """Write `state` to the review log, and make it current."""
        save_review(self.directory, defect_id, None if state.is_suppressed else state.defect)
        self._states[defect_id] = state
        self._suppressed_ids = self._suppressed_ids - {defect_id} | ({defect_id} if state.is_suppressed else set())
        if state.defect:
            self._defects[defect_id] = state.defect
        else:
            del self._defects[defect_id]
        self.version += 1
        self._on_change()


def find_label_key(directory: Path, defect: Defect) -> str | None:
    """Return the content key under which the decision on `defect` may be stored. Release 0.2.0 did not record it."""
    if defect.label_key or defect.review == "unreviewed":
        return defect.label_key
    path = directory / defect.picture.path
    return compute_content_key(path.read_bytes()) if path.is_file() else None


def _validate_damage_type(text: str) -> str:
    name = " ".join(text.casefold().split())
    if len(name) > _MAX_TYPE_LENGTH or not name.isprintable():
        raise InputError(
            f"a damage type must have at most {_MAX_TYPE_LENGTH} printable characters, got {text!r:.80}",
            code="review_damage_type_invalid",
        )
    return name


def get_centres(defects: list[Defect]) -> np.ndarray:
    """Return the [n, 2] bounding-box centres of `defects`, in the coordinates of their outlines."""
    return shapely.bounds([defect.outline for defect in defects]).reshape(-1, 2, 2).mean(1)


def _compute_uncertainty(defect: Defect) -> float:
    """Decreases with confidence throughout, because a model's detection threshold may be well under 0.5."""
    return 2.05 - 2 * (defect.confidence or 1)


def _derive_label(defect: Defect, damaged: bool | None) -> Label | None:
    if defect.object == UNKNOWN:
        return None
    return Label(defect.object, None if defect.object == OTHER_CLASS and not damaged else damaged)
