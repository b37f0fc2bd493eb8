"""Block-diagonal covariance matrices, in nested levels that a fleet releases according to its image count.

At level 0, two features share a block if their indices are congruent modulo the number of blocks. Each further level
halves the blocks. A level's partial sum holds only the entries that the next level lacks, so whichever levels are
released form whole blocks, and none of those is wider than half the number of images.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

_MAX_LAST_LEVEL_SIZE = 8


@dataclass(frozen=True)
class BlockLayout:
    """The arrangement of `feature_count` features in `block_count` blocks. Zero features pad the last positions."""

    feature_count: int
    block_count: int

    @classmethod
    def from_block_size(cls, feature_count: int, max_block_size: int) -> "BlockLayout":
        return cls(feature_count, math.ceil(feature_count / max_block_size))

    @property
    def block_size(self) -> int:
        return math.ceil(self.feature_count / self.block_count)

    @property
    def level_count(self) -> int:
        return 1 + max(0, math.ceil(math.log2(self.block_size / _MAX_LAST_LEVEL_SIZE)))

    def get_level_size(self, level: int) -> int:
        """Return the side of the largest block of `level`."""
        return math.ceil(self.block_size / 2**level)

    @cached_property
    def level_masks(self) -> list[np.ndarray]:
        """By level: which entries [block_size, block_size] below the diagonal belong to it and to no later level."""
        offsets = np.subtract.outer(*[np.arange(self.block_size)] * 2)
        masks = [(offsets > 0) & (offsets % 2**level == 0) for level in range(self.level_count)]
        return [mask & ~next_mask for mask, next_mask in pairwise(masks)] + masks[-1:]

    def split_features(self, values: np.ndarray) -> np.ndarray:
        """Map `values` [features, n] to float64 [blocks, block_size, n]."""
        padded = np.zeros((self.block_size * self.block_count, values.shape[1]))
        padded[: len(values)] = values
        return np.ascontiguousarray(padded.reshape(self.block_size, self.block_count, values.shape[1]).swapaxes(0, 1))

    def join_features(self, blocks: np.ndarray) -> np.ndarray:
        """Invert `split_features`."""
        return blocks.swapaxes(0, 1).reshape(self.block_size * self.block_count, -1)[: self.feature_count]


@dataclass(frozen=True)
class BlockMatrix:
    """A symmetric, positive semidefinite matrix that is zero outside the `blocks` [blocks, size, size] of `layout`."""

    layout: BlockLayout
    blocks: np.ndarray

    @classmethod
    def from_outer_products(cls, layout: BlockLayout, vectors: np.ndarray) -> "BlockMatrix":
        """Return the blocks of `vectors @ vectors.T`, for `vectors` [features, n]."""
        split = layout.split_features(vectors)
        return cls(layout, split @ split.swapaxes(1, 2))

    @classmethod
    def from_levels(cls, layout: BlockLayout, diagonal: np.ndarray, levels: dict[int, np.ndarray]) -> "BlockMatrix":
        """Assemble `diagonal` [features] and the results of `get_level` in `levels`. Other levels are zero."""
        blocks = np.zeros((layout.block_count, layout.block_size, layout.block_size))
        for level, entries in levels.items():
            blocks[:, layout.level_masks[level]] = entries
        blocks += blocks.swapaxes(1, 2).copy()
        return cls(layout, blocks + layout.split_features(diagonal[:, None]) * np.eye(layout.block_size))

    def get_level(self, level: int) -> np.ndarray:
        """Return the entries [blocks, entries] that only `level` has."""
        return self.blocks[:, self.layout.level_masks[level]]

    def __add__(self, other: "BlockMatrix") -> "BlockMatrix":
        return BlockMatrix(self.layout, self.blocks + other.blocks)

    def __mul__(self, factor: float) -> "BlockMatrix":
        return BlockMatrix(self.layout, factor * self.blocks)

    def __matmul__(self, vectors: np.ndarray) -> np.ndarray:
        return self.layout.join_features(self.blocks @ self.layout.split_features(vectors))

    def scale_features(self, scale: np.ndarray) -> "BlockMatrix":
        """Return the matrix of the features multiplied by `scale` [features]."""
        split = self.layout.split_features(scale[:, None])
        return BlockMatrix(self.layout, self.blocks * split * split.swapaxes(1, 2))

    def compute_trace(self) -> float:
        return float(np.einsum("bii->", self.blocks))

    def invert_regularized(self, penalty: float) -> "BlockMatrix":
        """Return the inverse of this matrix plus `penalty` times the identity."""
        return BlockMatrix(self.layout, np.linalg.inv(self.blocks + penalty * np.eye(self.layout.block_size)))

    def compute_square_root(self) -> "BlockMatrix":
        """Return the matrix that maps standard normal vectors to Gaussian samples with this covariance."""
        eigenvalues, eigenvectors = np.linalg.eigh(self.blocks)
        roots = eigenvectors * np.sqrt(eigenvalues.clip(min=0))[:, None]
        return BlockMatrix(self.layout, roots @ eigenvectors.swapaxes(1, 2))
