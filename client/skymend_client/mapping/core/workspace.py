"""The on-disk cache of stage results, which lets a run resume, and the threads that the stages run on."""

import hashlib
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self, TypeVar

import numpy as np

from skymend_client.utils.parallel import get_cpu_count, map_parallel
from skymend_common.utils.atomic import atomic_path
from skymend_common.utils.progress import ProgressCallback, no_op_progress

Item = TypeVar("Item")
Result = TypeVar("Result")
Arrays = dict[str, np.ndarray]

MAX_THREADS = 8
"""Each thread holds a stereo pair or a tile, so this also bounds the memory."""


def get_file_signature(path: Path) -> tuple[str, int, int]:
    """Return the resolved path, the size and the modification time, which change when the file does."""
    status = path.stat()
    return str(path.resolve()), status.st_size, status.st_mtime_ns


def compute_digest(*inputs: object) -> str:
    """Return a cache key from the `repr` of `inputs`."""
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:20]


@dataclass(frozen=True, repr=False)
class RecordKey:
    """A record for `compute_digest` with explicit names, so that renaming the class keeps cached results valid."""

    type_name: str
    fields: Mapping[str, object]

    def __repr__(self) -> str:
        return f"{self.type_name}({', '.join(f'{key}={value!r}' for key, value in self.fields.items())})"


@dataclass(frozen=True)
class Workspace:
    """A cache directory, with the progress callback and the thread count of a run."""

    directory: Path
    progress: ProgressCallback = no_op_progress
    thread_count: int = field(default_factory=lambda: min(get_cpu_count(), MAX_THREADS))

    def open_stage(self, name: str, *inputs: object) -> Self:
        """Return the workspace of stage `name` for `inputs`, and delete the stage's results for other inputs."""
        directory = self.directory / f"{name}-{compute_digest(*inputs)}"
        for stale_directory in set(self.directory.glob(f"{name}-*")) - {directory}:
            shutil.rmtree(stale_directory)
        directory.mkdir(parents=True, exist_ok=True)
        return replace(self, directory=directory)

    def cache_file(self, name: str, compute: Callable[[], Arrays]) -> Path:
        """Return the path of the cached arrays `name`, and call `compute` first if they are missing."""
        path = self.directory / f"{name}.npz"
        if not path.exists():
            arrays = compute()
            with atomic_path(path) as temporary_path:
                np.savez(temporary_path, allow_pickle=False, **arrays)
        return path

    def cache_arrays(self, name: str, compute: Callable[[], Arrays]) -> Arrays:
        """Return the cached arrays `name`, and call `compute` first if they are missing."""
        with np.load(self.cache_file(name, compute)) as file:
            return dict(file)

    def map_parallel(self, stage: str, function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
        """Yield `function(item)` for all `items` in order from the thread pool, and report progress from 0."""
        if items:
            self.progress(stage, 0, len(items))
        yield from map_parallel(function, items, stage, self.progress, self.thread_count)
