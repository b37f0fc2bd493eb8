"""Turn a decoder's logits into a mask of cracks, which are long and connected where noise is not."""

from dataclasses import dataclass

import cv2
import numpy as np

_CELL_PX = 4


@dataclass(frozen=True)
class CrackMaskConfig:
    """Chosen on held-out source photos of the train split of `road-cracks`. Logits are relative to the threshold."""

    min_outline_logit: float = -0.4
    """The threshold balances false against missed pixels. Dropping weak groups removes false ones, so it is lowered."""
    min_ridge_logit: float = -3
    """Below `min_outline_logit` and down to this logit, the centre line of a crack is still marked."""
    ridge_tolerance: float = 0.35
    """A pixel is on a centre line if its logit is within this of the greatest among its 5 x 5 neighbours."""
    grouping_distance_px: int = 12
    """Less than the distance at which inspection merges components, so that it never lists a part of a group alone."""
    min_group_evidence: float = 1050
    """A group of components is dropped unless its positive logits sum to this."""


CRACK_MASK_CONFIG = CrackMaskConfig()


def extract_crack_mask(logits: np.ndarray, config: CrackMaskConfig = CRACK_MASK_CONFIG) -> np.ndarray:
    """Map float32 `logits` [h, w] to bool [h, w], by hysteresis over groups of nearby components."""
    rows, columns = np.divmod(np.flatnonzero(logits > config.min_ridge_logit), logits.shape[1])
    values = logits[rows, columns]
    local_maxima = cv2.dilate(logits, np.ones((5, 5), np.uint8))[rows, columns]
    is_candidate = (values > config.min_outline_logit) | (values > local_maxima - config.ridge_tolerance)
    rows, columns, values = (array[is_candidate] for array in (rows, columns, values))

    cell_indices = rows // _CELL_PX, columns // _CELL_PX
    cells = np.zeros([side // _CELL_PX + 1 for side in logits.shape], np.uint8)
    cells[cell_indices] = 1
    kernel = np.ones((config.grouping_distance_px // _CELL_PX,) * 2, np.uint8)
    group_indices = cv2.connectedComponents(cv2.dilate(cells, kernel))[1][cell_indices].astype(np.intp)
    evidence = np.bincount(group_indices, np.maximum(values, 0))
    mask = np.zeros(logits.shape, bool)
    mask[rows, columns] = evidence[group_indices] >= config.min_group_evidence
    return mask
