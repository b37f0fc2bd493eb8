"""Save the damage that a user outlined on raw footage as labelled images with masks."""

import secrets
import threading

import numpy as np

from skymend_client.imaging.crops import encode_jpeg, encode_mask
from skymend_client.imaging.images import read_image
from skymend_client.inspection.corrections import find_crop_box, split_mask
from skymend_client.review.footage import TILE_JPEG_QUALITY, WholeFrame
from skymend_client.review.labels import LabelStore, StoredLabel, compute_content_key, format_file_name
from skymend_common.model.labels import Label
from skymend_common.utils.errors import InputError


class OutlineLabeller:
    def __init__(self, labels: LabelStore) -> None:
        self._labels = labels
        self._lock = threading.Lock()
        self._edits: dict[str, tuple[dict[str, StoredLabel | None], dict[str, StoredLabel | None]]] = {}
        """By revision: the labels that an edit replaced, and those that it wrote."""

    def save_outlines(self, frame: WholeFrame, mask: np.ndarray, object_name: str) -> tuple[str, int]:
        """Store a crop of `frame` around each group of spots in `mask`. Return a revision, and the number of crops."""
        label = Label(self._labels.validate_object_name(object_name), True)
        if not mask.any():
            raise InputError("the mask is empty: click or paint the damage", code="mask_empty")
        image = read_image(frame.path)
        labels = {}
        for left, top, right, bottom in {
            find_crop_box(part, frame.tile_px) for part in split_mask(mask, frame.tile_px)
        }:
            crop = image[top:bottom, left:right]
            is_whole = crop.shape == image.shape
            content = frame.path.read_bytes() if is_whole else encode_jpeg(crop, TILE_JPEG_QUALITY)
            key = compute_content_key(content)
            if not self._labels.is_editable(key):
                raise InputError(
                    f"{frame.name} was not labelled here: put its mask beside it", code="review_label_read_only"
                )
            file_name = format_file_name(frame.name, key, frame.path.suffix if is_whole else ".jpg")
            labels[key] = StoredLabel(label, file_name, content, encode_mask(mask[top:bottom, left:right]))
        revision = secrets.token_hex(4)
        with self._lock:
            self._edits[revision] = self._labels.replace_labels(labels), dict(labels)
        return revision, len(labels)

    def undo_edit(self, revision: str) -> bool:
        """Restore the labels before `revision`, or return False if another edit has changed one of them since."""
        with self._lock:
            replaced, written = self._edits.pop(revision, ({}, {}))
            if not written or any(self._labels.read_label(key) != stored for key, stored in written.items()):
                return False
            self._labels.replace_labels(replaced)
            return True

    def find_mask(self, frame: WholeFrame) -> bytes | None:
        """Return the stored mask of a `frame` that is one label, so that saving it again extends that mask."""
        stored = self._labels.read_label(compute_content_key(frame.path.read_bytes()))
        return stored.mask if stored else None
